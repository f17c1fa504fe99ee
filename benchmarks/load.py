"""Runs fixed-size closed-loop workloads against our server or any OpenAI-compatible one."""

import argparse
import secrets
from collections.abc import Iterator

from benchmarks.dialects import get_dialect
from benchmarks.load_client import run_pass, summarize_pass
from benchmarks.load_workloads import WORKLOADS, Workload, build_request_bodies
from benchmarks.model_ids import IMAGE_MODEL, TEXT_MODEL
from benchmarks.report import Row, log_row, make_parser, report_results, save_results
from benchmarks.servers import (
    SERVE_COMMAND,
    TIMEOUT_S,
    add_server_options,
    connect_to_server,
    exit_on_sigterm,
    select_servers,
)

KINDS = ("text", "vision")


def add_load_options(parser: argparse.ArgumentParser, default_timeout_s: float) -> None:
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*KINDS, *WORKLOADS],
        default=KINDS,
        metavar="NAME",
        help="%(choices)s; text and vision select all workloads of that kind; default: all",
    )
    add_server_options(parser)
    parser.add_argument(
        "--timeout-s",
        type=float,
        default=default_timeout_s,
        help="for each warm-up and each timed pass; default: %(default)s",
    )
    parser.add_argument("--seed", default=secrets.token_hex(4), help="default: random")


def select_workloads(names: list[str]) -> dict[str, dict[str, Workload]]:
    """Resolve workload names and kinds, and group the workloads by kind in the order given."""
    workloads_by_kind: dict[str, dict[str, Workload]] = {}
    for selector in names:
        for name, workload in WORKLOADS.items():
            if selector in (name, workload.kind):
                workloads_by_kind.setdefault(workload.kind, {})[name] = workload
    return workloads_by_kind


def measure_workloads(
    server_name: str,
    url: str,
    model: str,
    workloads: dict[str, Workload],
    options: argparse.Namespace,
    *,
    force_length: bool = True,
) -> Iterator[Row]:
    """Yield one row per workload. A workload that fails yields a row with an `error` column."""
    for name, workload in workloads.items():
        row: Row = {"server": server_name, "workload": name}
        try:
            bodies = build_request_bodies(
                workload,
                f"{options.seed} {name}",
                dialect=get_dialect(server_name),
                model=model,
                force_length=force_length,
            )
            warmup = run_pass(url, bodies.warmup, workload.concurrency, options.timeout_s)
            result = run_pass(url, bodies.timed, workload.concurrency, options.timeout_s)
            row |= summarize_pass(workload, result) | {"warmup_s": warmup.elapsed_s}
        except Exception as error:
            row["error"] = format_error(error)
        yield row


def format_error(error: Exception) -> str:
    """Return one line for a table cell. A long message keeps its end, where a log has the cause."""
    message = " ".join(str(error).split())
    if len(message) > 400:
        message = f"{message[:150]} ... {message[-250:]}"
    return f"{type(error).__name__}: {message}"


def record_row(rows: list[Row], row: Row, options: argparse.Namespace) -> None:
    """Append `row` to `rows`, print it and save all rows, so that an interrupted run loses none."""
    our_rates = {
        previous["workload"]: previous["req_s"]
        for previous in rows
        if previous["server"] == "ours" and "req_s" in previous
    }
    if "req_s" in row and row["workload"] in our_rates:
        row = row | {"our_speedup": our_rates[row["workload"]] / row["req_s"]}
    rows.append(log_row(row))
    save_results(rows, options)


def finish_run(rows: list[Row], options: argparse.Namespace) -> None:
    """Print the table, and exit with status 1 if any row has an error."""
    report_results(rows, options)
    if num_errors := sum("error" in row for row in rows):
        raise SystemExit(f"{num_errors} of {len(rows)} rows have an error")


def main() -> None:
    parser = make_parser("load", __doc__)
    add_load_options(parser, TIMEOUT_S)
    parser.add_argument("--text-model", default=TEXT_MODEL)
    parser.add_argument("--image-model", default=IMAGE_MODEL)
    options, rows = parser.parse_args(), []
    targets = select_servers(parser, options, {"ours": SERVE_COMMAND})
    exit_on_sigterm()
    for kind, workloads in select_workloads(options.workloads).items():
        model = options.text_model if kind == "text" else options.image_model
        for name, target in targets.items():
            try:
                with connect_to_server(target, {}, model=model) as server:
                    for row in measure_workloads(name, server.url, model, workloads, options):
                        record_row(rows, row, options)
            except Exception as error:
                row = {"server": name, "workload": f"{kind}-startup", "error": format_error(error)}
                record_row(rows, row, options)
    finish_run(rows, options)


if __name__ == "__main__":
    main()
