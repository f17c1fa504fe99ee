"""`BaseHandler`: the public calls, and the hooks that a model family overrides."""

import logging
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from PIL import Image

from handlers.checkpoint import Checkpoint, Tokenizer, Weights, load_tokenizer, open_checkpoint
from handlers.engine import Engine
from handlers.engine.types import Prompt
from handlers.errors import RequestError
from handlers.layers.backends.device import resolve_device_config
from handlers.media import MediaItem, MediaSource, load_media_item
from handlers.memory_budget import create_memory_budget
from handlers.models.encoder import EncoderGenerator
from handlers.processing import response
from handlers.processing.extra_routes import ExtraRoute
from handlers.processing.generation_params import validate_prompt_length
from handlers.processing.input_processor import InputProcessor
from handlers.processing.media_processor import MultiModalProcessor
from handlers.processing.multimodal import (
    MultiModalFeature,
    PlaceholderLayout,
    ProcessedMedia,
    ProcessedMessage,
    concatenate_frames,
    count_tensor_bytes,
    expand_placeholders,
)
from handlers.processing.output_collector import CompletionOutput, RequestOutputCollector
from handlers.processing.output_parser import OutputParser, TrimmingParser
from handlers.request import Message, Parameters, Request, parse_request
from handlers.request_scope import RequestScope
from handlers.resources import get_untouched_memory
from handlers.settings import Settings
from handlers.startup import run_startup_callbacks
from handlers.worker.model_runner import ModelRunner
from handlers.worker.threads import run_in_temporary_thread

if TYPE_CHECKING:
    from handlers.smoke_tests import SmokeTest

logger = logging.getLogger(__name__)


