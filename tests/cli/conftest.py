import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

from tests.cli.mock_hub import TOKEN, MockHub, compute_blob_id


@pytest.fixture
def previous_bundle():
    """The paths and the manifest format of a version 0.1.0 bundle, with placeholder contents."""
    paths = Path(__file__).with_name("bundle_0.1.0.txt").read_text().split()
    files = {path: f"# {path}\n".encode() for path in paths}
    manifest = {path: compute_blob_id(data) for path, data in files.items()}
    return files | {"handlers/bundle.json": json.dumps(manifest, indent=2).encode() + b"\n"}


@pytest.fixture
def run_cli(monkeypatch):
    """`run_cli(*arguments)` invokes the `handlers` command in-process."""
    testing = pytest.importorskip("typer.testing")
    from handlers.cli import app

    monkeypatch.setenv("HANDLERS_DTYPE", "float32")
    monkeypatch.setenv("HANDLERS_KV_CACHE_TOKENS", "8192")
    monkeypatch.setattr("handlers.cli.remote.INITIAL_BACKOFF_S", 0.001)

    def invoke_command(*arguments, stdin=None):
        arguments = [str(argument) for argument in arguments]
        return testing.CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)

    return invoke_command


@pytest.fixture
def start_server():
    """`start_server(handle_request)` starts a loopback HTTP server and returns its URL.

    `handle_request(method, path, headers, body)` returns (status, body) or (status, body, headers).
    """
    servers = []

    def start_in_thread(handle_request):
        class RequestHandler(BaseHTTPRequestHandler):
            def dispatch_request(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, response, *headers = handle_request(
                    self.command, self.path, self.headers, body
                )
                data = response if isinstance(response, bytes) else json.dumps(response).encode()
                self.send_response(status)
                for name, value in dict(*headers, **{"Content-Length": len(data)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(data)

            do_GET = do_HEAD = do_POST = do_PUT = dispatch_request

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        servers.append(server := Server(("127.0.0.1", 0), RequestHandler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start_in_thread
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def mock_hub(run_cli, start_server, monkeypatch, tmp_path):
    """A mock Hub on loopback, which is the only host that the Hub client can reach."""
    hub = MockHub()
    hub.url = start_server(hub)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{hub.url}/v2")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("handlers.cli.hub.POLL_INTERVAL_S", 0)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    getaddrinfo = socket.getaddrinfo

    def resolve_mock_only(host, port, *args, **kwargs):
        if f"http://{host}:{port}" != hub.url:
            pytest.fail(f"unexpected connection to {host}")
        return getaddrinfo(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_only)
    return hub
