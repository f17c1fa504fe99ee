"""Times each family on small and large inputs, with full-width random weights and fewer layers.

`preprocess_s` is media decoding and resizing, and `encoder_s` is the encoder. CLI times include
loading the model. The vocabularies are synthetic, so a prompt has one token per character.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import psutil

from benchmarks.inputs import (
    Json,
    make_digits,
    make_fixed_length_parameters,
    make_image_part,
    make_messages,
    make_video_part,
    make_words,
)
from benchmarks.report import Row, log_row, make_parser, report_results, run_in_subprocess
from benchmarks.servers import (
    MIB,
    SERVE_COMMAND,
    ResponseError,
    get_peak_memory_mib,
    launch_server,
    make_environment,
)
from handlers import RequestError
from tests.tiny.registry import FAMILIES, get_tiny_module

SCREENSHOT_SIZE = (3840, 2160)
CONTEXT_LENGTH = 32768  # 16 images exceed the 8,192-token context of some real models


def _make_body(random: Random, *media_parts: Json, length: int = 20) -> Json:
    messages = make_messages(make_digits(random, length), *media_parts)
    return {"inputs": messages} | make_fixed_length_parameters(8)


def _make_choices_body(random: Random, num_choices: int) -> Json:
    return {"inputs": _make_body(random)["inputs"], "choices": make_words(random, num_choices)}


def _make_screenshot_body(random: Random) -> Json:
    return _make_body(random, make_image_part(random, SCREENSHOT_SIZE, "png"))


def _make_images_body(random: Random, num_images: int) -> Json:
    return _make_body(random, *(make_image_part(random) for _ in range(num_images)))


# Case name -> the required modality, and a factory of request bodies that are sent concurrently.
CASES: dict[str, tuple[str | None, Callable[[Random], list[Json]]]] = {
    "short-prompt": (None, lambda random: [_make_body(random)]),
    "8000-tokens": (None, lambda random: [_make_body(random, length=8000)]),
    "1000-choices": (None, lambda random: [_make_choices_body(random, 1000)]),
    "64-clients": (None, lambda random: [_make_body(random) for _ in range(64)]),
    "640x480": ("image", lambda random: [_make_images_body(random, 1)]),
    "4k-screenshot": ("image", lambda random: [_make_screenshot_body(random)]),
    "16-images": ("image", lambda random: [_make_images_body(random, 16)]),
    "minute-of-video": ("video", lambda random: [_make_body(random, make_video_part(random, 60))]),
}


def run_concurrently(send_request: Callable[[Json], Any], bodies: list[Json]) -> None:
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(send_request, bodies))


def time_cases(send_requests: Callable[[list[Json]], None], cases: list[str]) -> Iterator[Row]:
    for case in cases:
        _, make_bodies = CASES[case]
        bodies = make_bodies(Random(case))
        started_at = time.perf_counter()
        try:
            send_requests(bodies)
            yield {"case": case, "total_s": time.perf_counter() - started_at}
        except (RequestError, ResponseError) as error:
            yield {"case": case, "error": str(error)[:80]}


def make_timed_handler_class(family: str, stage_times: Counter[str]) -> type:
    """Subclass the family's handler to add preprocessing and encoder seconds to `stage_times`."""
    import torch

    class TimedHandler(import_module(f"handlers.families.{family}").EndpointHandler):
        def preprocess_media(self, items: Any, options: Any) -> Any:
            started_at = time.perf_counter()
            processed = super().preprocess_media(items, options)
            stage_times["preprocess_s"] += time.perf_counter() - started_at
            return processed

        def encode_media(self, batch: Any) -> Any:
            started_at = time.perf_counter()
            embeddings = yield from super().encode_media(batch)
            if embeddings.is_cuda:
                torch.cuda.synchronize()
            stage_times["encoder_s"] += time.perf_counter() - started_at
            return embeddings

    return TimedHandler


def measure_inter_token_latency(handler: Any) -> Row:
    """Measure one stream's inter-token latency while a 4K screenshot request is running."""
    random, token_times = Random("gaps"), []
    screenshot_body = _make_screenshot_body(random)
    with (
        closing(handler.stream(_make_body(random) | make_fixed_length_parameters(4000))) as events,
        ThreadPoolExecutor(1) as pool,
    ):
        next(events)
        token_times.append(time.perf_counter())
        screenshot_future = pool.submit(handler, screenshot_body)
        for _ in events:
            token_times.append(time.perf_counter())
            if screenshot_future.done():
                break
        screenshot_future.result()
    latencies_ms = [1000 * (end - start) for start, end in pairwise(token_times)]
    return {
        "case": "stream during 4k-screenshot",
        "total_s": time.perf_counter() - token_times[0],
        "median_itl_ms": median(latencies_ms),
        "max_itl_ms": max(latencies_ms),
    }


