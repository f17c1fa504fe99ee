"""Runs the scenarios against a memory-limited server, and checks that it stays responsive."""

import argparse
import asyncio
import signal
import time
from collections import Counter
from collections.abc import Mapping
from random import Random
from typing import Any

import psutil

from benchmarks.report import Row, log_row
from benchmarks.servers import MIB, Server
from benchmarks.soak_clients import CLOSED, DISCONNECTED, run_client
from benchmarks.soak_media import SLOW_DOWNLOAD_S, make_long_video, run_file_server
from benchmarks.soak_memory import is_process_alive, launch_limited_server
from benchmarks.soak_monitor import (
    PROBE_TIMEOUT_S,
    REQUEST_ERRORS,
    monitor_server,
    read_metric,
    read_metric_samples,
)
from benchmarks.soak_scenarios import SCENARIOS
from handlers.settings import Settings

MEMORY_LIMIT_BYTES = 8 * 10**9
MAX_HEALTH_LATENCY_S = 0.5
MAX_SMALL_REQUEST_LATENCY_S = 2
SINGLE_REQUEST_TIMEOUT_S = 30
COMBINED_DURATION_FACTOR = 4
DRAIN_TIMEOUT_S = 5  # from the last disconnect until the server must be idle
DOWNLOAD_GRACE_S = 1  # from the last disconnect until no download may start
EXIT_GRACE_S = 2  # from `shutdown_timeout_s` until the process must have exited
IDLE_WINDOW_S = 0.25
MAX_IDLE_CPU_PERCENT = 30  # of one core; the monitor's probes take a few percent
IDLE_METRICS = (
    "inf_batch_current_size",
    "inf_queue_size",
    "handlers_kv_used_blocks",
    "handlers_memory_reserved_bytes",
)
SERVER_ERROR_TYPES = ("internal", "generation", "unhealthy")
COMBINED, SHUTDOWN = "together", "shutdown"
KINDS = [*SCENARIOS, COMBINED, SHUTDOWN]


def run_limit_tests(
    kinds: list[str], model: str, settings: Mapping[str, Any], options: argparse.Namespace
) -> list[Row]:
    """Return a row for each kind. The server is restarted only if it has died or is still busy."""
    rows: list[Row] = []
    make_long_video()  # cached, so that encoding it never blocks the file server
    while len(rows) < len(kinds):
        with launch_limited_server(
            {**settings, "allow_private_urls": True},
            MEMORY_LIMIT_BYTES,
            use_cgroup=not options.watchdog,
            model=model,
            log_path=options.output.with_suffix(".log"),
        ) as (server, mechanism):
            print(f"The server is limited to {MEMORY_LIMIT_BYTES:,} bytes by a {mechanism}.")
            server = Server(server.url, server.process, timeout_s=PROBE_TIMEOUT_S)
            for kind in kinds[len(rows) :]:
                started_at = time.monotonic()
                if kind == SHUTDOWN:
                    columns, failures = asyncio.run(_test_shutdown(server))
                else:
                    columns, failures = asyncio.run(_test_load(server, kind, options.seconds))
                columns["elapsed_s"] = time.monotonic() - started_at
                result = {"passed": not failures, "failures": "; ".join(failures)}
                rows.append(log_row({"kind": kind} | columns | result))
                if columns.get("drain_s") is None:
                    break
    return rows


async def _test_load(server: Server, kind: str, duration_s: float) -> tuple[Row, list[str]]:
    """Return the table columns and the failures of one scenario, or of all of them together."""
    previous_error_count = _count_server_errors(server)
    async with run_file_server() as file_server:
        with monitor_server(server) as maxima:
            outcomes, failures = await _send_load(server, file_server.url, kind, duration_s)
            disconnected_at = time.monotonic()
            await asyncio.sleep(DOWNLOAD_GRACE_S if file_server.last_download_at else 0)
            await asyncio.to_thread(_wait_until_cpu_idle, server, disconnected_at + DRAIN_TIMEOUT_S)
            drain_s = time.monotonic() - disconnected_at
        if file_server.last_download_at:
            await asyncio.sleep(SLOW_DOWNLOAD_S)  # an uncanceled request would start its next one
        if file_server.last_download_at > disconnected_at + DOWNLOAD_GRACE_S:
            failures.append("a download started after the last disconnect")
    limits = {
        "peak_bytes": MEMORY_LIMIT_BYTES,
        "health_s": MAX_HEALTH_LATENCY_S,
        "text_s": MAX_SMALL_REQUEST_LATENCY_S,
        "image_s": MAX_SMALL_REQUEST_LATENCY_S,
        "running": Settings().max_running_sequences + 1,
    }
    failures += [f"{name} >= {limit}" for name, limit in limits.items() if maxima[name] >= limit]
    if (error_count := _count_server_errors(server) - previous_error_count) > 0:
        failures.append(f"{error_count} server errors")
    leftovers = _describe_leftovers(server)
    if drain_s >= DRAIN_TIMEOUT_S:
        leftovers.append(f"busy {DRAIN_TIMEOUT_S} s after the last disconnect")
    columns = {
        "statuses": ", ".join(f"{name}: {count}" for name, count in sorted(outcomes.items())),
        "peak_mib": round(maxima.pop("peak_bytes") / MIB),
        **maxima,
        "drain_s": None if leftovers else drain_s,
    }
    return columns, failures + leftovers


