"""The configuration of each `modality_builder`. Checkpoints store only the builder's name."""

import re
from dataclasses import dataclass, replace

from handlers.checkpoint import Checkpoint
from handlers.errors import CheckpointError
from handlers.families.multi_token.audio_processing import (
    ClapProcessor,
    MertProcessor,
    WhisperProcessor,
)
from handlers.families.multi_token.image_processing import ClipProcessor, XClipProcessor
from handlers.families.multi_token.processor import DocumentProcessor, ModalityProcessor
from handlers.models.multi_token.audio import ClapEncoder, MertEncoder, WhisperEncoder
from handlers.models.multi_token.encoder import ModalityEncoder
from handlers.models.multi_token.text import GteEncoder
from handlers.models.multi_token.vision import ClipPatchEncoder, ClipPooledEncoder, XClipEncoder


@dataclass(frozen=True)
class ModalityConfig:
    name: str  # the prefix of the projector's tensor names
    encoder_class: type[ModalityEncoder]
    processor_class: type[ModalityProcessor]
    encoder_id: str  # the Hub id of the default encoder checkpoint
    modality: str
    body_key: str  # the key of the media list in multi_token's request body
    placeholder_text: str

    @property
    def modalities(self) -> frozenset[str]:
        return frozenset({"image", "video"} if self.modality == "image" else {self.modality})


_CLIP_CONFIG = ModalityConfig(
    "vision_clip",
    ClipPatchEncoder,
    ClipProcessor,
    encoder_id="openai/clip-vit-large-patch14-336",
    modality="image",
    body_key="images",
    placeholder_text="<image>",
)
MODALITY_CONFIGS = {
    "vision_clip": _CLIP_CONFIG,
    "vision_clip_pool": replace(_CLIP_CONFIG, encoder_class=ClipPooledEncoder),
    "audio_whisper": ModalityConfig(
        "audio_whisper",
        WhisperEncoder,
        WhisperProcessor,
        encoder_id="openai/whisper-small",
        modality="audio",
        body_key="speech_audios",
        placeholder_text="<speech>",
    ),
    "audio_clap": ModalityConfig(
        "audio_clap",
        ClapEncoder,
        ClapProcessor,
        encoder_id="laion/clap-htsat-fused",
        modality="audio",
        body_key="sounds",
        placeholder_text="<sound>",
    ),
    "audio_mert": ModalityConfig(
        "audio_mert",
        MertEncoder,
        MertProcessor,
        encoder_id="m-a-p/MERT-v1-95M",
        modality="audio",
        body_key="sounds",
        placeholder_text="<sound>",
    ),
    "video_xclip": ModalityConfig(
        "video_xclip",
        XClipEncoder,
        XClipProcessor,
        encoder_id="microsoft/xclip-base-patch32",
        modality="video",
        body_key="videos",
        placeholder_text="<video>",
    ),
    "document_gte": ModalityConfig(
        "document_gte",
        GteEncoder,
        DocumentProcessor,
        encoder_id="thenlper/gte-large",
        modality="document",
        body_key="documents",
        placeholder_text="<document>",
    ),
}
MEDIA_KEYS = sorted({config.body_key for config in MODALITY_CONFIGS.values()})
UNSUPPORTED_PACKAGES = {"imagebind": "ImageBind", "audio_descript": "DAC"}


def get_modality_config(checkpoint: Checkpoint) -> ModalityConfig:
    builder_name = str(checkpoint.config.get("modality_builder"))
    # The document builders differ only in their token count, which is inferred from the tensors.
    if config := MODALITY_CONFIGS.get(re.sub(r"(?<=^document_gte)_x\d+$", "", builder_name)):
        return config
    package = UNSUPPORTED_PACKAGES.get(builder_name)
    reason = f"requires the {package} package, which is not supported" if package else "is unknown"
    raise CheckpointError(
        f"modality_builder {builder_name} {reason}; use one of {', '.join(MODALITY_CONFIGS)}"
    )
