"""Media that is cheap to generate and expensive to decode, and a loopback file server for it.

Every `seed` gives different bytes, so that no request hits the server's media cache.
"""

import asyncio
import io
import socket
import struct
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from fractions import Fraction
from functools import cache
from random import Random

from aiohttp import web

from benchmarks.inputs import make_image

LARGE_IMAGE_SIDE = 4580  # 60 MiB as a 24-bit BMP
SMALL_IMAGE_SIDE = 20
BMP_ROWS_PER_CHUNK = 20
SLOW_DOWNLOAD_S = 2
WEBP_SIZE = (12_000, 10_000)
VIDEO_SIZE = (1920, 1080)
VIDEO_FRAME_COUNT = 20_000
VIDEO_FPS = 25


def make_transparent_webp(seed: int) -> bytes:
    """Return a 36-byte lossless WebP of 120 megapixels, without allocating its pixels."""
    width, height = WEBP_SIZE
    header = (width - 1) | (height - 1) << 14 | 1 << 28  # bit 28: has alpha
    # Three zero flags, then five prefix codes whose only symbol is 0, so a pixel takes no bits.
    prefix_codes = 0x11111 << 3
    payload = struct.pack("<BIIxxxI", 0x2F, header, prefix_codes, seed)
    chunk = b"VP8L" + struct.pack("<I", len(payload)) + payload
    return b"RIFF" + struct.pack("<I", 4 + len(chunk)) + b"WEBP" + chunk


def make_bmp_chunks(side: int, seed: int) -> list[bytes]:
    """Return a square BMP. `side` must be a multiple of `BMP_ROWS_PER_CHUNK`."""
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 3 * side**2, 54, 40, side, side, 1, 24)
    rows = Random(seed).randbytes(3 * side) * BMP_ROWS_PER_CHUNK
    return [header, *[rows] * (side // BMP_ROWS_PER_CHUNK)]


@cache
def make_long_video() -> bytes:
    """Return an MP4 with one keyframe, so that sampling it decodes nearly every frame."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=VIDEO_FPS)
        stream.width, stream.height = VIDEO_SIZE
        frame = av.VideoFrame.from_image(make_image(Random(0), VIDEO_SIZE))
        packets = []
        for frame.pts in range(8):
            packets += stream.encode(frame)
        keyframe, *_, delta_frame = map(bytes, packets + stream.encode())
        for index in range(VIDEO_FRAME_COUNT):
            packet = av.Packet(delta_frame if index else keyframe)
            packet.stream, packet.time_base = stream, Fraction(1, VIDEO_FPS)
            packet.pts = packet.dts = index
            packet.is_keyframe = index == 0
            container.mux(packet)
    return file.getvalue()


class FileServer:
    """Serves `/large-image/SEED`, `/slow-image/SEED` and `/video/SEED` under `url`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.last_download_at = 0.0  # when the latest download started, by `time.monotonic`

    async def send_file(self, request: web.Request) -> web.StreamResponse:
        self.last_download_at = time.monotonic()
        kind, seed = request.match_info["kind"], int(request.match_info["seed"])
        if kind == "video":
            video, chunk_bytes = memoryview(make_long_video()), 2**18
            chunks = [video[i : i + chunk_bytes] for i in range(0, len(video), chunk_bytes)]
            chunks.append(struct.pack(">I4sQ", 16, b"free", seed))  # an MP4 box that is ignored
        else:
            side = LARGE_IMAGE_SIDE if kind == "large-image" else SMALL_IMAGE_SIDE
            chunks = make_bmp_chunks(side, seed)
        response = web.StreamResponse()
        response.content_length = sum(map(len, chunks))
        with suppress(ConnectionError):
            await response.prepare(request)
            for chunk in chunks:
                if kind == "slow-image":
                    await asyncio.sleep(SLOW_DOWNLOAD_S / len(chunks))
                await response.write(chunk)
        return response


@asynccontextmanager
async def run_file_server() -> AsyncIterator[FileServer]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        file_server = FileServer(f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = web.Application()
        app.router.add_get("/{kind}/{seed}", file_server.send_file)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=1024).start()
            yield file_server
        finally:
            await runner.cleanup()
