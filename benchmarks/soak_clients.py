"""Asynchronous clients that POST one body, normally or with a stalled upload or download.

Each returns its outcome: the response's status, or the name of what happened instead.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp

Body = list[bytes]  # chunks; a large body repeats one object, so it takes little memory
Client = Callable[[str, Body], Awaitable[str]]

DISCONNECTED = "disconnected"  # by the client, at its timeout
CLOSED = "closed"  # by the server, without a complete response
TRICKLE_INTERVAL_S = 0.5
RECEIVE_BUFFER_BYTES = 4096


async def run_client(client: Client, url: str, body: Body, timeout_s: float) -> str:
    try:
        async with asyncio.timeout(timeout_s):
            return await client(url, body)
    except TimeoutError:
        return DISCONNECTED
    except (OSError, aiohttp.ClientError):
        return CLOSED


async def send_complete_request(url: str, body: Body) -> str:
    """Read and discard the whole response."""

    async def iter_chunks() -> AsyncIterator[bytes]:
        for chunk in body:
            yield chunk

    headers = {"Content-Type": "application/json", "Content-Length": str(sum(map(len, body)))}
    async with aiohttp.request("POST", url, data=iter_chunks(), headers=headers) as response:
        async for _ in response.content.iter_any():
            pass
        return str(response.status)


async def send_two_bytes(url: str, body: Body) -> str:
    async with _open_upload(url, body) as connection:
        await asyncio.get_running_loop().sock_sendall(connection, body[0][:2])
        return await _read_status(connection)


async def send_trickling_upload(url: str, body: Body) -> str:
    """Send one byte every `TRICKLE_INTERVAL_S`, so that an idle timeout never expires."""
    async with _open_upload(url, body) as connection:
        status_task = asyncio.create_task(_read_status(connection))
        try:
            for byte in b"".join(body):
                await asyncio.get_running_loop().sock_sendall(connection, bytes([byte]))
                if (await asyncio.wait([status_task], timeout=TRICKLE_INTERVAL_S))[0]:
                    break
            return await status_task
        finally:
            status_task.cancel()
            await asyncio.gather(status_task, return_exceptions=True)


async def send_without_reading(url: str, body: Body) -> str:
    """Keep the connection open, with the response unread, until canceled."""
    async with _open_upload(url, body) as connection:
        await asyncio.get_running_loop().sock_sendall(connection, b"".join(body))
        if (status := await _read_status(connection)) == "200":
            await asyncio.Event().wait()
        return status


@asynccontextmanager
async def _open_upload(url: str, body: Body) -> AsyncIterator[socket.socket]:
    """Connect, and send the request line and the headers for `body`."""
    loop, address = asyncio.get_running_loop(), urlsplit(url)
    head = (
        f"POST / HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {sum(map(len, body))}\r\n\r\n"
    )
    with socket.socket() as connection:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
        await loop.sock_connect(connection, (address.hostname, address.port))
        await loop.sock_sendall(connection, head.encode())
        yield connection


async def _read_status(connection: socket.socket) -> str:
    data = await asyncio.get_running_loop().sock_recv(connection, len(b"HTTP/1.1 200"))
    return data[-3:].decode() or CLOSED
