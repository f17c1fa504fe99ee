"""URL fetching. Every connection goes to a local test server, and DNS resolution is mocked."""

import gzip
import logging
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from handlers.errors import OverloadedError, RequestCancelledError, RequestError
from handlers.media import MediaContext, MediaSource, fetch, load_media_item, prefetch_urls
from handlers.request_scope import RequestScope
from handlers.settings import MIB, Settings
from tests.budget.helpers import create_scope, wait_until

BODY = b"0123456789" * 100


class MockRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        path, _, query = self.path.partition("?")
        with suppress(OSError):
            self.handle_path(path, unquote(query))

    def handle_path(self, path, query):
        if path == "/redirect":
            self.write_response(302, {"Location": query or "/redirect"})
        elif path == "/barrier":
            self.server.barrier.wait(10)
            self.write_response(200, {}, query.encode())
        elif path == "/delay":
            time.sleep(float(query))
            self.write_response(200, {}, BODY)
        elif path == "/forbidden" or not self.headers["User-Agent"]:
            self.write_response(403, {}, BODY)
        elif path == "/gzip":
            self.write_response(200, {"Content-Encoding": "gzip"}, gzip.compress(BODY))
        elif path == "/content-length":
            self.write_response(200, {"Content-Length": query}, BODY)
        elif path == "/chunks":
            self.write_response(
                200, {"Transfer-Encoding": "chunked"}, b"3\r\nabc\r\n2\r\nde\r\n0\r\n\r\n"
            )
        elif path == "/infinite":
            self.write_response(200, {})
            while True:
                self.wfile.write(BODY * 100)
        elif path.startswith("/slow"):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if path == "/slow-body" else b"X: "))
            while True:
                self.wfile.write(b"x")
                time.sleep(0.02)
        else:
            self.write_response(200, {"Content-Length": len(BODY)}, BODY)

    def write_response(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_server(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockRequestHandler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.url = f"http{'s' if context else ''}://files.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with run_mock_server() as server:
        yield server


@pytest.fixture(autouse=True)
def dns_lookups(monkeypatch):
    names = []

    def mock_resolve_host(name, port):
        names.append(name)
        if name == "unknown.test":
            raise socket.gaierror
        return ["127.0.0.1"]

    monkeypatch.setattr(fetch, "resolve_host", mock_resolve_host)
    return names


def download_url(url, **settings):
    settings = Settings(**{"allow_private_urls": True} | settings)
    download = fetch.Download("inputs", settings, MediaContext().scope, settings.fetch_timeout_s)
    return download.fetch_url(url)


def mock_is_public(monkeypatch, *results):
    """Make successive `is_public` calls return `results`."""
    remaining = iter(results)
    monkeypatch.setattr(fetch, "is_public", lambda _: next(remaining))


def test_request_has_encoded_path_host_and_user_agent(server):
    assert download_url(f"{server.url}/a café%20b.png?x=1#top") == BODY
    [(path, headers)] = server.requests
    assert path == "/a%20caf%C3%A9%20b.png?x=1"
    assert headers["Host"] == f"files.test:{server.server_port}"
    assert headers["User-Agent"].startswith("endpoint-handlers")


def test_chunked_body_is_read(server):
    assert download_url(f"{server.url}/chunks") == b"abcde"


def test_private_address_is_rejected_by_default(server):
    with pytest.raises(RequestError, match="allow_private_urls"):
        load_media_item(MediaSource("image", server.url, "inputs"), Settings())
    assert not server.requests


def test_any_private_address_rejects_the_host(server, monkeypatch):
    monkeypatch.setattr(fetch, "resolve_host", lambda *_: ["127.0.0.1", "127.0.0.1"])
    mock_is_public(monkeypatch, True, False)
    with pytest.raises(RequestError, match="private"):
        download_url(server.url, allow_private_urls=False)
    assert not server.requests


def test_connection_uses_the_validated_address(server, dns_lookups, monkeypatch):
    resolved_names, getaddrinfo = [], socket.getaddrinfo

    def mock_getaddrinfo(name, *rest):
        resolved_names.append(name)
        return getaddrinfo("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", mock_getaddrinfo)
    mock_is_public(monkeypatch, True)
    assert download_url(server.url, allow_private_urls=False) == BODY
    assert (dns_lookups, resolved_names) == (["files.test"], ["127.0.0.1"])


def test_each_redirect_is_validated(server, monkeypatch):
    mock_is_public(monkeypatch, True, False)
    with pytest.raises(RequestError, match="private"):
        download_url(f"{server.url}/redirect?/inner", allow_private_urls=False)
    assert [path for path, _ in server.requests] == ["/redirect?/inner"]


def test_url_credentials_are_not_forwarded_on_redirect(server):
    other_url = f"http://other.test:{server.server_port}/file"
    assert download_url(server.url.replace("//", "//me:p%40ss@") + f"/redirect?{other_url}") == BODY
    assert [headers["Authorization"] for _, headers in server.requests] == [
        "Basic bWU6cEBzcw==",
        None,
    ]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/forbidden", "could not fetch the URL: .*403"),
        ("/redirect", "redirects more than 5"),
        ("/redirect?file:///nothing.png", "not an http"),
        ("/gzip", "compressed"),
        ("/content-length?2000", "was interrupted"),
        ("/content-length?99999999999", "99,999,999,999 bytes.*max_media_bytes"),
        ("/infinite", "max_media_bytes"),
    ],
)
def test_invalid_response_is_rejected(server, path, cause):
    with pytest.raises(RequestError, match=f"^inputs: .*{cause}"):
        download_url(server.url + path, max_media_bytes=10_000)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://unknown.test/", "could not be resolved"),
        ("http://", "not an http"),
        ("http://[unknown.test/", "malformed"),
        ("http://unknown.test:99999/", "malformed"),
        ("http://un known.test/", "malformed"),
        ("http://unknown.test/\ud800", "malformed"),
        ("http://unknown.test/" + "a" * 20_000, "longer than"),
    ],
    ids=range(7),
)
def test_invalid_url_is_rejected(url, cause):
    with pytest.raises(RequestError, match=cause):
        download_url(url)


