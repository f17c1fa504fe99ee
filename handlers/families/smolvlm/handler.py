"""Handler for SmolVLM and Idefics3: a SigLIP encoder over square tiles, and a Llama decoder."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from PIL import Image

from handlers.base import BaseHandler
from handlers.checkpoint import Weights
from handlers.families.shared.content_parts import build_chat_messages
from handlers.families.smolvlm.tiling import Tiler
from handlers.media import MediaItem
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.batching import concatenate
from handlers.models.vision.pixels import Normalizer
from handlers.models.vision.smolvlm import SmolVLMEncoder
from handlers.processing.multimodal import (
    MultiModalFeature,
    PlaceholderLayout,
    ProcessedMedia,
    ProcessedMessage,
)
from handlers.request import Parameters
from handlers.worker.loader import load_model_runner
from handlers.worker.model_runner import ModelRunner

IMAGE_TOKEN = "<image>"
BOUNDARY_TOKEN = "<fake_token_around_image>"
GLOBAL_IMAGE_TOKEN = "<global-img>"

# The defaults that transformers applies to `text_config` and preprocessor_config.json.
NORMALIZATION_DEFAULTS = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}
TEXT_DEFAULTS = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


class SmolVLMParameters(Parameters):
    # None uses the checkpoint's setting for images, and does not split video frames.
    do_image_splitting: bool | None = None


class EndpointHandler(BaseHandler):
    parameters_class = SmolVLMParameters
    modalities = frozenset({"image", "video"})
    placeholder_token = IMAGE_TOKEN
    stop_tokens = ("<end_of_utterance>",)

    def load_model(self, weights: Weights) -> ModelRunner:
        config = self.checkpoint.config
        # Required, because the tile size has no safe default.
        self.checkpoint.require_file("preprocessor_config.json")
        preprocessor = self.checkpoint.read_json("preprocessor_config.json")
        self.tiler = Tiler.from_config(preprocessor)
        self.normalize = Normalizer.from_config(NORMALIZATION_DEFAULTS | preprocessor)
        text_config = TEXT_DEFAULTS | config["text_config"]
        self.vision_encoder = SmolVLMEncoder(
            config, text_config["hidden_size"], weights.with_prefix("model."), self.device_config
        )
        self.encoder_memory_bytes = self.vision_encoder.estimate_peak_bytes()
        # `lm_head` is stored if and only if it is untied; neither config is reliable on this.
        text_config["tie_word_embeddings"] = "lm_head.weight" not in weights
        return load_model_runner(
            text_config, weights, self.device_config, body_prefix="model.text_model."
        )

    def process_media_item(self, item: MediaItem, parameters: Any) -> MultiModalFeature:
        if parameters.do_image_splitting is None:
            split = self.tiler.do_image_splitting and item.modality == "image"
            parameters = parameters.model_copy(update={"do_image_splitting": split})
        return super().process_media_item(item, parameters)

    def get_processor_options(self, parameters: Any) -> bool:
        return parameters.do_image_splitting

    def preprocess_image(self, image: Image.Image, options: bool) -> ProcessedMedia:
        tiles = self.tiler.tile_image(image, do_image_splitting=options)
        text = _build_placeholder_text(tiles.num_rows, tiles.num_columns)
        lengths = (self.vision_encoder.num_tile_tokens,) * len(tiles.pixels)
        return ProcessedMedia(PlaceholderLayout((text,), lengths, image.size), tiles.pixels)

    def encode_media(self, batch: Sequence[Sequence[torch.Tensor]]) -> EncoderGenerator:
        """Tiles are independent and of equal size, so all images form one list of tiles."""
        return (yield from self.encode_image(concatenate(chain.from_iterable(batch))))

    def encode_image(self, inputs: torch.Tensor) -> EncoderGenerator:
        device, embeddings = self.device_config.device, []
        for tiles in inputs.split(self.vision_encoder.max_batch_tiles):
            embeddings.append((yield from self.vision_encoder(self.normalize(tiles, device))))
        return concatenate(embeddings)

    def render_prompt(self, messages: Sequence[ProcessedMessage], parameters: Any) -> str:
        """Pass content parts, since the template's spacing depends on the first part's type."""
        placeholder_texts = (
            text
            for message in messages
            for part in message.parts
            if not isinstance(part, str)
            for text in part.layout.placeholder_texts
        )
        prefix, *segments = self.tokenizer.apply_chat_template(build_chat_messages(messages)).split(
            IMAGE_TOKEN
        )
        pairs = zip(placeholder_texts, segments, strict=False)
        return prefix + "".join(placeholder + segment for placeholder, segment in pairs)


def _build_placeholder_text(num_rows: int, num_columns: int) -> str:
    """Return the prompt text of one image: its tiles row by row, then the global image."""
    lines = [
        "".join(
            f"{BOUNDARY_TOKEN}<row_{row + 1}_col_{column + 1}>{IMAGE_TOKEN}"
            for column in range(num_columns)
        )
        for row in range(num_rows)
    ]
    grid = "\n".join(lines) + "\n\n" if lines else ""
    return f"{grid}{BOUNDARY_TOKEN}{GLOBAL_IMAGE_TOKEN}{IMAGE_TOKEN}{BOUNDARY_TOKEN}"
