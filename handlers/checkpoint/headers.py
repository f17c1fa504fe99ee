"""A checkpoint whose weights are meta tensors, to run the loader without downloading weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, SafetensorsParsingError

from handlers.checkpoint.files import NUM_PARALLEL_DOWNLOADS, Checkpoint
from handlers.checkpoint.weights import Weights, make_invalid_file_error

WEIGHT_SUFFIXES = (".safetensors", ".bin")
LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
ENDPOINT_MOUNT_PATH = "/repository"


class ContentUnavailableError(Exception):
    """A file may be valid on the endpoint, but cannot be inspected without downloading weights."""


class _UnavailableWeights(Weights):
    """Raises `error` on first use, so that the loader's checks before that point still run."""

    def __init__(self, error: ContentUnavailableError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error


class HeaderCheckpoint(Checkpoint):
    """Reads configs and tokenizers in full, and only the tensor shapes from weight files."""

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        super().__init__(source, revision)
        self.dependencies: list[Checkpoint] = []  # the results of `open_dependency`

    def open_dependency(self, source: str, revision: str | None = None) -> Checkpoint:
        if Path(source).is_relative_to(ENDPOINT_MOUNT_PATH) and not Path(source).is_dir():
            raise ContentUnavailableError(f"{source} exists only on the endpoint")
        self.dependencies.append(dependency := HeaderCheckpoint(source, revision))
        return dependency

    def has_file(self, name: str) -> bool:
        return super().find_file(name) is not None if self.is_local else name in self._file_sizes

    def find_file(self, name: str) -> Path | None:
        if not self.is_local and name.endswith(WEIGHT_SUFFIXES) and self.has_file(name):
            raise ContentUnavailableError(f"{name} in {self.name} would have to be downloaded")
        path = super().find_file(name)
        if path and self.is_local and _is_lfs_pointer(path):
            raise ContentUnavailableError(f"{name} in {self.name} is a Git LFS pointer")
        return path

    def open_weight_files(self, names: Sequence[str]) -> Weights:
        for name in names:
            if not self.has_file(name):
                raise self._make_missing_file_error(name)
        try:
            with ThreadPoolExecutor(NUM_PARALLEL_DOWNLOADS) as pool:
                read_shapes = self._read_local_shapes if self.is_local else self._fetch_shapes
                return Weights.from_shapes(*pool.map(read_shapes, names))
        except ContentUnavailableError as error:
            return _UnavailableWeights(error)

    @cached_property
    def _file_sizes(self) -> dict[str, int | None]:
        try:
            info = HfApi().model_info(self.name, revision=self.revision, files_metadata=True)
        except HfHubHTTPError as error:
            raise self._make_hub_error("its file list") from error
        return {file.rfilename: file.size for file in info.siblings or ()}

    def _read_local_shapes(self, name: str) -> dict[str, Any]:
        weights = Weights.open([self.require_file(name)])  # memory-mapped; no tensor is read
        return {key: weights.get_shape(key) for key in weights.get_names()}

    def _fetch_shapes(self, name: str) -> dict[str, Any]:
        """Fetch the safetensors header with HTTP range requests."""
        if not name.endswith(".safetensors"):
            raise ContentUnavailableError(f"{name} in {self.name} is a pickle, which has no header")
        try:
            header = HfApi().parse_safetensors_file_metadata(
                self.name, name, revision=self.revision
            )
        except SafetensorsParsingError as error:
            raise make_invalid_file_error(Path(name)) from error
        except HfHubHTTPError as error:
            raise self._make_hub_error(name) from error
        data_size = max((info.data_offsets[1] for info in header.tensors.values()), default=0)
        if data_size > (self._file_sizes[name] or data_size):
            raise make_invalid_file_error(Path(name))
        return {key: info.shape for key, info in header.tensors.items()}


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX
