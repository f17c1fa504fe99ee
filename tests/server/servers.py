"""Runs real servers on loopback, in a thread or in a subprocess."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import uvicorn

ROOT = Path(__file__).parents[2]
STUB_HOST_PATH = Path(__file__).parent / "stub_host" / "webservice_starlette.py"
SERVE_SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from handler import EndpointHandler
from handlers.server import serve, configure_logging
configure_logging()
serve(EndpointHandler(sys.argv[1]), port=int(sys.argv[-1]))
"""

http = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def parse_events(response):
    assert response.headers["content-type"] == "text/event-stream"
    frames = (frame.removeprefix("data: ") for frame in response.text.split("\n\n"))
    return [json.loads(frame) for frame in frames if frame not in ("", "[DONE]")]


def get_metric(url, name):
    lines = http.get(f"{url}/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))


@contextmanager
def send_raw_request(url, path, body, *, headers=None):
    """Send a POST request over a raw socket, and disconnect on exit."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = headers or f"Content-Length: {len(data)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: test\r\n{headers}\r\n\r\n".encode() + data
        )
        yield connection


@contextmanager
def serve_in_thread(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, access_log=False))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started or not thread.is_alive())
    assert server.started
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(60)


@dataclass
class ServerProcess:
    url: str
    popen: subprocess.Popen
    log_path: Path

    def is_healthy(self):
        assert self.popen.poll() is None, self.log_path.read_text()
        with suppress(httpx.TransportError):
            return http.get(f"{self.url}/health").is_success


def create_repository(checkpoint, directory):
    """Create a model repository that contains the handler code, as the platform mounts it."""
    shutil.copytree(checkpoint, directory)
    shutil.copy(ROOT / "handler.py", directory)
    (directory / "handlers").symlink_to(ROOT / "handlers")
    return directory


def _build_arguments(host, model_directory, workspace):
    if host == "standalone":
        return ["-c", SERVE_SCRIPT, str(model_directory)]
    if host == "hf-serve":
        _find_package_directory("hf_serve")
        main = "from hf_serve.cli import main; main()"
        return ["-c", main, "--task", "custom", "--model-dir", str(model_directory)]
    source = STUB_HOST_PATH
    if host == "toolkit":  # the toolkit's image serves a copy of this one module
        source = _find_package_directory("huggingface_inference_toolkit") / STUB_HOST_PATH.name
    shutil.copy(source, workspace)
    return ["-m", "uvicorn", "webservice_starlette:app"]


def _find_package_directory(name):
    spec = importlib.util.find_spec(name) or pytest.skip(f"{name} is not installed")
    return Path(spec.submodule_search_locations[0])


@contextmanager
def run_in_host(host, checkpoint, workspace, **variables):
    model_directory = create_repository(checkpoint, workspace / "repository")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, *_build_arguments(host, model_directory, workspace), *address]
    environment = {
        "HF_MODEL_DIR": str(model_directory),
        "TRUST_REMOTE_CODE": "1",
        "HANDLERS_DTYPE": "float32",
        **variables,
    }
    log_path = workspace / "log"
    with log_path.open("w") as output:
        popen = subprocess.Popen(
            command, cwd=workspace, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        process = ServerProcess(f"http://127.0.0.1:{port}", popen, log_path)
        wait_until(process.is_healthy)
        yield process
    finally:
        popen.kill()
        popen.wait()
