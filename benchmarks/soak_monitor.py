"""Measures a server under load: `/health`, small requests, running sequences and peak memory.

It runs in its own process, so that the load generator's pauses are not counted as latency.
"""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from random import Random

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.inputs import Json, make_image_part, make_messages, make_sentence
from benchmarks.servers import ResponseError, Server
from benchmarks.soak_memory import read_peak_rss_bytes, reset_peak_rss

PROBE_TIMEOUT_S = 10  # also the latency reported for a probe that never gets status 200
RETRY_INTERVAL_S = 0.1
REQUEST_ERRORS = (OSError, HTTPException, ResponseError)


@contextmanager
def monitor_server(server: Server) -> Iterator[dict[str, float]]:
    """Yield a dictionary that, after the context exits, holds the maximum of each measurement."""
    maxima: dict[str, float] = {}
    reset_peak_rss(server.process.pid)
    command = [sys.executable, "-m", __spec__.name, server.url, str(server.process.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()  # written once the probes are running
            yield maxima
            maxima |= json.loads(process.communicate(timeout=3 * PROBE_TIMEOUT_S)[0])
        finally:
            process.kill()


def read_metric_samples(server: Server) -> list[Sample]:
    with server.open_response("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples]


def read_metric(server: Server, name: str) -> int:
    with server.open_response("/metrics") as lines:
        prefix = f"{name} ".encode()
        values = [int(float(line.split()[1])) for line in lines if line.startswith(prefix)]
    if not values:
        raise LookupError(f"/metrics has no metric named {name}")
    return values[0]


def _measure_latency(server: Server, path: str, body: Json | None = None) -> float:
    """Return the seconds until a response with status 200, retrying after a 429."""
    started_at = time.perf_counter()
    while time.perf_counter() - started_at < PROBE_TIMEOUT_S:
        try:
            with server.open_response(path, body) as response:
                response.read()
            return time.perf_counter() - started_at
        except REQUEST_ERRORS as error:
            if error.args[:1] != (429,):
                break
            time.sleep(RETRY_INTERVAL_S)
    return PROBE_TIMEOUT_S


def main() -> None:
    """Probe the server at URL `argv[1]`, with process id `argv[2]`, until stdin is closed."""
    server, pid, random = Server(sys.argv[1], timeout_s=PROBE_TIMEOUT_S), int(sys.argv[2]), Random()

    def measure_small_request(*media_parts: Json) -> float:
        messages = make_messages(make_sentence(random), *media_parts)
        return _measure_latency(server, "/", {"inputs": messages, "max_new_tokens": 1})

    probes: dict[str, tuple[float, Callable[[], float]]] = {  # interval in seconds, and function
        "peak_bytes": (0.05, lambda: read_peak_rss_bytes(pid)),
        "health_s": (0.05, lambda: _measure_latency(server, "/health")),
        "text_s": (0.25, measure_small_request),
        "image_s": (0.5, lambda: measure_small_request(make_image_part(random, (64, 48)))),
        "running": (0.25, lambda: read_metric(server, "inf_batch_current_size")),
    }
    maxima, stop_event = dict.fromkeys(probes, 0), threading.Event()

    def run_probe(name: str) -> None:
        interval_s, measure = probes[name]
        while True:
            with suppress(*REQUEST_ERRORS):  # from /metrics; the /health probe reports an outage
                maxima[name] = max(maxima[name], measure())
            if stop_event.wait(interval_s):
                return

    threads = [threading.Thread(target=run_probe, args=[name]) for name in probes]
    for thread in threads:
        thread.start()
    print(flush=True)
    sys.stdin.read()
    stop_event.set()
    for thread in threads:
        thread.join()
    print(json.dumps(maxima))


if __name__ == "__main__":
    main()
