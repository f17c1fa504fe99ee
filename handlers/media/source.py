"""Media references in a request, and their resolution to bytes."""

import binascii
import dataclasses
import io
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from PIL import Image

from handlers.errors import OverloadedError, RequestError
from handlers.media.limits import make_limit_error
from handlers.memory_budget import MemoryBudget
from handlers.request_scope import RequestScope, Reservation
from handlers.settings import Settings

Modality = Literal["image", "video", "audio", "document"]

HTTP_URL = re.compile(r"\s{0,16}https?://", re.IGNORECASE)
DATA_URL = re.compile(r"\s{0,16}data:([^,]{0,256});base64,", re.IGNORECASE)
BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*={0,2}\s*")
STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}|II\*\0|MM\0\*"
    rb"|.{4}ftyp(?:he[iv][cxms]|m[is]f1|avi[fs])",
    re.DOTALL,
)

BASE64_CHUNK_CHARS = 2**20  # decoding holds the GIL
BASE64_BYTES_PER_CHAR = 4  # the copies that decoding makes, and its result

# Shared by all requests. A request never waits for a free worker: it cancels a prefetch that has
# not started and downloads that URL on its own thread.
_prefetch_executor = ThreadPoolExecutor(8, "handlers-fetch")


class Content(NamedTuple):
    data: bytes
    reservation: Reservation  # empty if `data` belongs to the request body


def _create_unlimited_scope() -> RequestScope:
    return RequestScope(MemoryBudget(sys.maxsize))


@dataclass
class MediaContext:
    """The state that the media sources of one submitted request share."""

    scope: RequestScope = dataclasses.field(default_factory=_create_unlimited_scope)
    cache_salt: bytes = b""  # items share cached results only if their salts are equal
    download_sizes: list[int] = dataclasses.field(default_factory=list)  # in bytes
    fetch_wait_s: float = 0  # the time that the request has been blocked on its downloads
    # Keyed by `id(source)`.
    prefetches: dict[int, Future[Content]] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class MediaSource:
    """One media item of a request, before it is downloaded or decoded."""

    modality: Modality
    data: str | bytes | Image.Image = dataclasses.field(repr=False)
    field: str  # field path in the request body, for error messages
    # Replaced when the request is submitted.
    context: MediaContext = dataclasses.field(
        default_factory=MediaContext, compare=False, repr=False
    )


def is_encoded_image(text: str) -> bool:
    """Return whether `text` is an encoded image, not a prompt. Inspects only its head and tail."""
    prefix = DATA_URL.match(text)
    if prefix and prefix[1].lower().startswith("image/"):
        return True
    start = prefix.end() if prefix else 0
    head, tail = text[start : start + 32], text[max(start, len(text) - 32) :]
    if len(head) < 32 or not (BASE64.fullmatch(head) and BASE64.fullmatch(tail)):
        return False
    try:
        return IMAGE_SIGNATURE.match(_decode_base64(head)) is not None
    except ValueError:
        return False


@contextmanager
def prefetch_urls(sources: list[MediaSource], settings: Settings) -> Iterator[None]:
    """Download all URLs but the first in the background. Cancel unstarted downloads on exit."""
    prefetched_sources = [source for source in sources if _is_url(source)][1:]
    for source in prefetched_sources:
        source.context.prefetches[id(source)] = _prefetch_executor.submit(
            _download, source, settings, is_prefetch=True
        )
    try:
        yield
    finally:
        for source in prefetched_sources:
            if future := source.context.prefetches.pop(id(source), None):
                future.cancel()


def read_content(source: MediaSource, settings: Settings) -> Content:
    data, field, scope = source.data, source.field, source.context.scope
    assert not isinstance(data, Image.Image)
    if not isinstance(data, str):
        content = Content(data, scope.reserve(0, field))
    elif _is_url(source):
        content = _wait_for_download(source, settings)
    else:
        reservation = scope.reserve(BASE64_BYTES_PER_CHAR * len(data), field)
        content = Content(_decode_inline_data(data, field), reservation)
        reservation.resize(len(content.data))
    if len(content.data) > settings.max_media_bytes:
        raise make_limit_error(field, f"{len(content.data):,} bytes", settings, "max_media_bytes")
    if not content.data:
        raise RequestError(
            f"{field}: the {source.modality} is empty; send the file's bytes or its URL"
        )
    return content


def _is_url(source: MediaSource) -> bool:
    """Return whether `source` is a URL. A document string is always literal text."""
    is_string = isinstance(source.data, str) and source.modality != "document"
    return is_string and HTTP_URL.match(str(source.data)) is not None


def _wait_for_download(source: MediaSource, settings: Settings) -> Content:
    """The waits of one request share `fetch_timeout_s`. Its decoding time does not count."""
    from handlers.media.fetch import make_timeout_error

    context = source.context
    future = context.prefetches.pop(id(source), None)
    if future and not future.cancel():
        # A prefetch stops if the budget has no spare memory. The download then starts again.
        with _measure_wait(context), suppress(OverloadedError):
            try:
                return future.result(settings.fetch_timeout_s - context.fetch_wait_s)
            except TimeoutError:
                raise make_timeout_error(source.field, settings) from None
    with _measure_wait(context):
        return _download(source, settings, is_prefetch=False)


@contextmanager
def _measure_wait(context: MediaContext) -> Iterator[None]:
    start_time = time.monotonic()
    yield
    context.fetch_wait_s += time.monotonic() - start_time


def _download(source: MediaSource, settings: Settings, *, is_prefetch: bool) -> Content:
    from handlers.media.fetch import Download

    _validate_total_size(source, settings)
    context = source.context
    timeout_s = settings.fetch_timeout_s - context.fetch_wait_s
    download = Download(source.field, settings, context.scope, timeout_s, is_prefetch=is_prefetch)
    content = Content(download.fetch_url(str(source.data).strip()), download.reservation)
    context.download_sizes.append(len(content.data))
    _validate_total_size(source, settings)
    return content


def _validate_total_size(source: MediaSource, settings: Settings) -> None:
    if (total_bytes := sum(source.context.download_sizes)) > settings.max_body_bytes:
        actual = f"{total_bytes:,} bytes from this request's URLs"
        raise make_limit_error(source.field, actual, settings, "max_body_bytes")


def _decode_inline_data(text: str, field: str) -> bytes:
    prefix = DATA_URL.match(text)
    try:
        return _decode_base64(text, prefix.end() if prefix else 0)
    except ValueError:
        raise RequestError(
            f"{field}: expected an http(s) URL, a base64 data URL or a base64 string; files on the "
            "server are never read"
        ) from None


def _decode_base64(text: str, start: int = 0) -> bytes:
    """Decode standard or URL-safe base64. Line breaks and padding are optional."""
    output, pending = io.BytesIO(), b""
    for index in range(start, len(text), BASE64_CHUNK_CHARS):
        chunk = text[index : index + BASE64_CHUNK_CHARS].encode("ascii")
        pending += chunk.translate(STANDARD_ALPHABET, b" \t\r\n")
        # Only the last call may see padding, so the last 4 to 7 characters are always kept.
        end = max(len(pending) // 4 - 1, 0) * 4
        if pending.find(b"=", 0, end) >= 0:
            raise ValueError("base64 padding before the end of the data")
        output.write(binascii.a2b_base64(pending[:end], strict_mode=True))
        pending = pending[end:]
    output.write(binascii.a2b_base64(pending + b"=" * (-len(pending) % 4), strict_mode=True))
    return output.getvalue()
