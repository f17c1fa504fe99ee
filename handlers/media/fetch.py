"""Fetches client-supplied URLs with protection against server-side request forgery (SSRF).

Uses `http.client` because it accepts an already connected socket, ignores proxy settings, and
neither decompresses nor logs. URLs may contain credentials, so errors and logs never include one.
"""

import http.client
import io
import logging
import socket
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from string import punctuation
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from handlers.errors import HandlersError, OverloadedError, RequestError
from handlers.media.limits import make_limit_error
from handlers.request_scope import RequestScope
from handlers.settings import Settings

logger = logging.getLogger(__name__)

REQUEST_HEADERS = {
    "User-Agent": "endpoint-handlers/0.2",
    "Accept": "*/*",
    "Accept-Encoding": "identity",
}
DEFAULT_PORTS = {"http": 80, "https": 443}
REDIRECT_STATUSES = {301, 302, 303, 307, 308}
MAX_REDIRECTS = 5
MAX_URL_CHARS = 16_384
CHUNK_BYTES = 2**18

GLOBAL_UNICAST = ip_network("2000::/3")
NAT64 = ip_network("64:ff9b::/96")
AZURE_HOST_AGENT = ip_address("168.63.129.16")  # a public address that reaches the VM host

# `getaddrinfo` has no timeout parameter, so it runs in a thread pool.
_dns_executor = ThreadPoolExecutor(32, "handlers-dns")


def make_timeout_error(field: str, settings: Settings) -> RequestError:
    cause = f"the request's downloads exceeded `fetch_timeout_s` ({settings.fetch_timeout_s:g} s)"
    return _make_fetch_error(field, cause)


def _make_fetch_error(field: str, cause: str) -> RequestError:
    return RequestError(
        f"{field}: could not fetch the URL: {cause}; "
        "send a public http(s) URL, or the file as base64"
    )


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        embedded_ipv4 = (
            IPv4Address(int(ip) % 2**32) if ip in NAT64 else ip.ipv4_mapped or ip.sixtofour
        )
        if embedded_ipv4 is None:
            return ip in GLOBAL_UNICAST and ip.is_global
        ip = embedded_ipv4
    return ip.is_global and not ip.is_multicast and ip != AZURE_HOST_AGENT


def resolve_host(host: str, port: int) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


