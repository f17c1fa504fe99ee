"""Measures host overhead without a GPU: the fraction of time that a simulated device is busy."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.load_client import run_pass, summarize_pass
from benchmarks.load_workloads import WORKLOADS, build_request_bodies
from benchmarks.report import Row, log_row, make_parser, report_results
from benchmarks.servers import PYTHON, exit_on_sigterm, launch_server
from tests.tiny import text

COMMAND = PYTHON + " -m benchmarks.simulated_server {model} {port} {counter_path}"
DEFAULT_WORKLOADS = ("decode-1", "decode-32", "decode-200", "classify-64", "json-32")


def measure_rounds(url: str, name: str, counters: np.ndarray, num_rounds: int) -> Iterator[Row]:
    workload = WORKLOADS[name]
    for index in range(num_rounds):
        bodies = build_request_bodies(workload, f"{index} {name}", force_length=False)
        run_pass(url, bodies.warmup, workload.concurrency)
        counters[:] = 0
        result = run_pass(url, bodies.timed, workload.concurrency)
        duration_s, first_started_at, last_ended_at = counters.tolist()
        yield {
            "busy_percent": 100 * duration_s / (last_ended_at - first_started_at),
            "client_busy_percent": 100 * duration_s / result.elapsed_s,
        } | summarize_pass(workload, result)


def main() -> None:
    parser = make_parser("simulated_device", __doc__)
    names = [name for name, workload in WORKLOADS.items() if workload.kind == "text"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=DEFAULT_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3, help="report medians; default: 3")
    options, rows = parser.parse_args(), []
    exit_on_sigterm()
    with tempfile.TemporaryDirectory() as directory:
        model, counter_path = Path(directory), Path(directory, "counters")
        text.build_checkpoint(model, max_position_embeddings=8192)
        counters = np.memmap(counter_path, np.float64, "w+", shape=3)
        with launch_server(COMMAND, {}, model=model, counter_path=counter_path) as server:
            for name in options.workloads:
                rounds = list(measure_rounds(server.url, name, counters, options.rounds))
                medians = {key: median(row[key] for row in rounds) for key in rounds[0]}
                rows.append(log_row({"workload": name} | medians))
    report_results(rows, options)


if __name__ == "__main__":
    main()
