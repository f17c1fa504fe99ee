"""The local model or the endpoint that a batch sends its requests to, and its identity."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handlers.cli.batch_files import Json
from handlers.cli.console import CommandError
from handlers.cli.options import load_handler
from handlers.errors import GenerationError
from handlers.settings import Settings

if TYPE_CHECKING:
    from handlers.base import BaseHandler

# The settings that change responses. `revision` is compared by the commit that it resolves to.
MODEL_SETTINGS = {
    "dtype",
    "load_bits",
    "base_model",
    "encoder",
    "tasks_config",
    "default_parameters",
}
CHECKPOINT_PATTERNS = (
    "*.safetensors",
    "*.bin",
    "*.model",
    "*config.json",
    "tokenizer.json",
    "chat_template.*",
)
NUM_SAMPLES, SAMPLE_BYTES = 256, 2**14  # per file: hashing all weights would take minutes


class LocalTarget:
    def __init__(self, model: str, assignments: list[str] | None, settings: Settings) -> None:
        self._model, self._assignments, self._settings = model, assignments, settings
        self._handler: BaseHandler | None = None

    def describe_target(self) -> Json:
        """Return the values that determine the responses, without loading the model."""
        description = self._settings.model_dump(mode="json", include=MODEL_SETTINGS)
        description = {name: "" if value is None else value for name, value in description.items()}
        if (directory := Path(self._model).resolve()).is_dir():
            checkpoint = {"model": str(directory), "checkpoint digest": _hash_checkpoint(directory)}
            return checkpoint | description
        commit = _resolve_commit(self._model, self._settings.revision)
        return {"model": self._model, "revision": commit} | description

    def load_model(self) -> None:
        self._handler = load_handler(self._model, self._assignments)

    def send_request(self, body: Mapping[str, Any]) -> Any:
        assert self._handler is not None
        try:
            return self._handler(body)
        except GenerationError as error:
            if self._handler.engine.is_alive:
                raise
            raise CommandError(str(error)) from error

    def cancel_retries(self) -> None:
        """Do nothing: a local request is not retried."""

    def close(self) -> None:
        if self._handler is not None:
            self._handler.close()


class RemoteTarget:
    def __init__(self, url: str, timeout_s: float) -> None:
        from handlers.cli.remote import RemoteHandler

        self.send_request = handler = RemoteHandler(url, timeout_s)
        self.describe_target = handler.describe_endpoint
        self.cancel_retries, self.close = handler.cancel_retries, handler.close

    def load_model(self) -> None:
        """Do nothing: requests are retried until the endpoint has loaded its model."""


Target = LocalTarget | RemoteTarget


def create_target(
    model_or_url: str, assignments: list[str] | None, settings: Settings, timeout_s: float
) -> Target:
    if not model_or_url.startswith(("http://", "https://")):
        return LocalTarget(model_or_url, assignments, settings)
    if assignments:
        raise CommandError("--set applies only to a local model, not to an endpoint URL")
    return RemoteTarget(model_or_url, timeout_s)


def list_changes(previous: Json, current: Json) -> list[str]:
    """Describe each value that differs. None means unknown, and matches any value."""
    return [
        f"{name} changed from {json.dumps(previous[name])} to {json.dumps(value)}"
        for name, value in current.items()
        if value is not None and previous.get(name) not in (None, value)
    ]


def _resolve_commit(model_id: str, revision: str | None) -> str | None:
    from handlers.checkpoint import Checkpoint

    checkpoint = Checkpoint(model_id, revision)
    path = checkpoint.find_file("config.json") or checkpoint.find_file("adapter_config.json")
    return path.parent.name if path else None  # The Hub cache names a snapshot by its commit.


def _hash_checkpoint(directory: Path) -> str:
    """Hash each file's name, size and evenly spaced samples. Small files are hashed in full."""
    digest = hashlib.blake2b(digest_size=6)
    paths = {path for pattern in CHECKPOINT_PATTERNS for path in directory.glob(pattern)}
    for path in sorted(filter(Path.is_file, paths)):
        size = path.stat().st_size
        digest.update(json.dumps([path.name, size]).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size // NUM_SAMPLES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