class BaseHandler:
    """Thread-safe request handler. A model family subclasses it and overrides the hooks."""

    parameters_class: ClassVar[type[Parameters]] = Parameters
    modalities: frozenset[str] = frozenset()  # supported input modalities other than text
    placeholder_token: str = ""  # marks one range of media embeddings in the prompt text
    part_separator: ClassVar[str] = ""
    # Special tokens that are allowed in user text and kept in the model's output.
    allowed_special_tokens: ClassVar[tuple[str, ...]] = ()
    stop_tokens: ClassVar[tuple[str, ...]] = ()  # in addition to the checkpoint's EOS tokens
    penalize_prompt: ClassVar[bool] = True  # whether repetition penalties count prompt tokens
    # Whether `tokenize_prompt` gives the same ids for the end of a text without its beginning.
    supports_suffix_tokenization: ClassVar[bool] = True
    encoder_memory_bytes: int = 0  # device memory that the encoder needs for its largest input

    def __init__(self, path: str | Path | Checkpoint = "", **settings: Any) -> None:
        start_time = time.perf_counter()
        self.settings = config = Settings(**settings)
        self.checkpoint = open_checkpoint(path, config)
        self.device_config = resolve_device_config(config.device, config.dtype, config.load_bits)
        self.tokenizer = self.load_tokenizer()
        weights = self.open_weights()
        decoder = run_in_temporary_thread(partial(self.load_model, weights))
        weights.check_all_loaded()
        # A config may list a stop token id that is out of range for the LM head.
        self.stop_token_ids = frozenset(
            token_id
            for token_id in self.find_stop_token_ids()
            if 0 <= token_id < decoder.vocab_size
        )
        self.mm_processor = MultiModalProcessor(self.preprocess_media, self.encode_media)
        self.parse_request({"inputs": "Hello"})  # validates `default_parameters` at startup
        untouched_bytes = get_untouched_memory()
        self.engine = Engine(decoder, self.tokenizer, config, self.encoder_memory_bytes)
        kv_cache_bytes = get_untouched_memory() - untouched_bytes  # pages in as it fills
        self.memory_budget = create_memory_budget(config, kv_cache_bytes)
        self._input_processor = InputProcessor(
            self, self.engine, self.tokenizer, self.stop_token_ids, config, self.memory_budget
        )
        run_startup_callbacks(self)
        logger.info("Ready in %.1f s: %s", time.perf_counter() - start_time, self.engine)

    def __call__(self, body: Mapping[str, Any]) -> Any:
        request = self.parse_request(body)
        if request.stream:
            raise RequestError("stream: this call cannot stream; use `handler.stream`, or omit it")
        with RequestScope(self.memory_budget) as scope:
            collector = self.submit_request(request, scope=scope)
            for _ in collector:
                pass
            return self.build_response(request, collector.completions)

    def stream(self, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Return an iterator of TGI stream events. Closing it cancels the request.

        An invalid request raises here, before the first event.
        """
        request = self.parse_request(body)
        response.check_streamable(request)
        with ExitStack() as stack:
            scope = stack.enter_context(RequestScope(self.memory_budget))
            request = replace(request, stream=True)
            prepared = self._input_processor.prepare_request(request, scope, logprobs=True)
            stack.pop_all()

        def iter_events() -> Iterator[dict[str, Any]]:
            # Submit on the first `next`, so that an iterator that is never started runs nothing.
            with scope:
                for index, delta in enumerate(prepared.submit(self.engine, None), 1):
                    yield response.build_stream_event(request, index, delta, self.tokenizer)

        events = iter_events()
        weakref.finalize(events, scope.close)  # an unstarted generator skips its `with` block
        return events

    def parse_request(self, body: Mapping[str, Any]) -> Request:
        """Validate `body` without fetching or decoding media. Override it for a custom format."""
        return parse_request(
            body, self.parameters_class, self.get_default_parameters, self.settings
        )

    def submit_request(
        self,
        request: Request,
        on_output: Callable[[], None] | None = None,
        *,
        logprobs: bool = False,
        scope: RequestScope | None = None,
    ) -> RequestOutputCollector:
        """Fetch and preprocess the media on the calling thread, then submit to the engine.

        The caller closes `scope` after it has built the response. Cancelling `scope` interrupts
        this call; afterwards, cancel the returned collector. Without `scope`, the request's memory
        is reserved until the collector is garbage collected.
        """
        if scope is not None:
            prepared = self._input_processor.prepare_request(request, scope, logprobs=logprobs)
            return prepared.submit(self.engine, on_output)
        with ExitStack() as stack:
            scope = stack.enter_context(RequestScope(self.memory_budget))
            collector = self.submit_request(request, on_output, logprobs=logprobs, scope=scope)
            weakref.finalize(collector, stack.pop_all().close)
        return collector

    def build_response(self, request: Request, completions: list[list[CompletionOutput]]) -> Any:
        return response.build_response(request, completions, self.tokenizer)

    def close(self) -> None:
        self.engine.close()

    # Loading hooks

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint, self.allowed_special_tokens)

    def open_weights(self) -> Weights:
        return self.checkpoint.open_weights()

    def load_model(self, weights: Weights) -> ModelRunner:
        """Load the encoders, then the decoder. Every tensor must be loaded or ignored."""
        raise NotImplementedError

    def find_stop_token_ids(self) -> frozenset[int]:
        token_ids = {self.tokenizer.get_token_id(token) for token in self.stop_tokens}
        return frozenset(
            token_ids | self.checkpoint.read_eos_token_ids() | self.tokenizer.eos_token_ids
        )

    def get_default_parameters(self, explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the family's defaults, which may depend on the explicitly set parameters."""
        return {"max_new_tokens": 512}

    # Media hooks

    def get_processor_options(self, parameters: Any) -> Hashable:
        """Return the parameters that affect image embeddings, as `preprocess_image` options."""
        return None

    def preprocess_image(self, image: Image.Image, options: Any) -> ProcessedMedia:
        """Resize and tile an EXIF-rotated RGB image. Never runs on the engine thread."""
        raise NotImplementedError

    def encode_image(self, inputs: Any) -> EncoderGenerator:
        """Run the vision encoder on the output of `preprocess_image`, on the engine thread."""
        raise NotImplementedError

    def process_media_sources(
        self, sources: Sequence[MediaSource], parameters: Any
    ) -> Iterator[MultiModalFeature | str]:
        """Lazily yield a feature or replacement text for each of `sources`, in order."""
        return (self.process_media_item(self.load_media(source), parameters) for source in sources)

    def process_media_item(self, item: MediaItem, parameters: Any) -> MultiModalFeature:
        num_frames = parameters.num_frames if item.modality == "video" else None
        return self.mm_processor.process_items(
            [item], (self.get_processor_options(parameters), num_frames)
        )

    def preprocess_media(self, items: Sequence[MediaItem], options: Any) -> ProcessedMedia:
        """Preprocess an image, or a video as uniformly sampled frames that are each an image."""
        [item], (image_options, num_frames) = items, options
        images = (
            item.open_video().sample_uniform_frames(num_frames)
            if num_frames
            else [item.decode_image()]
        )
        frames, num_placeholder_tokens = [], 0
        with item.scope.reserve(0, item.field) as reservation:
            for image in images:
                frames.append(frame := self.preprocess_image(image, image_options))
                reservation.resize(reservation.num_bytes + count_tensor_bytes(frame.inputs))
                num_placeholder_tokens += sum(frame.layout.placeholder_lengths)
                # Reject an oversized video before decoding its next frame.
                validate_prompt_length(num_placeholder_tokens, self.engine.context_length)
        return concatenate_frames(frames)

    def encode_media(self, batch: Sequence[Any]) -> EncoderGenerator:
        """Encode the `ProcessedMedia.inputs` of several media items, possibly of several requests.

        Returns their embeddings concatenated in order. The default encodes one image at a time.
        """
        embeddings = []
        for image in chain.from_iterable(batch):
            embeddings.append((yield from self.encode_image(image)))
        return torch.cat(embeddings)

    # Prompt and output hooks

    def process_messages(
        self, messages: Sequence[Message], parameters: Any
    ) -> list[ProcessedMessage]:
        """Escape the text parts and process the media parts, preserving their order."""
        sources = [
            part for message in messages for part in message.parts if not isinstance(part, str)
        ]
        features = self.process_media_sources(sources, parameters)
        processed_messages, num_placeholder_tokens = [], 0
        for message in messages:
            parts: list[str | MultiModalFeature] = []
            for part in self.escape_parts(message):
                parts.append(processed := part if isinstance(part, str) else next(features))
                if isinstance(processed, MultiModalFeature) and parameters.truncate is None:
                    num_placeholder_tokens += sum(processed.layout.placeholder_lengths)
                    # Reject an oversized prompt before decoding the next media item.
                    self.validate_length(num_placeholder_tokens, parameters)
            processed_messages.append(ProcessedMessage(message.role, tuple(parts)))
        return processed_messages

    def validate_length(self, num_tokens: int, parameters: Any) -> None:
        """Raise `RequestError` if a prompt of at least `num_tokens` tokens is too long."""
        validate_prompt_length(num_tokens, self.engine.context_length)

    def render_prompt(self, messages: Sequence[ProcessedMessage], parameters: Any) -> str:
        """Render the prompt text, with placeholder text for each image or clip."""
        chat = [
            {"role": message.role, "content": self.flatten_content(message)} for message in messages
        ]
        enable_thinking = parameters.enable_thinking
        variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        return self.tokenizer.apply_chat_template(chat, **variables)

    def tokenize_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def build_prompt(self, token_ids: list[int], features: list[MultiModalFeature]) -> Prompt:
        """Expand the placeholders of `features` in the output of `tokenize_prompt`."""
        if not features:
            return Prompt(token_ids)
        return expand_placeholders(
            token_ids, self.tokenizer.get_token_id(self.placeholder_token), features
        )

    def create_output_parser(
        self, parameters: Any, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        """Create the parser for one completion. `layouts` describes the prompt's media."""
        return TrimmingParser()

    # Server and command hooks

    def get_extra_routes(self) -> Sequence[ExtraRoute]:
        """Return the family's own HTTP routes, which are served beside the standard ones."""
        return ()

    def get_smoke_tests(self) -> Sequence["SmokeTest"]:
        """Return the family's own tests for `handlers verify`. Import them in this method."""
        return ()

    # Utilities for the hooks

    def load_media(self, source: MediaSource) -> MediaItem:
        return load_media_item(source, self.settings)

    def escape_parts(self, message: Message) -> Iterator[str | MediaSource]:
        # Join adjacent text parts before escaping: together they could form a control token.
        for is_text, group in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                yield self.tokenizer.escape(self.part_separator.join(map(str, group)))
            else:
                yield from group

    def flatten_content(self, message: ProcessedMessage, placeholder_text: str = "") -> str:
        """Join the message's parts. `placeholder_text`, if set, replaces each layout's own text."""
        texts: list[str] = []
        for part in message.parts:
            texts += (
                [part]
                if isinstance(part, str)
                else [placeholder_text or text for text in part.layout.placeholder_texts]
            )
        return self.part_separator.join(texts)
