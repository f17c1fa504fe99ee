"""Lazy tensor loading that tracks which checkpoint tensors have been used."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from handlers.errors import CheckpointError

if TYPE_CHECKING:  # family detection must not import torch
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")
MAX_NAMES_SHOWN = 5


@dataclass(frozen=True)
class _TensorEntry:
    key: str  # the tensor's name in the checkpoint files
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


class Weights:
    """A lazy view of a checkpoint's tensors. All views share one set of unused keys."""

    def __init__(
        self, entries: dict[str, _TensorEntry], unused_keys: set[str], prefix: str = ""
    ) -> None:
        self._entries, self._unused_keys, self._prefix = entries, unused_keys, prefix

    @classmethod
    def open(cls, paths: Iterable[Path]) -> Weights:
        """Open safetensors files, or pickle files that contain only tensors."""
        entries: list[_TensorEntry] = []
        load_pickle = lru_cache(maxsize=1)(_load_pickle)
        for path in map(Path, paths):
            is_safetensors = path.suffix == ".safetensors"
            entries += (
                _list_safetensors(path) if is_safetensors else _list_pickle(path, load_pickle)
            )
        return cls._from_entries(entries)

    @classmethod
    def from_shapes(cls, *file_shapes: Mapping[str, Sequence[int]]) -> Weights:
        """Create meta tensors from each file's shapes, to validate a layout without its data."""
        import torch

        return cls._from_entries(
            _TensorEntry(name, tuple(shape), partial(torch.empty, tuple(shape), device="meta"))
            for shapes in file_shapes
            for name, shape in shapes.items()
        )

    @classmethod
    def _from_entries(cls, entries: Iterable[_TensorEntry]) -> Weights:
        entries_by_key: dict[str, _TensorEntry] = {}
        for entry in entries:
            if entries_by_key.setdefault(entry.key, entry) is not entry:
                raise CheckpointError(f"tensor {entry.key} is stored in more than one file")
        return cls(entries_by_key, set(entries_by_key))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get_names(self) -> list[str]:
        return list(self._entries)

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._get_entry(name).shape

    def with_prefix(self, prefix: str) -> Weights:
        """Return a view of the tensors whose names start with `prefix`, with it removed."""
        entries = {
            name.removeprefix(prefix): entry
            for name, entry in self._entries.items()
            if name.startswith(prefix)
        }
        return Weights(entries, self._unused_keys, self._prefix + prefix)

    def with_renamed_keys(self, rename: Callable[[str], str]) -> Weights:
        entries = {rename(name): entry for name, entry in self._entries.items()}
        return Weights(entries, self._unused_keys, self._prefix)

    def with_alias(self, name: str, source: str) -> Weights:
        """Return a view with an additional tensor `name` that reads the data of `source`."""
        return Weights(
            self._entries | {name: self._get_entry(source)}, self._unused_keys, self._prefix
        )

    def with_transform(self, transform: Callable[[str, torch.Tensor], torch.Tensor]) -> Weights:
        """Return a view that applies `transform(name, tensor)` to each tensor as it is read."""

        def read_transformed(name: str) -> torch.Tensor:
            return transform(name, self._entries[name].read())

        entries = {
            name: replace(entry, read=partial(read_transformed, name))
            for name, entry in self._entries.items()
        }
        return Weights(entries, self._unused_keys, self._prefix)

    def get_tensor(self, name: str, shape: Sequence[int] | None = None) -> torch.Tensor:
        """Read a CPU tensor in its stored dtype, possibly memory-mapped, and mark it as used."""
        entry = self._get_entry(name)
        tensor = entry.read()
        if shape is not None and tensor.shape != tuple(shape):
            raise CheckpointError(
                f"tensor {entry.key} has shape {list(tensor.shape)}, but the model config requires "
                f"{list(shape)}"
            )
        self._unused_keys.discard(entry.key)
        return tensor

    def load_module(
        self,
        module: Module,
        device: torch.device | str,
        dtype: torch.dtype,
        sources: Mapping[str, Sequence[str]] | None = None,
    ) -> Module:
        """Load the full state dict of a module that was built on the meta device.

        `sources` maps a submodule to its names in the checkpoint, if it is renamed or fuses several
        submodules of equal size: `{"qkv": ["q", "k", "v"]}`.
        """
        import torch

        state_dict = {}
        for name, meta_tensor in module.state_dict().items():
            module_name, _, attribute = name.rpartition(".")
            if source_names := (sources or {}).get(module_name):
                shape = (len(meta_tensor) // len(source_names), *meta_tensor.shape[1:])
                tensor = torch.cat(
                    [self.get_tensor(f"{source}.{attribute}", shape) for source in source_names]
                )
            else:
                tensor = self.get_tensor(name, meta_tensor.shape)
            target_dtype = dtype if meta_tensor.is_floating_point() else meta_tensor.dtype
            state_dict[name] = tensor.to(device, target_dtype, copy=True)
        module.load_state_dict(state_dict, assign=True)
        for buffer_name, buffer in list(module.named_buffers()):
            if buffer_name not in state_dict and not buffer.is_meta:  # a non-persistent buffer
                module_name, _, attribute = buffer_name.rpartition(".")
                setattr(module.get_submodule(module_name), attribute, buffer.to(device))
        return module.eval().requires_grad_(False)

    def ignore_tensors(self, pattern: str) -> None:
        """Mark as used every tensor whose name matches `pattern` (with `re.search`)."""
        search = re.compile(pattern).search
        self._unused_keys -= {entry.key for name, entry in self._entries.items() if search(name)}

    def check_all_loaded(self) -> None:
        """Raise `CheckpointError` if a tensor in this view was neither read nor ignored."""
        unused_keys = sorted(self._unused_keys & {entry.key for entry in self._entries.values()})
        if unused_keys:
            num_omitted = len(unused_keys) - MAX_NAMES_SHOWN
            suffix = f" and {num_omitted} more" if num_omitted > 0 else ""
            names = ", ".join(unused_keys[:MAX_NAMES_SHOWN])
            raise CheckpointError(f"unexpected tensors in the checkpoint: {names}{suffix}")

    def _get_entry(self, name: str) -> _TensorEntry:
        if name not in self._entries:
            raise CheckpointError(f"tensor {self._prefix}{name} is missing from the checkpoint")
        return self._entries[name]


def _list_safetensors(path: Path) -> list[_TensorEntry]:
    from safetensors import SafetensorError, safe_open

    def read_tensor(key: str) -> torch.Tensor:
        # Map the file once per tensor, so that its pages are released when the tensor is freed.
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
    except SafetensorError as error:
        raise make_invalid_file_error(path) from error
    return [_TensorEntry(key, shape, partial(read_tensor, key)) for key, shape in shapes.items()]


def _list_pickle(path: Path, load: Callable[[Path], dict[str, torch.Tensor]]) -> list[_TensorEntry]:
    def read_tensor(key: str) -> torch.Tensor:
        return load(path)[key].detach().clone()

    shapes = {key: tuple(tensor.shape) for key, tensor in load(path).items()}
    return [_TensorEntry(key, shape, partial(read_tensor, key)) for key, shape in shapes.items()]


def _load_pickle(path: Path) -> dict[str, torch.Tensor]:
    import torch

    try:
        # torch 2.5 executes TorchScript archives even with `weights_only=True`.
        if "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records():
            raise CheckpointError(
                f"{path.name} is a TorchScript archive; checkpoint code is never executed"
            )
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise make_invalid_file_error(path) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise make_invalid_file_error(path)
    return tensors


def make_invalid_file_error(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path.name} is not a valid tensor file; it may be truncated, a Git LFS pointer, or a "
        "pickle in the format used before torch 1.6, which must be converted to safetensors"
    )
