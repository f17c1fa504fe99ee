"""Opens media with FFmpeg, restricted to in-memory bytes and an allowlist of demuxers."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from handlers.errors import RequestError

logger = logging.getLogger(__name__)

# Playlist formats (hls, concat, dash) are excluded because they reference other files and URLs.
DEMUXERS = {
    "video": "mov,matroska,avi,mpegts,ogg,gif",
    "audio": "wav,mp3,flac,ogg,mov,matroska,aac",
}
FORMAT_NAMES = {
    "video": "MP4, MOV, WebM, MKV, AVI, MPEG-TS, Ogg or GIF",
    "audio": "WAV, MP3, FLAC, Ogg, M4A, AAC or WebM",
}
MAX_PROBE_PIXELS = 4096 * 2304  # the largest frame that is decoded before its size is known


@contextmanager
def open_stream(
    data: bytes, modality: Literal["video", "audio"], field: str, max_pixels: int
) -> Iterator[Any]:
    """Yield the best stream of `modality`. Translate FFmpeg errors to `RequestError`."""
    import av

    container_options = {"format_whitelist": DEMUXERS[modality], "protocol_whitelist": "none"}
    # `av.open` may decode a frame of each stream to probe parameters that the header omits.
    decoder_options = {"max_pixels": str(min(max_pixels, 2**31 - 1))}
    try:
        with av.open(
            io.BytesIO(data), "r", container_options=container_options, options=decoder_options
        ) as container:
            stream = container.streams.best(modality)
            if stream is None or stream.codec_context is None:
                raise RequestError(
                    f"{field}: the file has no {modality} stream in a supported codec; send "
                    f"{FORMAT_NAMES[modality]}"
                )
            yield stream
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        logger.info("Could not decode %s: %r", field, error)
        raise RequestError(
            f"{field}: the {modality} is corrupt or in an unsupported format; send "
            f"{FORMAT_NAMES[modality]}"
        ) from None
