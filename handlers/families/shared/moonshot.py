"""The tokenizer, chat format and checkpoint layout shared by OpenCUA and Kimi-VL."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import torch

from handlers.base import BaseHandler
from handlers.checkpoint import Tokenizer, Weights, load_tiktoken
from handlers.errors import RequestError
from handlers.families.shared.content_parts import build_chat_messages
from handlers.media import MediaItem
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.packing import PackedImageEncoder
from handlers.models.vision.pixels import Normalizer
from handlers.processing.multimodal import ProcessedMedia, ProcessedMessage
from handlers.worker.loader import load_model_runner
from handlers.worker.model_runner import ModelRunner

GENERATION_KEYS = (
    "max_new_tokens",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
)


class ImageShapeError(RequestError):
    """Unsupported image dimensions. `preprocess_media` prepends the field path."""


class MoonshotHandler(BaseHandler):
    modalities = frozenset({"image", "video"})
    # A message ends with "<|im_end|>[EOS]", but the configs list only "[EOS]".
    stop_tokens = ("<|im_end|>",)

    # The checkpoint defines these two only in its Python code, which is never run.
    split_pattern: ClassVar[str]
    num_special_tokens: ClassVar[int]
    default_max_new_tokens: ClassVar[int]

    # Set by `load_model`.
    vision_encoder: PackedImageEncoder
    normalize: Normalizer

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = load_tiktoken(self.checkpoint, self.split_pattern, self.num_special_tokens)
        placeholder_id = self.checkpoint.config["media_placeholder_token_id"]
        self.placeholder_token = tokenizer.token_bytes[placeholder_id].decode()
        return tokenizer

    def load_language_model(self, weights: Weights, model_type: str) -> ModelRunner:
        config = {"model_type": model_type} | self.checkpoint.config["text_config"]
        return load_model_runner(config, weights.with_prefix("language_model."), self.device_config)

    def get_default_parameters(self, explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_new_tokens": self.default_max_new_tokens} | self._generation_config_defaults

    @cached_property
    def _generation_config_defaults(self) -> dict[str, Any]:
        config = self.checkpoint.read_json("generation_config.json")
        return {key: config[key] for key in GENERATION_KEYS if config.get(key) is not None}

    def preprocess_media(self, items: Sequence[MediaItem], options: Any) -> ProcessedMedia:
        try:
            return super().preprocess_media(items, options)
        except ImageShapeError as error:
            raise RequestError(f"{items[0].field}: {error}") from None

    def encode_media(self, batch: Sequence[Sequence[torch.Tensor]]) -> EncoderGenerator:
        images = list(chain.from_iterable(batch))
        return self.vision_encoder.encode_images(images, self.normalize)

    def render_prompt(self, messages: Sequence[ProcessedMessage], parameters: Any) -> str:
        """Pass content parts, so that the checkpoint's template inserts the media tokens."""
        return self.tokenizer.apply_chat_template(build_chat_messages(messages))
