"""Converts a typed request into engine requests, using the hooks of a model family."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from handlers.checkpoint import Tokenizer
from handlers.engine import Engine
from handlers.engine.types import Prompt
from handlers.errors import RequestError
from handlers.media import MediaContext, prefetch_urls
from handlers.memory_budget import MemoryBudget
from handlers.processing.constraints import Constraint, ConstraintCompiler
from handlers.processing.generation_params import build_generation_params, resolve_max_new_tokens
from handlers.processing.multimodal import (
    MultiModalFeature,
    PlaceholderLayout,
    ProcessedMessage,
    truncate_prompt,
)
from handlers.processing.output_collector import EngineRequest
from handlers.processing.output_parser import ConstrainedParser, OutputParser
from handlers.processing.prepared_request import (
    PreparedRequest,
    count_sequences,
    estimate_prompt_bytes,
)
from handlers.processing.tokenization import (
    Encoder,
    tokenize_suffix,
    tokenize_text,
    validate_text_length,
)
from handlers.request import Conversation, Message, Parameters, Request
from handlers.request_scope import RequestScope
from handlers.settings import Settings

# Escaping and the chat template make several copies of the text, at up to 4 bytes per character.
RENDERING_BYTES_PER_CHAR = 32
RENDERING_BYTES_PER_PART = 1024

# Larger text batches are prepared one at a time. They are bound by the GIL, so more threads would
# only delay the event loop and the engine.
MAX_CONCURRENT_BATCH_SIZE = 16


class FamilyHooks(Protocol):
    """The family-specific steps of input processing. `BaseHandler` documents each of them."""

    @property
    def modalities(self) -> frozenset[str]: ...

    @property
    def penalize_prompt(self) -> bool: ...

    @property
    def supports_suffix_tokenization(self) -> bool: ...

    def process_messages(
        self, messages: Sequence[Message], parameters: Any, /
    ) -> list[ProcessedMessage]: ...

    def render_prompt(self, messages: Sequence[ProcessedMessage], parameters: Any, /) -> str: ...

    def tokenize_prompt(self, text: str, /) -> list[int]: ...

    def build_prompt(
        self, token_ids: list[int], features: list[MultiModalFeature], /
    ) -> Prompt: ...

    def validate_length(self, num_tokens: int, parameters: Any, /) -> None: ...

    def create_output_parser(
        self, parameters: Any, layouts: Sequence[PlaceholderLayout], /
    ) -> OutputParser: ...


class InputProcessor:
    """Fetches media, builds prompts and compiles constraints on the calling thread. Thread-safe."""

    def __init__(
        self,
        hooks: FamilyHooks,
        engine: Engine,
        tokenizer: Tokenizer,
        stop_token_ids: frozenset[int],
        settings: Settings,
        budget: MemoryBudget,
    ) -> None:
        self._hooks = hooks
        self._engine = engine
        self._tokenizer = tokenizer
        self._stop_token_ids = stop_token_ids
        self._settings = settings
        self._batch_semaphore = threading.Semaphore()
        self._constraint_compiler = ConstraintCompiler(
            tokenizer, engine.vocab_size, stop_token_ids, budget
        )

    def prepare_request(
        self, request: Request, scope: RequestScope, *, logprobs: bool
    ) -> PreparedRequest:
        """Build one validated engine request per conversation, without submitting any.

        `logprobs` enables log probabilities even if the request does not set `details`.
        """
        scope.raise_if_cancelled()
        parameters = request.parameters
        cache_salt = hashlib.sha256(
            repr((scope.client_id, parameters.cache_salt)).encode()
        ).digest()
        context_manager: AbstractContextManager[None] = nullcontext()
        if request.media_sources:
            self._validate_modalities(request)
            context = MediaContext(scope, cache_salt)
            request = request.map_sources(lambda source: replace(source, context=context))
            context_manager = prefetch_urls(request.media_sources, self._settings)
        elif len(request.conversations) > MAX_CONCURRENT_BATCH_SIZE:
            context_manager = scope.hold_semaphore(self._batch_semaphore)
        get_constraint = self._constraint_compiler.bind_request(parameters, scope, cache_salt)
        engine_requests = []
        with context_manager:
            for conversation in request.conversations:
                scope.raise_if_cancelled()
                prompt, create_parser = self._process_conversation(conversation, parameters, scope)
                raw_prompt = conversation if isinstance(conversation, str) else None
                constraint = get_constraint(raw_prompt)
                if constraint.num_sequence_bytes:
                    num_sequences = count_sequences(parameters)
                    scope.reserve(num_sequences * constraint.num_sequence_bytes, "grammar")
                engine_requests.append(
                    self._build_engine_request(
                        Prompt(prompt.token_ids, prompt.encoder_inputs, cache_salt),
                        create_parser,
                        constraint,
                        parameters,
                        echo_text=(raw_prompt or "") if parameters.return_full_text else "",
                        logprobs=logprobs,
                    )
                )
        return PreparedRequest(engine_requests, parameters, scope, stream=request.stream)

    def _validate_modalities(self, request: Request) -> None:
        for source in request.media_sources:
            if source.modality not in self._hooks.modalities:
                supported = ", ".join(["text", *sorted(self._hooks.modalities)])
                raise RequestError(
                    f"{source.field}: this model does not support {source.modality} input; "
                    f"supported modalities: {supported}"
                )

    def _build_engine_request(
        self,
        prompt: Prompt,
        create_parser: Callable[[], OutputParser],
        constraint: Constraint,
        parameters: Parameters,
        *,
        echo_text: str,
        logprobs: bool,
    ) -> EngineRequest:
        max_new_tokens = resolve_max_new_tokens(
            parameters, len(prompt.token_ids), self._engine.context_length
        )
        if constraint.create_parser:
            create_parser = partial(ConstrainedParser, constraint.create_parser, create_parser)
        generation_params = build_generation_params(
            parameters,
            constraint,
            max_new_tokens=max_new_tokens,
            stop_token_ids=self._stop_token_ids,
            vocab_size=self._engine.vocab_size,
            penalize_prompt=self._hooks.penalize_prompt,
            logprobs=logprobs,
        )
        self._engine.validate_request(prompt, generation_params)
        return EngineRequest(
            prompt, generation_params, create_parser, echo_text, parameters.choices or ()
        )

    def _process_conversation(
        self, conversation: Conversation, parameters: Parameters, scope: RequestScope
    ) -> tuple[Prompt, Callable[[], OutputParser]]:
        """Return the validated prompt and the factory of its output parser."""
        create_parser: Callable[[], OutputParser] = OutputParser
        if isinstance(conversation, str):
            encode = partial(self._tokenizer.encode, add_special_tokens=True)
            prompt = Prompt(self._tokenize(conversation, encode, parameters, scope))
        else:
            with scope.reserve(_estimate_rendering_bytes(conversation), "inputs"):
                messages = self._hooks.process_messages(conversation, parameters)
                parts = (part for message in messages for part in message.parts)
                features = [part for part in parts if isinstance(part, MultiModalFeature)]
                token_ids = self._tokenize(
                    self._hooks.render_prompt(messages, parameters),
                    self._hooks.tokenize_prompt,
                    parameters,
                    scope,
                    needs_all_tokens=bool(features) or not self._hooks.supports_suffix_tokenization,
                )
            prompt = self._hooks.build_prompt(token_ids, features)
            layouts = [feature.layout for feature in features]
            create_parser = partial(self._hooks.create_output_parser, parameters, layouts)
        if parameters.truncate is not None:
            prompt = truncate_prompt(prompt, parameters.truncate)
        if not prompt.token_ids:
            raise RequestError("inputs: the prompt has no tokens; send some text")
        self._hooks.validate_length(len(prompt.token_ids), parameters)
        scope.reserve(estimate_prompt_bytes(len(prompt.token_ids), parameters), "inputs")
        return prompt, create_parser

    def _tokenize(
        self,
        text: str,
        encode: Encoder,
        parameters: Parameters,
        scope: RequestScope,
        *,
        needs_all_tokens: bool = False,
    ) -> list[int]:
        context_length = self._engine.context_length
        if parameters.truncate is None or parameters.truncate >= context_length:
            validate_text_length(text, encode, context_length, scope)
        elif not needs_all_tokens:
            return tokenize_suffix(text, encode, parameters.truncate, scope, "inputs")
        return tokenize_text(text, encode, scope, "inputs")


def _estimate_rendering_bytes(messages: Sequence[Message]) -> int:
    parts = [part for message in messages for part in message.parts]
    num_chars = sum(len(part) for part in parts if isinstance(part, str))
    return RENDERING_BYTES_PER_CHAR * num_chars + RENDERING_BYTES_PER_PART * len(parts)