async def _send_load(
    server: Server, file_url: str, kind: str, duration_s: float
) -> tuple[Counter[str], list[str]]:
    """Return the outcomes and the failures. Unfinished clients disconnect after `duration_s`."""
    outcomes: Counter[str] = Counter()
    failures, random = [], Random(kind)

    async def send_request(name: str, timeout_s: float, *other_outcomes: str) -> None:
        scenario = SCENARIOS[name]
        body = scenario.make_body(random, file_url)
        outcome = await run_client(scenario.client, server.url, body, timeout_s)
        outcomes[outcome] += 1
        if outcome not in (*scenario.statuses, *other_outcomes):
            failures.append(f"{name} {'under load' if other_outcomes else 'alone'}: {outcome}")

    names = [kind]
    if kind == COMBINED:
        names, duration_s = list(SCENARIOS), COMBINED_DURATION_FACTOR * duration_s
    elif SCENARIOS[kind].runs_alone:
        await send_request(kind, SINGLE_REQUEST_TIMEOUT_S)
    names = [name for name in names for _ in range(SCENARIOS[name].concurrency)]
    random.shuffle(names)  # so that the first scenario does not take the whole memory budget
    await asyncio.gather(*(send_request(name, duration_s, "429", DISCONNECTED) for name in names))
    return outcomes, list(dict.fromkeys(failures))


async def _test_shutdown(server: Server) -> tuple[Row, list[str]]:
    """Send SIGTERM while a trickling upload is open."""
    scenario, timeout_s = SCENARIOS["trickling-uploads"], Settings().shutdown_timeout_s
    body, deadline_s = scenario.make_body(Random(0), ""), timeout_s + EXIT_GRACE_S
    upload = asyncio.create_task(run_client(scenario.client, server.url, body, deadline_s + 1))
    await asyncio.sleep(1)
    failures = ["the upload ended before SIGTERM"] if upload.done() else []
    server.process.terminate()
    try:
        exit_code = await asyncio.to_thread(server.process.wait, deadline_s)
        if exit_code not in (0, -signal.SIGTERM):  # uvicorn raises the signal again when it is done
            failures.append(f"exit code {exit_code}")
    except psutil.TimeoutExpired:
        failures.append(f"running {deadline_s:g} s after SIGTERM")
    if (outcome := await upload) not in ("408", "503", CLOSED, DISCONNECTED):
        failures.append(f"the upload got {outcome}")
    return {"statuses": f"{outcome}: 1"}, failures


def _wait_until_cpu_idle(server: Server, deadline: float) -> None:
    while time.monotonic() < deadline and is_process_alive(server.process):
        if server.process.cpu_percent(IDLE_WINDOW_S) < MAX_IDLE_CPU_PERCENT:
            return


def _describe_leftovers(server: Server) -> list[str]:
    """List the sequences, KV blocks and memory reservations that remain with no client left."""
    if not is_process_alive(server.process):
        return ["the server was killed"]
    time.sleep(IDLE_WINDOW_S)  # lets the monitor's last request release its resources
    leftovers = []
    for name in IDLE_METRICS:
        try:
            if value := read_metric(server, name):
                leftovers.append(f"{name}={value}")
        except (LookupError, *REQUEST_ERRORS) as error:
            leftovers.append(f"cannot read {name}: {type(error).__name__}")
    return leftovers


def _count_server_errors(server: Server) -> int:
    """Include errors that no client saw: inside a stream, or after a disconnect."""
    try:
        samples = read_metric_samples(server)
    except REQUEST_ERRORS:
        return 0  # `_describe_leftovers` reports this
    return sum(
        int(sample.value)
        for sample in samples
        if sample.name == "handlers_requests_total" and sample.labels["error"] in SERVER_ERROR_TYPES
    )
