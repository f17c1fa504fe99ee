"""Receives a request body and sends a response, each under a deadline."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Message, Receive, Send

from handlers.server.http_errors import HttpError, make_disconnect_error
from handlers.server.metrics import RequestMetrics
from handlers.settings import Settings

REQUEST_ID_HEADER = b"x-request-id"
MIN_BYTES_PER_S = 64 * 1024  # a transfer that sustains this rate never times out
MAX_WRITE_BYTES = 256 * 1024  # the server buffers a whole write, outside the memory budget

T = TypeVar("T")


class TransferDeadline:
    """Limits the total time spent waiting for a client to `timeout_s`.

    Transferred bytes restore time at `MIN_BYTES_PER_S`, up to `timeout_s`. A large transfer can
    therefore take longer, but a stalled one cannot use the time that it saved earlier.
    """

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = self.remaining_s = timeout_s

    def record_transfer(self, num_bytes: int, duration_s: float) -> None:
        restored_s = num_bytes / MIN_BYTES_PER_S
        self.remaining_s = min(self.remaining_s - duration_s + restored_s, self.timeout_s)


class HttpTransfer:
    """The ASGI messages of one request. Only `raise_if_aborted` is thread-safe."""

    def __init__(
        self, receive: Receive, send: Send, settings: Settings, metrics: RequestMetrics
    ) -> None:
        self._receive, self._send, self._metrics = receive, send, metrics
        self._upload_deadline = TransferDeadline(settings.upload_timeout_s)
        self._response_deadline = TransferDeadline(settings.response_timeout_s)
        self._timeout: asyncio.Timeout | None = None
        # A factory: a stored exception would form a reference cycle with the request's frames.
        self._make_abort_error: Callable[[], HttpError] | None = None
        self.headers_sent = False

    def abort(self, make_error: Callable[[], HttpError]) -> None:
        """Fail the pending operation and every later one that would block."""
        self._make_abort_error = self._make_abort_error or make_error
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)

    def raise_if_aborted(self) -> None:
        if self._make_abort_error:
            raise self._make_abort_error()

    async def receive_chunk(self) -> tuple[bytes, bool]:
        """Return the next chunk of the request body, and whether more follow."""
        deadline, start_time = self._upload_deadline, time.monotonic()
        try:
            message = await self._wait_for(self._receive(), deadline)
        except TimeoutError:
            raise HttpError(
                408,
                f"body: not received within upload_timeout_s={deadline.timeout_s:g}; send it at "
                f"{MIN_BYTES_PER_S:,} bytes per second or faster",
                {"Connection": "close"},
                field="body",
            ) from None
        if message["type"] == "http.disconnect":
            raise make_disconnect_error()
        chunk = message.get("body", b"")
        self._metrics.num_bytes_in += len(chunk)
        deadline.record_transfer(len(chunk), time.monotonic() - start_time)
        return chunk, message.get("more_body", False)

    async def send_headers(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.headers_sent = True
        headers = [*headers, (REQUEST_ID_HEADER, self._metrics.request_id.encode())]
        await self._send_message({"type": "http.response.start", "status": 200, "headers": headers})

    async def send_chunk(self, data: bytes, *, is_last: bool) -> None:
        for start in range(0, len(data) or 1, MAX_WRITE_BYTES):
            if start:
                await asyncio.sleep(0)
            end = start + MAX_WRITE_BYTES
            has_more = not is_last or end < len(data)
            await self._send_message(
                {"type": "http.response.body", "body": data[start:end], "more_body": has_more}
            )

    async def send_json(self, chunks: list[bytes]) -> None:
        """Send a complete response whose body is the concatenation of `chunks`."""
        content_length = b"%d" % sum(map(len, chunks))
        await self.send_headers(
            [(b"content-length", content_length), (b"content-type", b"application/json")]
        )
        for chunk in chunks[:-1]:
            await self.send_chunk(chunk, is_last=False)
            await asyncio.sleep(0)  # `send` does not yield to the event loop for a fast client
            self.raise_if_aborted()
        await self.send_chunk(chunks[-1], is_last=True)

    async def _send_message(self, message: Message) -> None:
        deadline, start_time = self._response_deadline, time.monotonic()
        try:
            await self._wait_for(self._send(message), deadline)
        except TimeoutError:
            reason = f"the response was not read within response_timeout_s={deadline.timeout_s:g}"
            raise HttpError(408, reason) from None
        num_bytes = len(message.get("body", b""))
        self._metrics.num_bytes_out += num_bytes
        deadline.record_transfer(num_bytes, time.monotonic() - start_time)

    async def _wait_for(self, operation: Awaitable[T], deadline: TransferDeadline) -> T:
        timeout_s = 0 if self._make_abort_error else deadline.remaining_s
        try:
            async with asyncio.timeout(timeout_s) as self._timeout:
                return await operation
        except TimeoutError:
            self.raise_if_aborted()
            raise
        finally:
            self._timeout = None