@cache
def get_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class Download:
    """One download within `timeout_s` and `max_media_bytes`. `reservation` covers its result.

    A prefetch takes only spare memory, and raises `OverloadedError` instead of waiting for more.
    """

    def __init__(
        self,
        field: str,
        settings: Settings,
        scope: RequestScope,
        timeout_s: float,
        *,
        is_prefetch: bool = False,
    ) -> None:
        self._field, self._settings, self._scope = field, settings, scope
        self._deadline, self._is_prefetch = time.monotonic() + timeout_s, is_prefetch
        self._has_waited_for_memory = False
        self.reservation = scope.reserve(0, field)

    def fetch_url(self, url: str) -> bytes:
        try:
            return self._follow_redirects(url)
        except HandlersError:
            self.reservation.release()
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.reservation.release()
            self._scope.raise_if_cancelled()
            logger.info("Could not fetch %s: %s", self._field, type(error).__name__)
            raise self._translate_error(error) from None

    def _follow_redirects(self, url: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            if len(url) > MAX_URL_CHARS:
                raise self._make_error(f"it is longer than {MAX_URL_CHARS:,} characters")
            with self._send_request(urlsplit(url)) as response:
                location = response.getheader("Location")
                if response.status not in REDIRECT_STATUSES or not location:
                    return self._read_body(response)
            url = urljoin(url, quote(location, safe=punctuation, encoding="latin-1"))
        raise self._make_error(f"it redirects more than {MAX_REDIRECTS} times")

    def _translate_error(self, error: Exception) -> HandlersError:
        if time.monotonic() >= self._deadline:
            if self._has_waited_for_memory:
                return self._make_overloaded_error()
            return make_timeout_error(self._field, self._settings)
        if isinstance(error, socket.gaierror):
            return self._make_error("the hostname could not be resolved")
        if isinstance(error, ssl.SSLError):
            return self._make_error("TLS certificate verification or the handshake failed")
        if isinstance(error, ValueError | http.client.InvalidURL):
            return self._make_error("it is malformed")
        return self._make_error("the connection failed or was interrupted")

    def _make_error(self, cause: str) -> RequestError:
        return _make_fetch_error(self._field, cause)

    def _make_overloaded_error(self) -> OverloadedError:
        return OverloadedError(
            f"the server is overloaded: no memory is free to download {self._field}; retry later"
        )

    def _check_deadline(self) -> float:
        """Return the remaining seconds. Raise after the deadline or after cancellation."""
        self._scope.raise_if_cancelled()
        remaining_s = self._deadline - time.monotonic()
        if remaining_s <= 0:
            raise TimeoutError
        return remaining_s

    @contextmanager
    def _send_request(self, url: SplitResult) -> Iterator[http.client.HTTPResponse]:
        if url.scheme not in DEFAULT_PORTS or not url.hostname:
            raise self._make_error("it is not an http(s) URL with a hostname")
        host, port = url.hostname.encode("idna").decode(), url.port or DEFAULT_PORTS[url.scheme]
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe=punctuation)
        headers = dict(REQUEST_HEADERS)
        if url.username:
            credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
            headers["Authorization"] = f"Basic {b64encode(credentials).decode()}"
        with (
            closing(http.client.HTTPConnection(host, port)) as connection,
            self._connect(host, port) as sock,
            self._enforce_deadline(sock),
        ):
            connection.default_port = DEFAULT_PORTS[url.scheme]  # omitted from the Host header
            is_https = url.scheme == "https"
            connection.sock = (
                get_tls_context().wrap_socket(sock, server_hostname=host) if is_https else sock
            )
            connection.request("GET", target, headers=headers)
            with connection.getresponse() as response:
                yield response

    def _connect(self, host: str, port: int) -> socket.socket:
        """Resolve `host` once and connect to a validated IP address, to prevent DNS rebinding."""
        timeout_s = self._check_deadline()
        addresses = _dns_executor.submit(resolve_host, host, port).result(timeout_s)
        if not self._settings.allow_private_urls and not all(map(is_public, addresses)):
            raise self._make_error(
                "it resolves to a private address, and `allow_private_urls` is false"
            )
        *other_addresses, last_address = addresses
        for address in other_addresses:
            with suppress(OSError):
                return socket.create_connection((address, port), self._check_deadline() / 4)
        return socket.create_connection((last_address, port), self._check_deadline())

    @contextmanager
    def _enforce_deadline(self, sock: socket.socket) -> Iterator[None]:
        """Shut down `sock` on cancellation or at the deadline. Its timeout applies per read."""

        def shutdown_socket() -> None:
            with suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

        # `wrap_socket` detaches the original socket.
        with sock.dup() as duplicate, self._scope.call_on_cancel(shutdown_socket):
            sock.settimeout(self._check_deadline())
            timer = threading.Timer(self._check_deadline(), shutdown_socket)
            timer.start()
            try:
                yield
            finally:
                timer.cancel()
                timer.join()

    def _read_body(self, response: http.client.HTTPResponse) -> bytes:
        # A shutdown at the deadline is indistinguishable from the end of the headers or body.
        self._check_deadline()
        if response.status != 200:
            raise self._make_error(f"its host answered with status {response.status}")
        if response.getheader("Content-Encoding", "identity").lower() not in ("identity", ""):
            raise self._make_error("the response is compressed despite `Accept-Encoding: identity`")
        with io.BytesIO() as body:  # closing frees the buffer even if a traceback references it
            while (size := body.tell() + (response.length or 0)) <= self._settings.max_media_bytes:
                # Content-Length is not reserved in advance, since the bytes may never arrive.
                chunk = response.read(CHUNK_BYTES)
                self._check_deadline()
                if not chunk:
                    if response.length:
                        raise ConnectionError
                    return body.getvalue()
                self._reserve_bytes(body.tell() + len(chunk))
                body.write(chunk)
        raise make_limit_error(
            self._field, f"at least {size:,} bytes", self._settings, "max_media_bytes"
        )

    def _reserve_bytes(self, num_bytes: int) -> None:
        if self._is_prefetch:
            if not self.reservation.try_resize(num_bytes):
                raise self._make_overloaded_error()
            return
        try:
            self.reservation.resize(num_bytes, wait=False)
        except OverloadedError:
            self._has_waited_for_memory = True
            self.reservation.resize(num_bytes)
