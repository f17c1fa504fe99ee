"""Settings that differ between MiniCPM-V versions, which all have the same `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from handlers.errors import CheckpointError
from handlers.families.registry import FAMILIES


@dataclass(frozen=True)
class VersionConfig:
    decoder_type: str
    eos_token: str  # a stop token in addition to the end-of-turn token
    max_inp_length: int
    repetition_penalty: float = 1.05
    supports_thinking: bool = False
    # The frames of a group share their placeholders and are distinguished by temporal ids.
    supports_frame_packing: bool = False
    video_fps: float = 1
    max_video_slices: int = 2


_V2_6 = VersionConfig("qwen2", "<|endoftext|>", 8192)
_V4_0 = VersionConfig("llama", "</s>", 32768)
_V4_5 = VersionConfig(
    "qwen3",
    "<|endoftext|>",
    16384,
    repetition_penalty=1.03,
    supports_thinking=True,
    supports_frame_packing=True,
    video_fps=3,
    max_video_slices=1,
)
# The registry lists the supported versions, because it must check them without importing torch.
[_FAMILY] = (family for family in FAMILIES if family.name == "minicpm")
VERSION_CONFIGS = dict(zip(_FAMILY.versions, (_V2_6, _V4_0, _V4_5), strict=True))


def get_version_config(config: Mapping[str, Any]) -> VersionConfig:
    version = str(config.get("version"))
    if version_config := VERSION_CONFIGS.get(version) or VERSION_CONFIGS.get(f"{version}.0"):
        return version_config
    # Reached only if the family's class is constructed directly, without `detect_family`.
    raise CheckpointError(
        f"config.json: MiniCPM-V version {version} is not supported; "
        f"expected one of {', '.join(VERSION_CONFIGS)}"
    )
