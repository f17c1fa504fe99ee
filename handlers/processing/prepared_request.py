"""A request that is ready for the engine, with memory reserved for its outputs and response."""

from collections.abc import Callable

from handlers.engine import Engine
from handlers.processing.output_collector import (
    CompletionDelta,
    EngineRequest,
    RequestOutputCollector,
)
from handlers.request import Parameters
from handlers.request_scope import RequestScope, Reservation

# Most completions end long before a large `max_new_tokens`, so only this many tokens of each are
# reserved in advance. The reservation grows with longer outputs.
INITIAL_OUTPUT_TOKENS = 512
GROWTH_FACTOR = 1.25

# Sizes of Python objects, rounded up from measurements.
PROMPT_TOKEN_BYTES = 48
SEQUENCE_TOKEN_BYTES = 32  # in each sequence: the id, its share of the block table and block hashes
SEQUENCE_BYTES = 4096
OUTPUT_TOKEN_BYTES = 160  # a token and its text, until the request ends
LOGPROB_BYTES = 160  # the token's own log probability, or one of `top_n_tokens`
RESPONSE_LOGPROB_BYTES = 640  # the same as a dictionary, and serialized
RESPONSE_CHOICE_BYTES = 512
RESPONSE_BYTES_PER_CHAR = 12  # serialization copies text, at up to 4 bytes per character


def count_sequences(parameters: Parameters) -> int:
    """Return the number of sequences that the engine runs for one conversation."""
    return max(parameters.n, parameters.best_of, parameters.num_beams)


def estimate_prompt_bytes(num_tokens: int, parameters: Parameters) -> int:
    sequence_bytes = SEQUENCE_BYTES + SEQUENCE_TOKEN_BYTES * num_tokens
    return PROMPT_TOKEN_BYTES * num_tokens + count_sequences(parameters) * sequence_bytes


class PreparedRequest:
    def __init__(
        self,
        engine_requests: list[EngineRequest],
        parameters: Parameters,
        scope: RequestScope,
        *,
        stream: bool,
    ) -> None:
        self._engine_requests, self._is_streaming = engine_requests, stream
        self._has_top_tokens = parameters.top_n_tokens > 0
        num_logprobs = engine_requests[0].generation_params.needs_logprobs + parameters.top_n_tokens
        stored_bytes = self._token_bytes = OUTPUT_TOKEN_BYTES + num_logprobs * LOGPROB_BYTES
        if parameters.details and not stream:
            self._token_bytes += num_logprobs * RESPONSE_LOGPROB_BYTES

        choices = parameters.choices or ()
        scores_bytes = RESPONSE_CHOICE_BYTES * len(choices)
        scores_bytes += RESPONSE_BYTES_PER_CHAR * sum(map(len, choices))
        # These sequences output nothing until they finish, so their growth cannot be observed.
        is_buffered = parameters.num_beams > 1 or parameters.best_of > parameters.n
        num_buffered = count_sequences(parameters) if is_buffered else 0
        initial_limit = max(INITIAL_OUTPUT_TOKENS, parameters.min_new_tokens)
        fixed_bytes = num_initial_tokens = self._max_tokens = 0
        for request in engine_requests:
            params = request.generation_params
            max_tokens = params.max_new_tokens
            if choices:
                max_tokens = max(map(len, params.choices)) + 1
            fixed_bytes += scores_bytes + num_buffered * max_tokens * stored_bytes
            fixed_bytes += params.n * RESPONSE_BYTES_PER_CHAR * len(request.echo_text)
            num_initial_tokens += params.n * min(max_tokens, initial_limit)
            self._max_tokens += params.n * max_tokens
        scope.reserve(fixed_bytes, "choices" if choices else "parameters")
        self._reservation = scope.reserve(num_initial_tokens * self._token_bytes, "parameters")

    def submit(
        self, engine: Engine, on_output: Callable[[], None] | None
    ) -> RequestOutputCollector:
        requests, stream = self._engine_requests, self._is_streaming
        max_bytes = self._max_tokens * self._token_bytes
        if self._reservation.num_bytes >= max_bytes:
            return RequestOutputCollector(engine, requests, stream=stream, on_output=on_output)
        # Top tokens are large, so they are collected and counted after every step. Other tokens
        # are counted when their conversation finishes; until then, the KV cache bounds them.
        collector = _ReservingCollector(
            engine, requests, stream=stream or self._has_top_tokens, on_output=on_output
        )
        collector.reservation, collector.token_bytes = self._reservation, self._token_bytes
        collector.max_bytes = max_bytes
        collector.may_wait = not stream  # a stream may be read on an event loop
        return collector


class _ReservingCollector(RequestOutputCollector):
    """Grows the reservation with the outputs, and fails the request if the budget is exhausted."""

    reservation: Reservation
    token_bytes: int
    max_bytes: int
    may_wait: bool

    def drain_outputs(self) -> list[CompletionDelta]:
        deltas = super().drain_outputs()
        num_bytes = self.num_generated_tokens * self.token_bytes
        if num_bytes > self.reservation.num_bytes:
            try:
                if not self.reservation.try_resize(
                    min(int(num_bytes * GROWTH_FACTOR), self.max_bytes)
                ):
                    self.reservation.resize(num_bytes, wait=self.may_wait)
            except Exception:
                self.cancel()
                raise
        return deltas
