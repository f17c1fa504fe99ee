"""Collects the engine's outputs for one request and parses them into deltas and completions."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from handlers.engine import Engine
from handlers.engine.request_state import RequestState
from handlers.engine.types import EngineOutput, FinishReason, GenerationParams, Prompt
from handlers.errors import HandlersError
from handlers.processing.output_parser import OutputParser
from handlers.worker.types import SampledToken


@dataclass(frozen=True)
class EngineRequest:
    """One processed conversation, ready to submit to the engine."""

    prompt: Prompt
    generation_params: GenerationParams
    create_parser: Callable[[], OutputParser]
    echo_text: str = ""  # prepended to the completion for `return_full_text`
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompletionOutput:
    text: str
    reasoning: str
    extra_fields: dict[str, Any]  # response fields, such as `boxes`, `actions` and `scores`
    tokens: list[SampledToken]
    finish_reason: FinishReason
    seed: int | None
    prompt_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class CompletionDelta:
    """One token of a completion. `text` may be empty or include text buffered by earlier tokens.

    Without `stream`, a completion has one delta, with its last token and all of its text.
    """

    conversation_index: int  # index in `Request.conversations`
    sample_index: int  # index among the `n` completions
    token: SampledToken
    text: str
    reasoning: str
    completion: CompletionOutput | None = None  # set on the last token


@dataclass
class _CompletionState:
    parser: OutputParser
    tokens: list[SampledToken] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    reasoning_texts: list[str] = field(default_factory=list)


class RequestOutputCollector:
    """Submits engine requests and collects their outputs.

    Iterate over it to block for deltas, or call `drain_outputs` after each `on_output` call.
    `on_output` runs on the engine thread: after each step if `stream` is set, otherwise when a
    conversation finishes. Only one thread at a time may read; any thread may call `cancel`.
    """

    def __init__(
        self,
        engine: Engine,
        engine_requests: list[EngineRequest],
        *,
        stream: bool,
        on_output: Callable[[], None] | None,
    ) -> None:
        # Indexed by conversation, then by sample. Empty until `is_finished`.
        self.completions: list[list[CompletionOutput]] = []
        self.num_generated_tokens = 0
        self._engine_requests, self._is_streaming = engine_requests, stream
        self._output_ready = threading.Event()
        self._on_output = on_output or self._output_ready.set
        self._output_queue: deque[tuple[int, list[EngineOutput] | HandlersError]] = deque()
        self._states: dict[tuple[int, int], _CompletionState] = {}
        self._finished: dict[int, dict[int, CompletionOutput]] = defaultdict(dict)
        self._num_unfinished = sum(request.generation_params.n for request in engine_requests)
        self._engine, state = engine, RequestState()
        self._groups = [
            engine.add_request(
                request.prompt,
                request.generation_params,
                self._make_callback(index),
                stream=stream,
                request=state,
            )
            for index, request in enumerate(engine_requests)
        ]

    @property
    def is_finished(self) -> bool:
        return self._num_unfinished == 0

    @property
    def first_token_at(self) -> float | None:
        """The `time.perf_counter` timestamp of the earliest generated token."""
        return min(filter(None, (group.first_token_at for group in self._groups)), default=None)

    def cancel(self) -> None:
        """Cancel the unfinished sequences. Takes effect within one engine step."""
        for group in self._groups:
            self._engine.abort_request(group)

    def drain_outputs(self) -> list[CompletionDelta]:
        """Return the queued deltas without blocking. Raise the error of a failed request."""
        deltas = []
        while self._output_queue:
            index, outputs = self._output_queue.popleft()
            if isinstance(outputs, HandlersError):
                self.cancel()
                raise outputs
            for output in outputs:
                deltas += self._process_output(index, output)
        if self.is_finished:
            self.completions = [
                [completion for _, completion in sorted(samples.items())]
                for _, samples in sorted(self._finished.items())
            ]
        return deltas

    def __iter__(self) -> Iterator[CompletionDelta]:
        try:
            while not self.is_finished:
                self._output_ready.wait()
                self._output_ready.clear()
                yield from self.drain_outputs()
        finally:
            self.cancel()

    def _make_callback(self, index: int) -> Callable[[list[EngineOutput] | HandlersError], None]:
        output_queue, on_output = self._output_queue, self._on_output

        def enqueue_outputs(outputs: list[EngineOutput] | HandlersError) -> None:
            output_queue.append((index, outputs))
            on_output()

        return enqueue_outputs

    def _process_output(self, index: int, output: EngineOutput) -> list[CompletionDelta]:
        key = (index, output.sample_index)
        if key not in self._states:
            self._states[key] = _CompletionState(self._engine_requests[index].create_parser())
        state, tokens, texts = self._states[key], output.tokens, output.texts
        state.tokens += tokens
        self.num_generated_tokens += len(tokens)
        if not self._is_streaming:
            tokens, texts = tokens[-1:], ["".join(texts)]
        deltas: list[CompletionDelta] = []
        for token, text in zip(tokens, texts, strict=True):
            is_final = output.finish_reason is not None and len(deltas) + 1 == len(tokens)
            parsed = state.parser.parse_delta(text, final=is_final)
            state.texts.append(parsed.text)
            state.reasoning_texts.append(parsed.reasoning)
            deltas.append(CompletionDelta(*key, token, parsed.text, parsed.reasoning))
        if output.finish_reason:
            deltas[-1].completion = self._finish_completion(index, output, output.finish_reason)
        return deltas

    def _finish_completion(
        self, index: int, output: EngineOutput, finish_reason: FinishReason
    ) -> CompletionOutput:
        request, state = (
            self._engine_requests[index],
            self._states.pop((index, output.sample_index)),
        )
        fields = state.parser.extract_fields([token.id for token in state.tokens])
        if request.choices:
            fields["scores"] = dict(zip(request.choices, output.choice_scores, strict=True))
        params = request.generation_params
        completion = self._finished[index][output.sample_index] = CompletionOutput(
            text=request.echo_text + "".join(state.texts),
            reasoning="".join(state.reasoning_texts),
            extra_fields=fields,
            tokens=state.tokens,
            finish_reason=finish_reason,
            seed=params.seed if params.sampling.temperature else None,
            prompt_tokens=len(request.prompt.token_ids),
            cached_tokens=self._groups[index].num_cached_tokens,
        )
        self._num_unfinished -= 1
        return completion
