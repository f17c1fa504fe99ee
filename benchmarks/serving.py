"""Compares our server, a baseline handler and peers on throughput, latency, memory and startup.

Servers run sequentially and receive the same requests, which are new in each run.
"""

import argparse
import itertools
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.inputs import Json
from benchmarks.model_ids import IMAGE_MODEL, TEXT_MODEL
from benchmarks.report import Row, log_row, make_parser, report_results, run_in_subprocess
from benchmarks.servers import (
    CHAT_ROUTE,
    PYTHON,
    SERVE_COMMAND,
    Server,
    add_server_options,
    connect_to_server,
    get_peak_memory_mib,
    select_servers,
)
from benchmarks.serving_workloads import WORKLOADS, Workload

IN_PROCESS = "ours-in-process"
HANDLER_MODULES = {"ours-hosted": "handlers.families", "baseline-hosted": "benchmarks.baseline"}
MEDIAN_COLUMNS = ("rate", "first_token_ms", "startup_s", "peak_mib")
REPOSITORY_ROOT = Path(__file__).resolve().parent.parent

SendRequest = Callable[[Json], Any]


def run_load(
    send_request: SendRequest, get_body: Callable[[int], Any], concurrency: int, duration_s: float
) -> tuple[list[tuple[Any, float]], float]:
    """Run `concurrency` closed-loop clients for `duration_s`, each sending at least one request.

    Returns each response with its latency, in request order, and the total elapsed seconds.
    """
    indices, results = itertools.count(), {}

    def run_client(_: int) -> None:
        while True:
            index = next(indices)
            body, sent_at = get_body(index), time.perf_counter()
            results[index] = send_request(body), time.perf_counter() - sent_at
            if time.perf_counter() - started_at >= duration_s:
                return

    started_at = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(run_client, range(concurrency)))
    return [results[index] for index in sorted(results)], time.perf_counter() - started_at


def measure_workload(
    server_name: str,
    workload: Workload,
    send_request: SendRequest,
    time_first_token: SendRequest | None,
    options: argparse.Namespace,
) -> Row:
    def run_pass(
        send: SendRequest, first_index: int, concurrency: int, duration_s: float
    ) -> tuple[list, float]:
        def get_body(index: int) -> Json | None:
            return workload.build_body(server_name, options.seed, first_index + index)

        return run_load(send, get_body, concurrency, duration_s)

    warmup_concurrency = 1 if server_name.startswith("baseline") else workload.concurrency
    run_pass(send_request, 10**6, warmup_concurrency, 0)
    results, elapsed_s = run_pass(send_request, 0, workload.concurrency, options.seconds)
    usages = [response["usage"] for response, _ in results]
    lengths = [usage["completion_tokens"] for usage in usages]
    texts = [response["choices"][0]["message"]["content"] for response, _ in results]
    # Without streaming, the time to first token is the latency of the whole response.
    first_token_times_s = [latency_s for _, latency_s in results]
    if time_first_token:
        streams, _ = run_pass(
            time_first_token, 2 * 10**6, workload.concurrency, options.seconds / 4
        )
        first_token_times_s = [first_token_s for first_token_s, _ in streams]
    row = {
        "workload": workload.title,
        "server": server_name,
        "rate": (sum(lengths) if workload.unit == "tok/s" else len(results)) / elapsed_s,
        "unit": workload.unit,
        "first_token_ms": None if server_name == IN_PROCESS else 1000 * median(first_token_times_s),
        "requests": len(results),
        "invalid": len(results) - sum(map(workload.is_valid_output, texts, lengths)),
    }
    return log_row(row) | {"prompt_tokens": [usage["prompt_tokens"] for usage in usages]}


def measure_server(
    name: str, model: str, workloads: list[Workload], options: argparse.Namespace
) -> list[Row]:
    with open_server(name, options.targets[name], model, options.dtype) as server:

        def send_request(body: Json) -> Any:
            if name.startswith("baseline"):
                return server.post_json("/", {"inputs": body})
            return server.post_json(CHAT_ROUTE, body | {"model": model})

        def time_first_token(body: Json) -> float:
            sent_at = time.perf_counter()
            events = server.stream_events(CHAT_ROUTE, body | {"model": model, "stream": True})
            arrival_times = [time.perf_counter() for event in events if _has_text(event)]
            return min(arrival_times, default=time.perf_counter()) - sent_at

        stream_timer = None if name.startswith("baseline") else time_first_token
        rows = [
            measure_workload(name, workload, send_request, stream_timer, options)
            for workload in workloads
        ]
        peak_mib = get_peak_memory_mib(server.process) if server.process else None
    return [row | {"startup_s": server.startup_s, "peak_mib": peak_mib} for row in rows]


