"""Command-line options shared by all benchmarks, and result output as a table and a JSON file."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    default_path = Path("build", "benchmarks", f"{name}.json")
    parser.add_argument("--output", type=Path, default=default_path, help="default: %(default)s")
    return parser


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, so that its memory and threads end with the call."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def log_row(row: Row) -> Row:
    """Print `row` to stderr and return it."""
    fields = (f"{name}={_format_cell(value)}" for name, value in row.items())
    print(*fields, file=sys.stderr, flush=True)
    return row


def report_results(rows: list[Row], options: argparse.Namespace) -> None:
    """Print `rows` as a Markdown table, and save them with the options and machine details."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = [columns, *([_format_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    print()
    for line in table:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    save_results(rows, options)
    print(f"\nSaved {options.output}", flush=True)


def save_results(rows: list[Row], options: argparse.Namespace) -> None:
    record = {"arguments": vars(options), "machine": _describe_machine(), "rows": rows}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(record, indent=1, default=str))


def _describe_machine() -> Row:
    versions = {name: version(name) for name in ("torch", "transformers")}
    return {"cpu": platform.machine(), "cores": os.cpu_count()} | versions


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
