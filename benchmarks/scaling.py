"""Times each input type at 1x and 10x its typical size. A tiny model isolates our own overhead."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from random import Random

from benchmarks.inputs import (
    Json,
    make_fixed_length_parameters,
    make_image_part,
    make_messages,
    make_object_schema,
    make_video_part,
    make_words,
)
from benchmarks.report import log_row, make_parser, report_results
from handlers.families import EndpointHandler
from tests.tiny import smolvlm


def _make_text(random: Random, num_words: int = 4) -> str:
    return " ".join(make_words(random, num_words))


def _make_body(random: Random, *media_parts: Json, **parameters: object) -> Json:
    return {"inputs": make_messages(_make_text(random), *media_parts)} | parameters


def _make_multi_turn_body(random: Random, num_turns: int) -> Json:
    roles = ["user", "assistant"] * (num_turns // 2) + ["user"]
    return {"inputs": [{"role": role, "content": _make_text(random, 1)} for role in roles]}


def _make_square_image_body(random: Random, num_pixels: int) -> Json:
    side = int(num_pixels**0.5)
    return _make_body(random, make_image_part(random, (side, side)))


def _make_images_body(random: Random, num_images: int) -> Json:
    return _make_body(random, *(make_image_part(random) for _ in range(num_images)))


def _make_stop_strings_body(random: Random, num_strings: int) -> Json:
    stop_strings = [f"#{word}" for word in make_words(random, num_strings)]
    return _make_body(random, stop=stop_strings, **make_fixed_length_parameters(200))


def _make_schema_body(random: Random, num_fields: int) -> Json:
    properties = {name: {"type": "integer"} for name in make_words(random, num_fields)}
    return _make_body(random, grammar={"type": "json", "value": make_object_schema(properties)})


# The scaled quantity, its typical size, and a factory of a request body of size `n`.
CASES: list[tuple[str, int, Callable[[Random, int], Json]]] = [
    ("prompt words", 40, lambda rng, n: {"inputs": _make_text(rng, n)}),
    ("words, truncated", 10_000, lambda rng, n: {"inputs": _make_text(rng, n), "truncate": 100}),
    ("turns", 10, _make_multi_turn_body),
    ("new tokens", 200, lambda rng, n: _make_body(rng, **make_fixed_length_parameters(n))),
    ("conversations", 20, lambda rng, n: {"inputs": [_make_text(rng) for _ in range(n)]}),
    ("pixels", 5_000_000, _make_square_image_body),
    ("images", 4, _make_images_body),
    ("seconds of video", 6, lambda rng, n: _make_body(rng, make_video_part(rng, n))),
    ("frames", 4, lambda rng, n: _make_body(rng, make_video_part(rng, 6), num_frames=n)),
    ("stop strings", 3, _make_stop_strings_body),
    ("choices", 500, lambda rng, n: _make_body(rng, choices=make_words(rng, n))),
    ("vocab_list words", 10_000, lambda rng, n: _make_body(rng, vocab_list=make_words(rng, n))),
    ("schema fields", 50, _make_schema_body),
]


def main() -> None:
    parser = make_parser("scaling", __doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the minimum time is reported")
    options, random, rows = parser.parse_args(), Random(0), []

    def time_request_ms(body: Json) -> float:
        started_at = time.perf_counter()
        handler({"max_new_tokens": 4} | body)
        return 1000 * (time.perf_counter() - started_at)

    with tempfile.TemporaryDirectory() as directory:
        smolvlm.build_checkpoint(Path(directory))
        with closing(EndpointHandler(directory, dtype="float32")) as handler:
            for name, base_size, make_body in CASES:
                base_ms, scaled_ms = (
                    min(time_request_ms(make_body(random, size)) for _ in range(options.rounds))
                    for size in (base_size, 10 * base_size)
                )
                row = {"input": name, "base_size": base_size, "1x_ms": base_ms, "10x_ms": scaled_ms}
                rows.append(log_row(row | {"ratio": scaled_ms / base_ms}))
    report_results(rows, options)


if __name__ == "__main__":
    main()
