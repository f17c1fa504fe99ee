"""Plots the results of `benchmarks.serving`: one subplot per workload, one bar per server."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import Row

HIGHLIGHT_COLOR, DEFAULT_COLOR = "#e8590c", "#adb5bd"
SERVER_LABELS = {"ours": "endpoint-handlers", "baseline": "baseline handler"}


def draw_chart(rows: list[Row], output_path: Path) -> None:
    rows = [row for row in rows if not row["server"].endswith(("-in-process", "-hosted"))]
    if not rows:
        return
    workloads = list(dict.fromkeys((row["workload"], row["unit"]) for row in rows))
    servers = list(dict.fromkeys(row["server"] for row in rows))
    labels = [SERVER_LABELS.get(server, server) for server in servers]
    colors = [HIGHLIGHT_COLOR if server == "ours" else DEFAULT_COLOR for server in servers]
    num_rows = -(-len(workloads) // 3)
    figure = Figure((11, num_rows * (0.7 + 0.35 * len(servers))), dpi=150, layout="constrained")
    first_axes = None
    for index, (title, unit) in enumerate(workloads):
        axes = figure.add_subplot(num_rows, min(len(workloads), 3), index + 1, sharey=first_axes)
        first_axes = first_axes or axes
        rate_by_server = {row["server"]: row["rate"] for row in rows if row["workload"] == title}
        rates = [rate_by_server.get(server, 0) for server in servers]
        bars = axes.barh(labels, rates, color=colors)
        axes.bar_label(bars, list(map(_format_rate, rates)), padding=3)
        axes.set_title(f"{title} ({unit})", loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.2 * max(rates)), ylim=(len(servers) - 0.5, -0.5))
        axes.tick_params(left=False, labelleft=index % 3 == 0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(output_path)
    print(f"Saved {output_path}")


def _format_rate(rate: float) -> str:
    if not rate:
        return "n/a"
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file from benchmarks.serving")
    parser.add_argument("output", type=Path, help="the image file to write")
    options = parser.parse_args()
    draw_chart(json.loads(options.results.read_text())["rows"], options.output)
