"""MiniCPM-V's model loading, request parsing, prompt format and response format."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from handlers.base import BaseHandler
from handlers.checkpoint import Weights
from handlers.errors import RequestError
from handlers.families.minicpm import demo
from handlers.families.minicpm.grounding import GROUNDING_TAGS, GroundingParser
from handlers.families.minicpm.parameters import (
    MAX_INPUT_TOKENS,
    MiniCPMParameters,
    get_chat_defaults,
    validate_request,
)
from handlers.families.minicpm.placeholders import (
    PACKED_FRAME_TEXT,
    PLACEHOLDER_TOKEN,
    VideoLayout,
    insert_placeholder_texts,
)
from handlers.families.minicpm.processor import MiniCPMProcessor, ProcessorOptions
from handlers.families.minicpm.routes import build_demo_routes
from handlers.families.minicpm.slicing import ImageSlicer
from handlers.families.minicpm.versions import VersionConfig, get_version_config
from handlers.families.minicpm.video import FrameSampler
from handlers.families.shared.field_paths import rename_sources
from handlers.families.shared.reasoning import END_THINK, THINK, ReasoningParser, ends_in_reasoning
from handlers.layers.backends.device import get_batch_limits
from handlers.media import MediaItem, MediaSource
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.minicpm import MiniCPMVisionEncoder, ResamplerInput
from handlers.models.vision.resampler import NO_TEMPORAL_ID
from handlers.processing.extra_routes import ExtraRoute
from handlers.processing.multimodal import (
    MultiModalFeature,
    PlaceholderLayout,
    ProcessedMedia,
    ProcessedMessage,
)
from handlers.processing.output_parser import OutputParser
from handlers.request import Message, Request, parse_request
from handlers.worker.loader import load_model_runner
from handlers.worker.model_runner import ModelRunner

if TYPE_CHECKING:
    from handlers.smoke_tests import SmokeTest


class EndpointHandler(BaseHandler):
    parameters_class = MiniCPMParameters
    modalities = frozenset({"image", "video"})
    placeholder_token = PLACEHOLDER_TOKEN
    part_separator = "\n"
    allowed_special_tokens = GROUNDING_TAGS
    stop_tokens = ("<|im_end|>",)
    penalize_prompt = False

    @cached_property
    def version_config(self) -> VersionConfig:
        return get_version_config(self.checkpoint.config)

    def load_model(self, weights: Weights) -> ModelRunner:
        config = self.checkpoint.config
        decoder_config = config | {"model_type": self.version_config.decoder_type}
        preprocessor_config = self.checkpoint.read_json("preprocessor_config.json")
        self.vision_encoder = encoder = MiniCPMVisionEncoder(
            config, preprocessor_config, weights, self.device_config
        )
        # A single media item can exceed the batch's token budget, but not `MAX_INPUT_TOKENS`.
        limits = get_batch_limits(self.device_config.device)
        max_batch_tokens = max(limits.encoder_batch_tokens, MAX_INPUT_TOKENS)
        self.encoder_memory_bytes = encoder.estimate_memory_bytes(max_batch_tokens)
        slicer = ImageSlicer(preprocessor_config.get("scale_resolution", 448), encoder.patch_size)
        self._media_processor = MiniCPMProcessor(slicer, encoder.num_queries)
        slice_mode = preprocessor_config.get("slice_mode", True)
        self._max_slices = preprocessor_config.get("max_slice_nums", 9) if slice_mode else 1
        self._use_image_id = preprocessor_config.get("use_image_id", True)
        return load_model_runner(decoder_config, weights.with_prefix("llm."), self.device_config)

    def find_stop_token_ids(self) -> frozenset[int]:
        eos_token_id = self.tokenizer.get_token_id(self.version_config.eos_token)
        return super().find_stop_token_ids() | {eos_token_id}

    # Request parsing

    def get_default_parameters(self, explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
        return get_chat_defaults(self.version_config, explicit_parameters)

    def parse_request(self, body: Mapping[str, Any]) -> Request:
        if demo.is_demo_body(body):
            return self.parse_demo_request(body)
        request = super().parse_request(body)
        validate_request(request, self.version_config)
        return request

    def parse_demo_request(self, body: Mapping[str, Any]) -> Request:
        """Parse a body in the demo server's format, where `enable_thinking` defaults to true."""

        def get_demo_defaults(explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
            defaults = self.get_default_parameters(explicit_parameters)
            return defaults | {"enable_thinking": self.version_config.supports_thinking}

        converted_body, image_field_paths = demo.convert_body(body, self.settings)
        request = parse_request(
            converted_body, self.parameters_class, get_demo_defaults, self.settings
        )
        validate_request(request, self.version_config)
        return rename_sources(request, image_field_paths)

    def validate_length(self, num_tokens: int, parameters: MiniCPMParameters) -> None:
        # The reference implementation silently truncates the prompt's end, including the question.
        if num_tokens > parameters.max_inp_length:
            raise RequestError(
                f"inputs: the prompt has at least {num_tokens} tokens, but max_inp_length is "
                f"{parameters.max_inp_length}; shorten it, lower max_slice_nums, or set `truncate`"
            )
        super().validate_length(num_tokens, parameters)

    # Media processing

    def preprocess_media(
        self, items: Sequence[MediaItem], options: ProcessorOptions
    ) -> ProcessedMedia:
        return self._media_processor.preprocess_items(items, options)

    def encode_media(self, batch: Sequence[list[ResamplerInput]]) -> EncoderGenerator:
        return self.vision_encoder.encode(list(chain.from_iterable(batch)))

    def process_media_sources(
        self, sources: Sequence[MediaSource], parameters: MiniCPMParameters
    ) -> Iterator[MultiModalFeature | str]:
        """Yield one part per source. A group's later frames yield only `PLACEHOLDER_TOKEN`."""
        image_sources = (source for source in sources if source.modality == "image")
        groups, num_packed_frames = iter(parameters.temporal_ids), 0
        for source in sources:
            if source.modality == "video":
                options = self._get_video_options(parameters)
                yield self.mm_processor.process_items([self.load_media(source)], options)
            elif num_packed_frames:
                num_packed_frames -= 1
                yield PLACEHOLDER_TOKEN
            else:
                temporal_ids = next(groups, (NO_TEMPORAL_ID,))
                group = islice(image_sources, len(temporal_ids))
                num_packed_frames = len(temporal_ids) - 1
                max_slices = parameters.max_slice_nums or self._max_slices
                options = ProcessorOptions(max_slices, temporal_ids)
                yield self.mm_processor.process_items(list(map(self.load_media, group)), options)

    def _get_video_options(self, parameters: MiniCPMParameters) -> ProcessorOptions:
        has_num_frames = "num_frames" in parameters.model_fields_set
        sampler = FrameSampler(
            pack_frames=self.version_config.supports_frame_packing,
            fps=parameters.choose_fps or self.version_config.video_fps,
            max_frames=self.settings.max_video_frames,
            num_frames=parameters.num_frames if has_num_frames else None,
            group_size=parameters.force_packing,
        )
        max_slices = parameters.max_slice_nums or self.version_config.max_video_slices
        return ProcessorOptions(max_slices, sampler)

    # Prompt building

    def process_messages(
        self, messages: Sequence[Message], parameters: MiniCPMParameters
    ) -> list[ProcessedMessage]:
        if parameters.system_prompt:
            messages = [Message("system", (parameters.system_prompt,)), *messages]
        return super().process_messages(messages, parameters)

    def render_prompt(
        self, messages: Sequence[ProcessedMessage], parameters: MiniCPMParameters
    ) -> str:
        placeholders = []
        for part in (part for message in messages for part in message.parts):
            if isinstance(part, MultiModalFeature):
                use_image_id = parameters.use_image_id
                if use_image_id is None:
                    use_image_id = self._use_image_id and not isinstance(part.layout, VideoLayout)
                placeholders += [(text, use_image_id) for text in part.layout.placeholder_texts]
            elif part == PLACEHOLDER_TOKEN:  # cannot be user text, which is escaped
                placeholders.append((PACKED_FRAME_TEXT, False))
        # Render one token per image first, because image ids and frame groups span messages.
        template_messages = [
            {"role": message.role, "content": self.flatten_content(message, PLACEHOLDER_TOKEN)}
            for message in messages
        ]
        enable_thinking = bool(parameters.enable_thinking)
        prompt = self.tokenizer.apply_chat_template(
            template_messages, enable_thinking=enable_thinking
        )
        return insert_placeholder_texts(prompt, placeholders)

    def tokenize_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=True)  # version 4.0 prepends <s>

    # Output parsing

    def create_output_parser(
        self, parameters: MiniCPMParameters, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        parser = GroundingParser(layouts[-1].original_size if layouts else None)
        if not self.version_config.supports_thinking:
            return parser
        starts_in_reasoning = bool(parameters.enable_thinking) and self._template_starts_reasoning
        return ReasoningParser(parser, THINK, END_THINK, starts_in_reasoning)

    @cached_property
    def _template_starts_reasoning(self) -> bool:
        prompt = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": "?"}], enable_thinking=True
        )
        return ends_in_reasoning(prompt)

    # Routes and smoke tests

    def get_extra_routes(self) -> list[ExtraRoute]:
        return build_demo_routes(self.parse_demo_request, self.tokenizer)

    def get_smoke_tests(self) -> list["SmokeTest"]:
        from handlers.families.minicpm.smoke_tests import build_box_test

        return [build_box_test()]
