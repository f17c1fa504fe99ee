"""multi_token's model loading, request parsing, prompt format and response format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import torch
from PIL import Image

from handlers.base import BaseHandler
from handlers.checkpoint import Checkpoint, Tokenizer, Weights, load_sentencepiece
from handlers.checkpoint.lora import merge_adapter, resolve_base_checkpoint, validate_adapter
from handlers.checkpoint.tokenizer import ESCAPE_SENTINEL
from handlers.engine.types import Prompt
from handlers.errors import RequestError
from handlers.families.multi_token.body import parse_body
from handlers.families.multi_token.modalities import ModalityConfig, get_modality_config
from handlers.families.multi_token.output_parser import TruncatedLayout, TruncationParser
from handlers.families.multi_token.processor import PreprocessedInput
from handlers.layers.backends.device import get_batch_limits
from handlers.media import MediaItem, MediaSource
from handlers.models.encoder import EncoderGenerator
from handlers.models.multi_token.encoder import MAX_ACTIVATION_BYTES
from handlers.models.multi_token.projectors import load_projector
from handlers.models.vision.batching import concatenate
from handlers.processing.multimodal import (
    MultiModalFeature,
    PlaceholderLayout,
    ProcessedMedia,
    expand_placeholders,
)
from handlers.processing.output_collector import CompletionOutput
from handlers.processing.output_parser import OutputParser
from handlers.request import Message, Request
from handlers.worker.loader import load_model_runner
from handlers.worker.model_runner import ModelRunner

DEFAULT_BASE_MODEL = "mistralai/Mistral-7B-Instruct-v0.1"
INSTRUCTION_PATTERN = re.compile(r"(\[INST\].*?(?:\[/INST\]|\Z))", re.DOTALL)
PLACEHOLDER_TOKEN_ID = -1  # the placeholder texts are not in the vocabulary


class EndpointHandler(BaseHandler):
    supports_suffix_tokenization = False  # a span's ids depend on where its [INST] starts

    @cached_property
    def modality_config(self) -> ModalityConfig:
        return get_modality_config(self.checkpoint)

    @cached_property
    def base_checkpoint(self) -> Checkpoint:
        return resolve_base_checkpoint(
            self.checkpoint, self.settings.base_model, DEFAULT_BASE_MODEL
        )

    def load_tokenizer(self) -> Tokenizer:
        # This rejects an unsupported `modality_builder` before the base model is downloaded.
        self.modalities = self.modality_config.modalities
        # The tokenizer files in the adapter are unused training artifacts.
        return load_sentencepiece(self.base_checkpoint)

    def open_weights(self) -> Weights:
        # Some published adapters have no LoRA file. Fail before downloading the 14 GB base model.
        validate_adapter(self.checkpoint)
        return self.base_checkpoint.open_weights()

    def load_model(self, weights: Weights) -> ModelRunner:
        modality_config, device = self.modality_config, self.device_config.device
        encoder_source = self.settings.encoder or modality_config.encoder_id
        encoder_checkpoint = self.checkpoint.open_dependency(encoder_source)
        self.encoder = modality_config.encoder_class(encoder_checkpoint, device)
        self.media_processor = modality_config.processor_class(
            encoder_checkpoint, self.encoder.config
        )
        config = self.checkpoint.config | {"model_type": "mistral"}
        weights, config = merge_adapter(self.checkpoint, weights, config)
        self.projector = load_projector(
            self.checkpoint, modality_config.name, self.encoder, self.settings.tasks_config
        )
        # The embeddings of a full batch are held twice: per forward pass, and concatenated.
        output_numel = get_batch_limits(device).encoder_batch_tokens * self.projector.output_size
        self.encoder_memory_bytes = MAX_ACTIVATION_BYTES + 2 * output_numel * torch.float32.itemsize
        return load_model_runner(config, weights, self.device_config)

    def find_stop_token_ids(self) -> frozenset[int]:
        return super().find_stop_token_ids() | self.base_checkpoint.read_eos_token_ids()

    def get_default_parameters(self, explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_new_tokens": 128}

    def parse_request(self, body: Mapping[str, Any]) -> Request:
        return parse_body(body, self.modality_config, super().parse_request)

    def build_response(self, request: Request, completions: list[list[CompletionOutput]]) -> Any:
        response = super().build_response(request, completions)
        if request.input_format != "family_specific":
            return response
        [fields] = response
        return {"output": fields.pop("generated_text")} | fields

    def process_media_item(self, item: MediaItem, parameters: Any) -> MultiModalFeature:
        self.media_processor.validate_parameters(parameters)
        return super().process_media_item(item, parameters)

    def preprocess_media(self, items: Sequence[MediaItem], options: Any) -> ProcessedMedia:
        if self.modality_config.modality == "image":
            return super().preprocess_media(items, options)
        preprocessed = self.media_processor.preprocess_item(items[0])
        return ProcessedMedia(self._build_layout(preprocessed), [preprocessed.values])

    def preprocess_image(self, image: Image.Image, options: Any) -> ProcessedMedia:
        preprocessed = self.media_processor.preprocess_item(image)
        return ProcessedMedia(self._build_layout(preprocessed), preprocessed.values)

    def encode_media(self, batch: Sequence[list[torch.Tensor]]) -> EncoderGenerator:
        remaining_inputs, embeddings = chain.from_iterable(batch), []
        while inputs := list(islice(remaining_inputs, self.encoder.max_batch_size)):
            features = yield from self.encoder.extract_features(torch.stack(inputs))
            embeddings.append(self.projector(features).flatten(0, 1))
            del features  # release the memory before the next forward pass
        return concatenate(embeddings)

    def escape_parts(self, message: Message) -> Iterator[str | MediaSource]:
        placeholder = self.modality_config.placeholder_text
        for part in super().escape_parts(message):
            if isinstance(part, str):
                yield part.replace(placeholder, placeholder[0] + ESCAPE_SENTINEL + placeholder[1:])
            elif message.role in ("user", "system"):
                yield part
            else:
                raise RequestError(
                    f"{part.field}: this model accepts media only in user and system messages"
                )

    def tokenize_prompt(self, text: str) -> list[int]:
        """Tokenize each instruction and each segment between placeholders separately.

        This matches the tokenization used in training.
        """
        token_ids = []
        for span in INSTRUCTION_PATTERN.split(text):
            first_segment, *segments = span.split(self.modality_config.placeholder_text)
            token_ids += self.tokenizer.encode(first_segment)
            for segment in segments:
                token_ids += [PLACEHOLDER_TOKEN_ID, *self.tokenizer.encode(segment)]
        return token_ids

    def build_prompt(self, token_ids: list[int], features: list[MultiModalFeature]) -> Prompt:
        return expand_placeholders(token_ids, PLACEHOLDER_TOKEN_ID, features)

    def create_output_parser(
        self, parameters: Any, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        return TruncationParser(layouts)

    def _build_layout(self, preprocessed: PreprocessedInput) -> PlaceholderLayout:
        layout_class = TruncatedLayout if preprocessed.is_truncated else PlaceholderLayout
        return layout_class((self.modality_config.placeholder_text,), (self.projector.num_tokens,))
