"""Runs a family's loading hooks on the meta device, before `deploy` or `bundle` writes anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from handlers.cli.console import console
from handlers.errors import CheckpointError, HandlersError
from handlers.settings import Settings

if TYPE_CHECKING:
    from handlers.base import BaseHandler
    from handlers.checkpoint import Checkpoint


@dataclass
class PreflightReport:
    family: str
    checkpoints: list["Checkpoint"]  # The model, then the base model and encoder that it loads.
    skipped_checks: list[str] = field(default_factory=list)  # Each is "subject: cause".


def validate_checkpoint(source: str | Path, settings: Settings) -> PreflightReport:
    """Raise the error that the handler would raise at startup, without downloading weights."""
    from huggingface_hub import constants

    from handlers.checkpoint.headers import HeaderCheckpoint
    from handlers.families import detect_family

    checkpoint = HeaderCheckpoint(source, settings.revision)
    checkpoint.prefetch()
    family = detect_family(checkpoint)
    report = PreflightReport(family.name, [checkpoint])
    if constants.HF_HUB_OFFLINE and not checkpoint.is_local:
        # In offline mode, a file that is not cached cannot be distinguished from a missing one.
        report.skipped_checks.append("the tokenizer and the weights: HF_HUB_OFFLINE is set")
        return report
    handler = create_meta_handler(
        import_module(family.module).EndpointHandler, checkpoint, settings
    )
    try:
        _run_loading_hooks(handler, report)
    except (HandlersError, ImportError):
        raise
    except Exception as error:  # For example, a KeyError for a key that config.json lacks.
        raise CheckpointError(
            f"cannot load {checkpoint.name}: {type(error).__name__}: {error}"
        ) from error
    report.checkpoints += checkpoint.dependencies
    return report


def create_meta_handler(
    handler_class: type["BaseHandler"], checkpoint: "Checkpoint", settings: Settings
) -> "BaseHandler":
    """Create a handler for the loading hooks only. `__init__` would also start an engine."""
    from handlers.layers.backends.device import resolve_device_config

    handler = object.__new__(handler_class)
    handler.settings, handler.checkpoint = settings, checkpoint
    handler.device_config = resolve_device_config("meta", settings.dtype, settings.load_bits)
    return handler


def print_skipped_checks(report: PreflightReport) -> None:
    for skipped_check in report.skipped_checks:
        console.print(f"Not checked: {skipped_check}", style="yellow")


def _run_loading_hooks(handler: "BaseHandler", report: PreflightReport) -> None:
    """Call the hooks in the order of `BaseHandler.__init__`."""
    from handlers.worker.paged_runner import PagedModelRunner

    with _record_if_skipped("the tokenizer", report):
        handler.tokenizer = handler.load_tokenizer()
    with _record_if_skipped("tensor names and shapes, and the config values that they use", report):
        weights = handler.open_weights()
        model_runner = handler.load_model(weights)
        weights.check_all_loaded()
        if not isinstance(model_runner, PagedModelRunner):
            version = import_module("transformers").__version__
            report.skipped_checks.append(
                "the endpoint's transformers version: this architecture has no native decoder, "
                f"and was checked with the local transformers {version}"
            )
    if hasattr(handler, "tokenizer"):
        with _record_if_skipped("the stop tokens", report):
            handler.find_stop_token_ids()
    handler.parse_request({"inputs": "Hello"})  # Validates `default_parameters`.


@contextmanager
def _record_if_skipped(subject: str, report: PreflightReport) -> Iterator[None]:
    """Suppress and record an error that the endpoint, which has the tensor data, would not get."""
    from handlers.checkpoint.headers import ContentUnavailableError

    try:
        yield
    except ContentUnavailableError as error:
        report.skipped_checks.append(f"{subject}: {error}")
    except RuntimeError as error:
        # torch has no exception class for an operation that needs a meta tensor's values.
        if "meta tensor" not in str(error).lower():
            raise
        report.skipped_checks.append(f"{subject}: the model reads tensor values while loading")
