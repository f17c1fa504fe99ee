"""Server processes: launch, a synchronous HTTP client, and memory measurement.

The client is `http.client`, which uses little CPU, because it shares cores with the server.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

PYTHON = shlex.quote(sys.executable)
SERVE_COMMAND = PYTHON + " -m handlers.cli serve {model} --port {port}"
CHAT_ROUTE = "/v1/chat/completions"
TIMEOUT_S = 600
MIB = 2**20


class ResponseError(Exception):
    """A response whose status is not 200. `args` is the status and the response body."""


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process | None = None  # None unless `launch_server` started it
    startup_s: float | None = None
    timeout_s: float = TIMEOUT_S  # of each socket operation

    def send_request(self, path: str, body: Any = None) -> HTTPConnection:
        """POST bytes or JSON, or GET if `body` is None. Close the connection to disconnect."""
        url = urlsplit(self.url)
        connection_class = HTTPSConnection if url.scheme == "https" else HTTPConnection
        connection = connection_class(url.netloc, timeout=self.timeout_s)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        method = "GET" if data is None else "POST"
        connection.request(
            method, url.path.rstrip("/") + path, data, {"Content-Type": "application/json"}
        )
        return connection

    @contextmanager
    def open_response(self, path: str, body: Any = None) -> Iterator[HTTPResponse]:
        with (
            closing(self.send_request(path, body)) as connection,
            connection.getresponse() as response,
        ):
            if response.status != 200:
                raise ResponseError(response.status, response.read().decode())
            yield response

    def post_json(self, path: str, body: Any) -> Any:
        with self.open_response(path, body) as response:
            return json.load(response)

    def stream_events(self, path: str, body: Any) -> Iterator[Any]:
        with self.open_response(path, body) as response:
            for line in response:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield json.loads(line[5:])


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--servers", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        type=_parse_peer,
        metavar="NAME=URL_OR_COMMAND",
        help="an OpenAI server's root URL, or a command with {model} and {port} that starts it; "
        "a NAME that starts with vllm, llama or release selects that server's dialect",
    )


def select_servers(
    parser: argparse.ArgumentParser, options: argparse.Namespace, builtin_targets: dict[str, str]
) -> dict[str, str]:
    """Map each server that `--servers` selects to its target: a URL or a command."""
    targets = builtin_targets | dict(options.peer)
    if set(options.servers or ()) - targets.keys():
        parser.error(f"--servers: choose from {', '.join(targets)}")
    return {name: targets[name] for name in options.servers or targets}


def connect_to_server(
    target: str, settings: Mapping[str, Any], **launch_options: Any
) -> AbstractContextManager[Server]:
    """Use the running server at `target` if it is a URL, and otherwise launch it as a command."""
    if target.startswith(("http://", "https://")):
        return nullcontext(Server(target))
    return launch_server(target, settings, **launch_options)


@contextmanager
def launch_server(
    command: str,
    settings: Mapping[str, Any],
    *,
    variables: Mapping[str, str] | None = None,
    log_path: Path | None = None,
    timeout_s: float = TIMEOUT_S,
    **substitutions: Any,
) -> Iterator[Server]:
    """Run `command` until the context exits, with `{port}` and `substitutions` filled in.

    Its environment gets `settings` as `HANDLERS_` variables, and `variables` as they are. Its
    output is appended to `log_path`. It must respond to `/health` within `timeout_s`.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, value in (substitutions | {"port": port}).items():
        command = command.replace(f"{{{name}}}", shlex.quote(str(value)))
    with log_path.open("a+b") if log_path else tempfile.TemporaryFile() as log:
        log_offset, started_at = log.tell(), time.perf_counter()
        process = subprocess.Popen(
            shlex.split(command),
            env=make_environment(settings) | dict(variables or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not _is_healthy(Server(url, timeout_s=timeout_s)):
                if process.poll() is not None:
                    reason = f"exited with status {process.returncode}"
                elif time.perf_counter() - started_at > timeout_s:
                    reason = f"was not healthy within timeout_s={timeout_s}"
                else:
                    time.sleep(0.05)
                    continue
                log.seek(log_offset)
                output = log.read()[-3000:].decode(errors="replace")
                raise RuntimeError(f"the server {reason}: {command}\n{output}")
            yield Server(url, psutil.Process(process.pid), time.perf_counter() - started_at)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def exit_on_sigterm() -> None:
    """Unwind on SIGTERM. A launched server is in its own session, and would keep running."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def make_environment(settings: Mapping[str, Any]) -> dict[str, str]:
    return os.environ | {f"HANDLERS_{name.upper()}": str(value) for name, value in settings.items()}


def get_peak_memory_mib(root_process: psutil.Process) -> float:
    """Return the peak resident memory of a process tree, counting shared pages once. Linux only."""
    total_bytes = 0
    for process in [root_process, *root_process.children(recursive=True)]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        if "VmHWM:" in status:  # absent for a zombie process
            peak_bytes = int(status.split("VmHWM:")[1].split()[0]) * 1024
            memory = process.memory_full_info()
            total_bytes += peak_bytes - (memory.rss - memory.pss)
    return total_bytes / MIB


def _parse_peer(argument: str) -> tuple[str, str]:
    name, _, target = argument.partition("=")
    if not (name and target):
        raise argparse.ArgumentTypeError(f"expected NAME=URL_OR_COMMAND, got {argument!r}")
    return name, target


def _is_healthy(server: Server) -> bool:
    with suppress(OSError, ResponseError), server.open_response("/health"):
        return True
    return False
