"""Measures the cost of constrained decoding: compile time, and overhead per engine step.

A step that includes forced tokens takes longer and emits more tokens; see `tokens_per_step`.
"""

import time
from contextlib import closing
from random import Random
from statistics import median

from benchmarks.inputs import (
    Json,
    make_fixed_length_parameters,
    make_messages,
    make_object_schema,
    make_sentence,
    make_words,
)
from benchmarks.model_ids import TEXT_MODEL
from benchmarks.report import log_row, make_parser, report_results
from handlers.base import BaseHandler
from handlers.families import EndpointHandler

STORY_SCHEMA = make_object_schema({"story": {"type": "string", "minLength": 2000}})


def make_constraints(random: Random, vocab_size: int) -> dict[str, Json]:
    return {
        "none": {},
        "JSON schema": {"grammar": {"type": "json", "value": STORY_SCHEMA}},
        "regex": {"grammar": {"type": "regex", "value": r"([A-Z][a-z ,]+\. )+"}},
        "50,000 words": {"vocab_list": make_words(random, 50_000)},
        "half of the token ids": {"allowed_token_ids": list(range(0, vocab_size, 2))},
    }


def time_decode_steps(handler: BaseHandler, body: Json) -> tuple[float, float]:
    """Return seconds and tokens per step, measured once every sequence has its first token."""
    request = handler.parse_request(body | {"stream": True})
    started_indices, started_at, first_step, num_tokens = set(), None, 0, 0
    for delta in handler.submit_request(request):
        started_indices.add(delta.conversation_index)
        if started_at:
            num_tokens += 1
        elif len(started_indices) == len(body["inputs"]):
            started_at, first_step = time.perf_counter(), handler.engine.get_stats().num_steps
    num_steps = handler.engine.get_stats().num_steps - first_step
    return (time.perf_counter() - started_at) / num_steps, num_tokens / num_steps


def time_compilation(handler: BaseHandler, constraint: Json) -> float:
    """Time `handler.stream`, which validates and compiles before it returns the event iterator."""
    started_at = time.perf_counter()
    with closing(handler.stream({"inputs": make_messages("A prompt")} | constraint)):
        return time.perf_counter() - started_at


def main() -> None:
    parser = make_parser("overhead", __doc__)
    parser.add_argument("--model", default=TEXT_MODEL)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    options, random, rows = parser.parse_args(), Random(0), []
    length_parameters = make_fixed_length_parameters(options.tokens)

    with closing(EndpointHandler(options.model, speculation=False)) as handler:
        constraints = make_constraints(random, handler.engine.vocab_size)
        time_compilation(handler, {})  # warms up the chat template
        first_s = time_compilation(handler, {"grammar": {"type": "regex", "value": "a"}})
        rows.append({"constraint": "first grammar in the process", "compile_ms": 1000 * first_s})
        compile_s = {
            name: time_compilation(handler, constraint) for name, constraint in constraints.items()
        }
        for batch_size in options.batch_sizes:
            timings = {name: [] for name in constraints}
            # Rounds are interleaved so that drift in machine speed affects all constraints equally.
            for _ in range(options.rounds):
                for name, constraint in constraints.items():
                    prompts = [f"{make_sentence(random)} Tell a story." for _ in range(batch_size)]
                    body = {"inputs": list(map(make_messages, prompts))} | length_parameters
                    timings[name].append(time_decode_steps(handler, body | constraint))
            unconstrained_step_s = median(step_s for step_s, _ in timings["none"])
            for name, samples in timings.items():
                step_s, tokens_per_step = map(median, zip(*samples, strict=True))
                row = {
                    "constraint": name,
                    "compile_ms": 1000 * compile_s[name],
                    "batch_size": batch_size,
                    "step_ms": 1000 * step_s,
                    "tokens_per_step": tokens_per_step,
                    "overhead_percent": 100 * (step_s / unconstrained_step_s - 1),
                }
                rows.append(log_row(row))
    report_results(rows, options)


if __name__ == "__main__":
    main()