@pytest.mark.parametrize("path", ["/slow-headers", "/slow-body"])
def test_deadline_applies_to_slow_response(server, path):
    with pytest.raises(RequestError, match="fetch_timeout_s"):
        download_url(server.url + path, fetch_timeout_s=0.15)


def test_deadline_applies_to_dns_resolution(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(fetch, "resolve_host", lambda *_: released.wait(30))
    with pytest.raises(RequestError, match="fetch_timeout_s"):
        download_url("http://slow.test/", fetch_timeout_s=0.05)
    released.set()


def test_urls_of_one_request_share_max_body_bytes(server):
    settings, context = Settings(allow_private_urls=True, max_body_bytes=1500), MediaContext()
    load_media_item(MediaSource("image", server.url, "first", context), settings)
    with pytest.raises(RequestError, match=r"^second: .*max_body_bytes"):
        load_media_item(MediaSource("image", server.url, "second", context), settings)


def make_sources(*urls, modality="image", scope=None):
    context = MediaContext(scope) if scope else MediaContext()
    return [
        MediaSource(modality, url, f"inputs[{index}]", context) for index, url in enumerate(urls)
    ]


def read_text(item):
    with item.open_text() as text:
        return text


def read_sources(sources, **settings):
    settings = Settings(**{"allow_private_urls": True} | settings)
    with prefetch_urls(sources, settings):
        return [read_text(load_media_item(source, settings)) for source in sources]


def test_urls_are_fetched_concurrently_and_read_in_order(server):
    server.barrier = threading.Barrier(4)
    assert read_sources(make_sources(*(f"{server.url}/barrier?{n}" for n in "abcd"))) == list(
        "abcd"
    )
    assert len(server.requests) == 4


def test_request_does_not_wait_for_busy_prefetch_executor(server, monkeypatch):
    released = threading.Event()
    with ThreadPoolExecutor(1) as busy_executor:
        blocking_future = busy_executor.submit(released.wait, 10)
        monkeypatch.setattr("handlers.media.source._prefetch_executor", busy_executor)
        assert read_sources(make_sources(server.url, server.url)) == [BODY.decode()] * 2
        with pytest.raises(RequestError, match=r"^inputs\[0\].*403"):
            read_sources(make_sources(f"{server.url}/forbidden", f"{server.url}/never"))
        assert not blocking_future.done()
        released.set()
    assert [path for path, _ in server.requests] == ["/", "/", "/forbidden"]


def test_prefetch_rejects_private_urls_and_skips_documents(server):
    urls, settings = [server.url] * 3, Settings()
    with prefetch_urls(sources := make_sources(*urls), settings):
        for source in sources:
            with pytest.raises(RequestError, match="allow_private_urls"):
                load_media_item(source, settings)
    assert read_sources(make_sources(*urls, modality="document")) == urls
    assert not server.requests


def test_urls_of_one_request_share_fetch_timeout(server):
    settings = Settings(allow_private_urls=True, fetch_timeout_s=0.5)
    with pytest.raises(RequestError, match="fetch_timeout_s"):
        for source in make_sources(*[f"{server.url}/delay?0.2"] * 3):
            load_media_item(source, settings)


def test_download_is_counted_until_its_item_is_freed(server):
    [source] = make_sources(server.url, scope=(scope := create_scope(MIB)))
    item = load_media_item(source, Settings(allow_private_urls=True))
    assert scope.reserved_bytes == len(BODY)
    del item
    assert scope.reserved_bytes == 0


def test_download_stops_at_the_memory_budget(server, monkeypatch):
    monkeypatch.setattr("handlers.memory_budget.HEADROOM_FRACTION", 0)
    scope = create_scope(2 * MIB)
    with pytest.raises(RequestError, match=r"^inputs\[0\].*memory_budget_bytes"):
        read_sources(make_sources(f"{server.url}/infinite", scope=scope))
    assert scope.reserved_bytes == 0
    RequestScope(scope.budget).reserve(2 * MIB, "inputs")
    with pytest.raises(OverloadedError):
        read_sources(make_sources(server.url, scope=scope))


def test_url_is_downloaded_without_spare_memory_for_a_prefetch(server):
    scope = create_scope(100 * len(BODY))
    scope.reserve(60 * len(BODY), "body")
    sources = make_sources(f"{server.url}/delay?0.1", server.url, scope=scope)
    assert read_sources(sources) == [BODY.decode()] * 2


@pytest.mark.parametrize("path", ["/slow-headers", "/slow-body"])
def test_cancellation_interrupts_a_download_and_starts_no_other(server, path):
    settings, scope = Settings(allow_private_urls=True, fetch_timeout_s=3600), create_scope(MIB)
    first, *others = make_sources(server.url + path, server.url, server.url, scope=scope)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(load_media_item, first, settings)
        wait_until(lambda: server.requests)
        scope.cancel()
        assert isinstance(future.exception(30), RequestCancelledError)
    with prefetch_urls(others, settings):
        assert isinstance(
            first.context.prefetches[id(others[1])].exception(), RequestCancelledError
        )
        with pytest.raises(RequestCancelledError):
            load_media_item(others[0], settings)
    assert len(server.requests) == 1


def test_proxy_environment_variables_are_ignored(server, monkeypatch):
    with run_mock_server() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
        assert download_url(server.url) == BODY
    assert (len(server.requests), len(proxy.requests)) == (1, 0)


@pytest.mark.parametrize("path", ["/forbidden?k=SECRET", "/redirect?http://unknown.test/SECRET"])
def test_url_secrets_do_not_appear_in_errors_or_logs(server, path, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(RequestError) as exc_info:
        download_url(server.url.replace("//", "//me:SECRET@") + path)
    assert "SECRET" not in f"{exc_info.value} {caplog.text}"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to create a certificate")
def test_tls_verifies_hostname_when_connecting_by_address(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key "
        "-out cert -subj /CN=files.test -addext subjectAltName=DNS:files.test"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with run_mock_server(context) as server:
        with pytest.raises(RequestError, match="TLS"):
            download_url(server.url)
        client_context = ssl.create_default_context(cafile=tmp_path / "cert")
        monkeypatch.setattr(fetch, "get_tls_context", lambda: client_context)
        assert download_url(server.url) == BODY
        with pytest.raises(RequestError, match="TLS"):
            download_url(server.url.replace("files.test", "other.test"))
        with pytest.raises(RequestError, match="fetch_timeout_s"):
            download_url(f"{server.url}/slow-body", fetch_timeout_s=0.15)


def test_is_public_classifies_addresses():
    """Only classifies addresses; no connection is made."""
    public = ["1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"]
    private = ["127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.0.1", "169.254.0.1"]
    private += ["100.64.0.1", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%1", "fd00::1"]
    private += ["ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"]
    assert [address for address in public + private if fetch.is_public(address)] == public
