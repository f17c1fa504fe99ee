"""Magma's model loading, prompt format and response format."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from PIL import Image

from handlers.base import BaseHandler
from handlers.checkpoint import Weights
from handlers.families.magma.actions import ActionStats
from handlers.families.magma.image_processing import tile_image
from handlers.families.magma.output_parser import MagmaParser
from handlers.layers.backends.device import get_batch_limits
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.convnext import ConvNeXtEncoder, TiledImage
from handlers.processing.multimodal import PlaceholderLayout, ProcessedMedia
from handlers.processing.output_collector import CompletionOutput
from handlers.processing.output_parser import OutputParser
from handlers.request import Parameters, Request
from handlers.worker.loader import load_model_runner
from handlers.worker.model_runner import ModelRunner


class MagmaParameters(Parameters):
    action_stats: ActionStats | None = None


class EndpointHandler(BaseHandler):
    parameters_class = MagmaParameters
    modalities = frozenset({"image", "video"})
    placeholder_token = "<image>"
    stop_tokens = ("<|eot_id|>",)

    def load_model(self, weights: Weights) -> ModelRunner:
        config = self.checkpoint.config
        # config.json repeats the decoder's keys at the top level, with a wrong `vocab_size`.
        text_config = config["text_config"]
        preprocessor_config = self.checkpoint.read_json("preprocessor_config.json")
        self.vision_encoder = ConvNeXtEncoder(
            config, preprocessor_config, weights, self.device_config
        )
        # A video can exceed the batch's token budget, but not the context length.
        max_batch_tokens = max(
            get_batch_limits(self.device_config.device).encoder_batch_tokens,
            text_config.get("max_position_embeddings", 8192),
        )
        self.encoder_memory_bytes = self.vision_encoder.estimate_memory_bytes(max_batch_tokens)
        use_delimiters = config.get("mm_use_image_start_end", True)
        self._placeholder_text = (
            "<image_start><image><image_end>\n" if use_delimiters else "<image>\n"
        )
        return load_model_runner(
            text_config, weights.with_prefix("language_model."), self.device_config
        )

    def get_default_parameters(self, explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
        # Eight frames of a 720p video would exceed the context length of 8,192 tokens.
        return {"max_new_tokens": 128, "num_frames": 6}

    def preprocess_image(self, image: Image.Image, options: None) -> ProcessedMedia:
        encoder = self.vision_encoder
        tiled_image = tile_image(image, encoder.crop_size, encoder.max_crops)
        num_tokens = encoder.count_tokens(tiled_image)
        layout = PlaceholderLayout((self._placeholder_text,), (num_tokens,), image.size)
        return ProcessedMedia(layout, tiled_image)

    def encode_media(self, batch: Sequence[list[TiledImage]]) -> EncoderGenerator:
        return self.vision_encoder.encode(list(chain.from_iterable(batch)))

    def tokenize_prompt(self, text: str) -> list[int]:
        # As in the reference implementation, the template and the tokenizer each add a BOS token.
        return self.tokenizer.encode(text, add_special_tokens=True)

    def create_output_parser(
        self, parameters: MagmaParameters, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        return MagmaParser(
            image_size=layouts[-1].original_size if layouts else None,
            trace_scale=self.checkpoint.config.get("spatial_quant_size", 256),
            num_base_tokens=self.tokenizer.get_token_id(
                "<|begin_of_text|>"
            ),  # the first added token
            stop_token_ids=self.stop_token_ids,
            action_stats=parameters.action_stats,
        )

    def build_response(self, request: Request, completions: list[list[CompletionOutput]]) -> Any:
        response = super().build_response(request, completions)
        return response[0] if request.input_format == "messages" else response
