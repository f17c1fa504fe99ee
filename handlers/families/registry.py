"""Family registry and detection. A family is imported only when its checkpoint is loaded."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handlers.checkpoint import Checkpoint, open_checkpoint
from handlers.checkpoint.lora import is_adapter
from handlers.errors import CheckpointError
from handlers.settings import Settings

if TYPE_CHECKING:
    from handlers.base import BaseHandler

# Config keys that indicate a vision or audio encoder.
ENCODER_CONFIG_KEYS = (
    "vision_config",
    "audio_config",
    "visual",
    "mm_vision_tower",
    "img_processor",
)


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    requirements: tuple[str, ...]  # the family-specific packages in requirements.txt
    versions: tuple[str, ...] = ()  # set if one `model_type` covers several architectures

    @property
    def module(self) -> str:
        return f"{__package__}.{self.name}"


IMAGE_REQUIREMENTS = ("av", "pillow-heif")
TEXT = Family("text", (), ("sentencepiece",))
FAMILIES = (
    TEXT,
    Family("smolvlm", ("idefics3", "smolvlm"), IMAGE_REQUIREMENTS),
    Family("magma", ("magma",), (*IMAGE_REQUIREMENTS, "timm")),
    Family("opencua", ("opencua",), (*IMAGE_REQUIREMENTS, "tiktoken")),
    Family("kimi_vl", ("kimi_vl",), (*IMAGE_REQUIREMENTS, "tiktoken")),
    Family("minicpm", ("minicpmv",), IMAGE_REQUIREMENTS, versions=("2.6", "4.0", "4.5")),
    Family("multi_token", ("mistral-lmm",), (*IMAGE_REQUIREMENTS, "sentencepiece", "soxr")),
)


def EndpointHandler(path: str | Path = "", **settings: Any) -> BaseHandler:
    """Load the checkpoint at `path`, a directory or a Hub id, with its family's handler."""
    checkpoint = open_checkpoint(path, Settings(**settings))
    return import_module(detect_family(checkpoint).module).EndpointHandler(checkpoint, **settings)


def detect_family(checkpoint: Checkpoint) -> Family:
    """Select the family from the config alone. Raise `CheckpointError` if none supports it."""
    if not checkpoint.find_file("config.json"):
        if is_adapter(checkpoint):
            return TEXT
        raise CheckpointError(
            f"{checkpoint.name} has no config.json; pass a model directory or a Hub id "
            "as the path or in HANDLERS_MODEL"
        )
    if not is_adapter(checkpoint):  # an adapter's config only records training quantization
        checkpoint.check_unquantized()
    config = checkpoint.config
    model_type, version = config.get("model_type"), str(config.get("version", "unknown"))
    for family in FAMILIES:
        if model_type not in family.model_types:
            continue
        if family.versions and not {version, f"{version}.0"} & set(family.versions):
            raise CheckpointError(
                f"{checkpoint.name} is {model_type} version {version}; "
                f"the supported versions are {', '.join(family.versions)}"
            )
        return family
    if (
        not model_type
        or config.get("is_encoder_decoder")
        or any(map(config.get, ENCODER_CONFIG_KEYS))
    ):
        supported_types = ", ".join(name for family in FAMILIES for name in family.model_types)
        raise CheckpointError(
            f"{checkpoint.name} has model_type {model_type}, which is not supported; "
            f"use a text-only causal language model or one of: {supported_types}"
        )
    return TEXT
