"""Prometheus metrics and the per-request log line."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from handlers.engine import Engine
from handlers.memory_budget import MemoryBudget
from handlers.processing.output_collector import CompletionDelta, RequestOutputCollector
from handlers.server.http_errors import HttpError

LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)

logger = logging.getLogger(__name__)
# Not `secrets`, whose system call would release the GIL on the event loop for every request.
_id_generator = random.Random()


@dataclass
class RequestMetrics:
    """Sizes and timings of one request. Must never contain client-supplied text."""

    route: str
    request_id: str = field(default_factory=lambda: f"{_id_generator.getrandbits(64):016x}")
    status: int = 200
    error_type: str = ""  # a stream can fail after its status has been sent
    error_field: str | None = None
    num_bytes_in: int = 0
    num_bytes_out: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0
    arrival_time: float = field(default_factory=time.perf_counter)
    first_token_at: float | None = None

    def record_error(self, error: HttpError) -> None:
        self.error_type, self.error_field = error.error_type, error.field

    def record_outputs(
        self, collector: RequestOutputCollector, deltas: list[CompletionDelta]
    ) -> None:
        self.first_token_at = self.first_token_at or collector.first_token_at
        self.num_generated_tokens = collector.num_generated_tokens
        for delta in deltas:
            if delta.completion and delta.sample_index == 0:
                self.num_prompt_tokens += delta.completion.prompt_tokens
                self.num_cached_tokens += delta.completion.cached_tokens


class ServerMetrics:
    def __init__(
        self, engine: Engine, budget: MemoryBudget, get_num_preprocessing: Callable[[], int]
    ) -> None:
        self._registry = registry = CollectorRegistry()

        def add_gauge(name: str, description: str, get_value: Callable[[], float]) -> None:
            Gauge(name, description, registry=registry).set_function(get_value)

        def add_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"handlers_{name}", description, labels, registry=registry)

        def add_histogram(name: str, description: str) -> Histogram:
            return Histogram(
                f"handlers_{name}", description, buckets=LATENCY_BUCKETS_S, registry=registry
            )

        engine_labels = {"decoder": engine.model_runner.name, "path": engine.backend_name}
        Info("handlers_engine", "Model runner and backend in use", registry=registry).info(
            engine_labels
        )
        add_gauge(
            "handlers_memory_reserved_bytes",
            "Memory reserved by requests",
            lambda: budget.reserved_bytes,
        )
        get_stats = engine.get_stats
        add_gauge("inf_batch_current_size", "Running sequences", lambda: get_stats().num_running)
        add_gauge(
            "inf_queue_size",
            "Waiting sequences and preprocessing requests",
            lambda: get_stats().num_waiting + get_num_preprocessing(),
        )
        add_gauge("handlers_kv_blocks", "Total KV cache blocks", lambda: get_stats().num_blocks)
        add_gauge(
            "handlers_kv_used_blocks", "Used KV cache blocks", lambda: get_stats().num_used_blocks
        )
        add_gauge("handlers_steps", "Forward passes since startup", lambda: get_stats().num_steps)
        add_gauge(
            "handlers_preemptions", "Preemptions since startup", lambda: get_stats().num_preemptions
        )
        self._requests = add_counter("requests", "Finished requests", "route", "status", "error")
        self._prompt_tokens = add_counter("prompt_tokens", "Prompt tokens of finished completions")
        self._cached_tokens = add_counter(
            "cached_tokens", "Prompt tokens served from the prefix cache"
        )
        self._generated_tokens = add_counter("generated_tokens", "Generated tokens")
        self._time_to_first_token = add_histogram(
            "time_to_first_token_seconds", "Time from request arrival to the first token"
        )
        self._request_duration = add_histogram(
            "request_duration_seconds", "Duration of successful requests"
        )

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def record_request(self, request: RequestMetrics) -> None:
        duration_s = time.perf_counter() - request.arrival_time
        self._requests.labels(request.route, request.status, request.error_type).inc()
        self._prompt_tokens.inc(request.num_prompt_tokens)
        self._cached_tokens.inc(request.num_cached_tokens)
        self._generated_tokens.inc(request.num_generated_tokens)
        log_fields: dict[str, object] = {"bytes_in": request.num_bytes_in}
        if request.first_token_at is not None:
            first_token_s = request.first_token_at - request.arrival_time
            self._time_to_first_token.observe(first_token_s)
            log_fields |= {
                "bytes_out": request.num_bytes_out,
                "prompt_tokens": request.num_prompt_tokens,
                "cached_tokens": request.num_cached_tokens,
                "generated_tokens": request.num_generated_tokens,
                "first_token_ms": round(first_token_s * 1000),
            }
        log_fields["total_ms"] = round(duration_s * 1000)
        if request.error_type:
            log_fields["error"] = request.error_type
            if request.error_field:
                log_fields["field"] = request.error_field
        else:
            self._request_duration.observe(duration_s)
        log_fields["request_id"] = request.request_id
        pairs = " ".join(f"{name}={value}" for name, value in log_fields.items())
        logger.info("%s %d %s", request.route, request.status, pairs)