def measure_in_process(
    family: str, directory: Path, settings: Json, options: argparse.Namespace
) -> tuple[list[Row], list[str]]:
    """Return the result rows, and the cases whose modality the family supports."""
    stage_times, process, started_at = Counter(), psutil.Process(), time.perf_counter()
    with closing(make_timed_handler_class(family, stage_times)(directory, **settings)) as handler:
        rows = [{"case": "load", "total_s": time.perf_counter() - started_at}]
        rows[0]["peak_mib"] = get_peak_memory_mib(process)
        files = [path for path in directory.parent.rglob("*") if path.is_file()]
        rows[0]["files_mib"] = sum(path.stat().st_size for path in files) / MIB
        cases = [case for case in options.cases if CASES[case][0] in {None, *handler.modalities}]
        handler(_make_body(Random(0)))  # warm-up
        for row in time_cases(partial(run_concurrently, handler), cases):
            rows.append(row | stage_times | {"peak_mib": get_peak_memory_mib(process)})
            stage_times.clear()
        if "4k-screenshot" in cases and options.inter_token_latency:
            rows.append(measure_inter_token_latency(handler))
    return rows, cases


def measure_http(directory: Path, settings: Json, cases: list[str]) -> Iterator[Row]:
    with launch_server(SERVE_COMMAND, settings, model=directory) as server:
        send_request = partial(server.post_json, "/")
        send_request(_make_body(Random(0)))  # warm-up
        yield from time_cases(partial(run_concurrently, send_request), cases)


def measure_cli(directory: Path, settings: Json, cases: list[str]) -> Iterator[Row]:
    input_path = directory.parent / "requests.jsonl"
    output_path = directory.parent / "responses.jsonl"
    command = [sys.executable, "-m", "handlers.cli", "batch", directory, input_path]
    command += ["-o", output_path]

    def run_batch(bodies: list[Json]) -> None:
        input_path.write_text("".join(json.dumps(body) + "\n" for body in bodies))
        output_path.unlink(missing_ok=True)
        environment = make_environment(settings)
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if not output_path.exists():
            raise RuntimeError(result.stderr)
        for line in output_path.read_text().splitlines():
            if "generated_text" not in line:
                raise RequestError(line)

    return time_cases(run_batch, cases)


def build_checkpoint(family: str, directory: Path, options: argparse.Namespace) -> Json:
    module = get_tiny_module(family)
    if options.tiny:
        settings = module.build_checkpoint(directory)
    else:
        settings = module.build_full_width_checkpoint(
            directory,
            decoder_layers=options.decoder_layers,
            encoder_layers=options.encoder_layers,
            device=options.device,
        )
    config_path = directory / "config.json"
    entry = f'"max_position_embeddings": {CONTEXT_LENGTH}'
    config_path.write_text(
        re.sub(r'"max_position_embeddings": \d+', entry, config_path.read_text())
    )
    return settings


def measure_family(family: str, options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as parent_directory:
        directory = Path(parent_directory, family)
        directory.mkdir()
        settings = run_in_subprocess(build_checkpoint, family, directory, options)
        settings |= {"device": options.device}
        rows, cases = run_in_subprocess(measure_in_process, family, directory, settings, options)
        rows_by_route = {"__call__": rows}
        if family in options.every_route:
            rows_by_route["HTTP"] = measure_http(directory, settings, cases)
            rows_by_route["CLI"] = measure_cli(directory, settings, cases)
        for route, rows in rows_by_route.items():
            yield from (log_row({"family": family, "route": route} | row) for row in rows)


def main() -> None:
    parser = make_parser("families", __doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--every-route",
        nargs="*",
        choices=FAMILIES,
        default=["smolvlm"],
        help="families to also time through HTTP and the CLI; default: smolvlm",
    )
    parser.add_argument(
        "--inter-token-latency",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time a stream's tokens during the 4k-screenshot case",
    )
    parser.add_argument("--decoder-layers", type=int, default=1)
    parser.add_argument("--encoder-layers", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tiny", action="store_true", help="smoke test on tiny checkpoints")
    options = parser.parse_args()
    rows = [row for family in options.families for row in measure_family(family, options)]
    report_results(rows, options)


if __name__ == "__main__":
    main()
