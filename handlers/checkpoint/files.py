"""File access for a checkpoint in a local directory or on the Hub."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from handlers.checkpoint.weights import Weights
from handlers.errors import CheckpointError
from handlers.settings import Settings

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # each may be sharded, with an index
# Small files that almost every model load reads.
METADATA_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
NUM_PARALLEL_DOWNLOADS = 10


class Checkpoint:
    """A local directory or a Hub repository. Hub files are downloaded on first access."""

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        self.revision = revision
        self._downloaded_paths: dict[str, Path | None] = {}
        self._directory = Path(source).resolve() if Path(source).is_dir() else None
        if self._directory is None and not (
            isinstance(source, str) and HUB_ID_PATTERN.fullmatch(source)
        ):
            raise CheckpointError(
                f"{source} is neither a directory nor a Hub id such as `owner/model`"
            )
        self.name = self._directory.name if self._directory else str(source)

    @property
    def is_local(self) -> bool:
        return self._directory is not None

    @cached_property
    def config(self) -> dict[str, Any]:
        self.require_file("config.json")
        return self.read_json("config.json")

    def open_dependency(self, source: str, revision: str | None = None) -> "Checkpoint":
        """Open another checkpoint that this one needs, such as an adapter's base model."""
        return Checkpoint(source, revision)

    def prefetch(self) -> None:
        """Download `METADATA_FILES` in parallel: each costs a round trip, even if it is absent."""
        # Downloading config.json first pins the revision to a commit.
        if self._directory is None and self.find_file("config.json"):
            with ThreadPoolExecutor(NUM_PARALLEL_DOWNLOADS) as pool:
                for name in METADATA_FILES:
                    # Errors are ignored here; a later access to the file raises them again.
                    pool.submit(self.find_file, name)

    def read_json(self, name: str) -> dict[str, Any]:
        """Parse the JSON file `name`. Return an empty dict if it does not exist."""
        path = self.find_file(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise CheckpointError(f"{self.name}: {name} is not valid JSON ({error})") from error

    def find_file(self, name: str) -> Path | None:
        if self._directory is None:
            if name not in self._downloaded_paths:
                self._downloaded_paths[name] = self._download(name)
            return self._downloaded_paths[name]
        path = self._directory / name
        return path if path.is_file() else None

    def has_file(self, name: str) -> bool:
        return self.find_file(name) is not None

    def require_file(self, name: str) -> Path:
        path = self.find_file(name)
        if path is None:
            raise self._make_missing_file_error(name)
        return path

    def open_weights(self) -> Weights:
        self.check_unquantized()
        return self.open_weight_files(self._find_weight_file_names())

    def open_weight_files(self, names: Sequence[str]) -> Weights:
        with ThreadPoolExecutor(NUM_PARALLEL_DOWNLOADS) as pool:
            return Weights.open(list(pool.map(self.require_file, names)))

    def has_weights(self) -> bool:
        return any(
            self.has_file(f"{name}.index.json") or self.has_file(name) for name in WEIGHT_FILES
        )

    def check_unquantized(self) -> None:
        config = self.read_json("config.json")
        for section in (config, config.get("text_config") or {}):
            if quantization := section.get("quantization_config") or section.get("quantization"):
                method = (
                    quantization.get("quant_method", "")
                    if isinstance(quantization, dict)
                    else quantization
                )
                raise CheckpointError(
                    f"{self.name} is already quantized (quant_method={method or 'unknown'}), which "
                    "is not supported; load the original weights and, if needed, set load_bits to "
                    "8 or 4"
                )

    def read_eos_token_ids(self) -> set[int]:
        config = self.read_json("config.json")
        configs = (
            self.read_json("generation_config.json"),
            config,
            config.get("text_config") or {},
        )
        token_ids: set[int] = set()
        for value in (section.get("eos_token_id") for section in configs):
            token_ids.update([value] if isinstance(value, int) else value or ())
        return token_ids

    def _find_weight_file_names(self) -> list[str]:
        for name in WEIGHT_FILES:
            if self.has_file(name):
                return [name]
            if weight_map := self.read_json(f"{name}.index.json").get("weight_map"):
                return sorted(set(weight_map.values()))
        expected = " or ".join(WEIGHT_FILES)
        raise CheckpointError(
            f"{self.name} has no weights: expected {expected}, as one file or sharded"
        )

    def _make_missing_file_error(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has no {name}")

    def _make_hub_error(self, resource: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is not a local directory, and the Hub request for {resource} failed; "
            "check the model id and the revision, and set HF_TOKEN if the repository is "
            "private or gated"
        )

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        if re.fullmatch(r"[0-9a-f]{40}", self.revision or ""):
            # Commits are immutable, and the cache also records which files do not exist.
            cached = try_to_load_from_cache(self.name, name, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            # Mirrors return a bare 404, which huggingface_hub reports as a connection error.
            response = getattr(error.__cause__, "response", None)
            if constants.HF_HUB_OFFLINE or getattr(response, "status_code", None) == 404:
                return None
            raise CheckpointError(
                f"{self.name}: cannot download {name} from the Hub; check the model id and the "
                "network connection, or set HF_HUB_OFFLINE=1 to use cached files"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._make_hub_error(name) from error
        # Pin the revision, so that all later files come from the same commit.
        self.revision = path.parents[len(Path(name).parts) - 1].name
        return path


def open_checkpoint(source: str | Path | Checkpoint, settings: Settings) -> Checkpoint:
    """Open `settings.model`, or `source` if that is unset, and prefetch its metadata files.

    An existing `Checkpoint` is returned unchanged.
    """
    if isinstance(source, Checkpoint):
        return source
    checkpoint = Checkpoint(settings.model or source, settings.revision)
    checkpoint.prefetch()
    return checkpoint