def measure_in_process(
    model: str, workloads: list[Workload], options: argparse.Namespace
) -> list[Row]:
    from handlers.families import EndpointHandler

    def send_request(body: Json) -> Json:
        collector = handler.submit_request(handler.parse_request(body))
        for _ in collector:
            pass
        [[output]] = collector.completions
        usage = {"prompt_tokens": output.prompt_tokens, "completion_tokens": len(output.tokens)}
        return {"choices": [{"message": {"content": output.text}}], "usage": usage}

    with closing(EndpointHandler(model, dtype=options.dtype)) as handler:
        return [
            measure_workload(IN_PROCESS, workload, send_request, None, options)
            for workload in workloads
        ]


@contextmanager
def open_server(name: str, target: str, model: str, dtype: str) -> Iterator[Server]:
    """Connect to `target`, first writing the handler.py that a hosted server loads."""
    with tempfile.TemporaryDirectory() as directory:
        if name in HANDLER_MODULES:
            Path(directory, "handler.py").write_text(
                f"import sys\nsys.path.insert(0, {str(REPOSITORY_ROOT)!r})\n"
                f"from {HANDLER_MODULES[name]} import EndpointHandler\n"
            )
        settings = {"model": model, "dtype": dtype}
        with connect_to_server(target, settings, model=model, directory=directory) as server:
            yield server


def merge_rounds(rounds: list[list[Row]]) -> list[Row]:
    """Combine the rounds of each row into medians, total counts and the range of `rate`."""
    merged_rows = []
    for samples in zip(*rounds, strict=True):
        row, rates = dict(samples[0]), [sample["rate"] for sample in samples]
        for column in filter(row.get, MEDIAN_COLUMNS):
            row[column] = median(sample[column] for sample in samples)
        for column in ("requests", "invalid"):
            row[column] = sum(sample[column] for sample in samples)
        merged_rows.append(row | {"min_rate": min(rates), "max_rate": max(rates)})
    return merged_rows


def add_comparison_columns(rows: list[Row]) -> list[Row]:
    """Add our speedup over each other server, and its largest difference in prompt length."""
    output_rows = []
    for workload in WORKLOADS.values():
        rows_by_server = {row["server"]: row for row in rows if row["workload"] == workload.title}
        our_row = rows_by_server.get("ours")
        for row in rows_by_server.values():
            output_row = row | {"prompt_tokens": row["prompt_tokens"][0]}
            if our_row and row is not our_row:
                differences = map(int.__sub__, row["prompt_tokens"], our_row["prompt_tokens"])
                output_row["prompt_tokens_diff"] = max(differences, key=abs)
                output_row["our_speedup"] = our_row["rate"] / row["rate"]
            output_rows.append(output_row)
    return output_rows


def parse_options() -> argparse.Namespace:
    parser = make_parser("serving", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add_server_options(parser)
    parser.add_argument(
        "--host",
        metavar="COMMAND",
        help="a command that starts a real host on {port} for the handler.py in {directory}; "
        "adds the servers ours-hosted and baseline-hosted",
    )
    parser.add_argument("--text-model", default=TEXT_MODEL)
    parser.add_argument("--image-model", default=IMAGE_MODEL)
    parser.add_argument("--dtype", help="for our server and the baseline; default: our default")
    parser.add_argument("--seconds", type=float, default=8, help="per workload and server")
    parser.add_argument(
        "--rounds", type=int, default=1, help="medians over the rounds are reported"
    )
    parser.add_argument("--seed", default=secrets.token_hex(4))
    options = parser.parse_args()
    options.dtype = options.dtype or run_in_subprocess(_get_default_dtype)
    targets = {
        "ours": SERVE_COMMAND,
        IN_PROCESS: "",
        "baseline": PYTHON + " -m benchmarks.baseline {port}",
    }
    targets |= dict.fromkeys(HANDLER_MODULES if options.host else (), options.host)
    options.targets = select_servers(parser, options, targets)
    return options


def run_round(options: argparse.Namespace) -> list[Row]:
    rows = []
    for has_image, model in ((False, options.text_model), (True, options.image_model)):
        workloads = [WORKLOADS[name] for name in options.workloads]
        workloads = [workload for workload in workloads if workload.has_image == has_image]
        for name in options.targets:
            supported = [workload for workload in workloads if workload.build_body(name, "", 0)]
            if supported and name == IN_PROCESS:
                rows += run_in_subprocess(measure_in_process, model, supported, options)
            elif supported:
                rows += measure_server(name, model, supported, options)
    return rows


def main() -> None:
    options = parse_options()
    seeds = [f"{options.seed}/{index}" for index in range(options.rounds)]
    rounds = [run_round(argparse.Namespace(**vars(options) | {"seed": seed})) for seed in seeds]
    rows = merge_rounds(rounds)
    report_results(add_comparison_columns(rows), options)

    from benchmarks.chart import draw_chart

    draw_chart(rows, options.output.with_suffix(".png"))


def _get_default_dtype() -> str:
    """Run this in a subprocess: torch pages shared with the client would lower a server's PSS."""
    from handlers.layers.backends.device import resolve_device_config

    return str(resolve_device_config("auto", "auto", 16).dtype).removeprefix("torch.")


def _has_text(event: Json) -> bool:
    return any(choice["delta"].get("content") for choice in event["choices"])


if __name__ == "__main__":
    main()
