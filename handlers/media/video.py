"""Random access to video frames, decoding only from the keyframe before each one."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from PIL import Image

from handlers.errors import RequestError
from handlers.media.container import MAX_PROBE_PIXELS, open_stream
from handlers.media.image import IMAGE_BYTES_PER_PIXEL, validate_image_size
from handlers.media.limits import make_limit_error
from handlers.request_scope import RequestScope, Reservation
from handlers.settings import Settings

MAX_PACKETS = 2_000_000  # 18 hours at 30 fps
INDEX_BYTES_PER_PACKET = 256
PACKETS_PER_RESERVATION = 1024
PROBE_BYTES_PER_PIXEL = 12
MAX_DECODER_BUFFERS = 18  # H.264 and HEVC keep up to 16 reference frames


@dataclass(frozen=True, slots=True)
class _Keyframe:
    packet_index: int  # in decode order
    frame_index: int  # in presentation order
    pts: int


class Video:
    """A video whose packets are indexed, without decoding, on construction.

    Headers are not trusted: browser recordings have no frame count, frame rate or seek table.
    """

    def __init__(self, data: bytes, field: str, settings: Settings, scope: RequestScope) -> None:
        self._data, self._field, self._settings, self._scope = data, field, settings, scope
        index_reservation = scope.reserve(0, field)
        index_reservation.release_with(self)
        with self._probe_stream() as stream:
            timestamps, self._keyframes = _index_packets(stream, field, index_reservation)
            self._size = stream.codec_context.width, stream.codec_context.height
            validate_image_size(*self._size, field, settings)
            self.fps = _estimate_frame_rate(stream, timestamps)
            if stream.container.format.name == "avi" and stream.codec_context.has_b_frames:
                del self._keyframes[1:]  # AVI has no timestamps for reordered frames
        self.num_frames = len(timestamps)

    def sample_uniform_frames(self, num_frames: int) -> Iterator[Image.Image]:
        """Decode the middle frames of `num_frames` equal segments, or all if there are fewer."""
        count = min(num_frames, self.num_frames)
        return self.decode_frames(
            (2 * i + 1) * self.num_frames // (2 * count) for i in range(count)
        )

    def decode_frames(self, indices: Iterable[int]) -> Iterator[Image.Image]:
        """Decode equally sized RGB frames with rotation applied. `indices` is non-decreasing."""
        frame_indices, settings = list(indices), self._settings
        assert frame_indices == sorted(frame_indices)
        assert all(0 <= i < self.num_frames for i in frame_indices)
        if len(frame_indices) > settings.max_video_frames:
            actual = f"{len(frame_indices):,} frames requested"
            raise make_limit_error(self._field, actual, settings, "max_video_frames")
        num_decoded = sum(
            index - max(previous, self._find_keyframe(index).frame_index - 1)
            for previous, index in pairwise([-1, *frame_indices])
        )
        num_pixels = num_decoded * self._size[0] * self._size[1]
        if num_pixels > settings.max_video_pixels:
            actual = f"the requested frames require decoding {num_pixels:,} pixels"
            raise make_limit_error(self._field, actual, settings, "max_video_pixels")
        return self._decode_frames(frame_indices)

    def _find_keyframe(self, index: int) -> _Keyframe:
        index_after = bisect_right(
            self._keyframes, index, key=lambda keyframe: keyframe.frame_index
        )
        return self._keyframes[max(index_after - 1, 0)]

    @contextmanager
    def _probe_stream(self) -> Iterator[Any]:
        """Open the stream. Memory is reserved before FFmpeg may decode a very large frame."""
        max_pixels = self._settings.max_image_pixels
        small_pixels = min(MAX_PROBE_PIXELS, max_pixels)
        with open_stream(self._data, "video", self._field, small_pixels) as stream:
            num_pixels = stream.codec_context.width * stream.codec_context.height
            if 0 < num_pixels <= small_pixels:
                yield stream
                return
        # FFmpeg may report a size above its limit as 0.
        with (
            self._scope.reserve(PROBE_BYTES_PER_PIXEL * max_pixels, self._field),
            open_stream(self._data, "video", self._field, max_pixels) as stream,
        ):
            yield stream

    def _decode_frames(self, frame_indices: list[int]) -> Iterator[Image.Image]:
        width, height = self._size
        output_bytes = 2 * IMAGE_BYTES_PER_PIXEL * width * height  # this frame and the previous one
        # The resolution may change mid-stream; bound it so that the pixel limits still apply.
        max_pixels = min(max(4 * width * height, 1920 * 1088), self._settings.max_image_pixels)
        with (
            self._scope.reserve(output_bytes, self._field) as reservation,
            open_stream(self._data, "video", self._field, max_pixels) as stream,
            ExitStack() as stack,
        ):
            num_buffers = min(self.num_frames + 1, MAX_DECODER_BUFFERS)

            def reserve_buffers(frame: Any) -> None:
                """`frame` is a decoded frame, or the codec context that describes the first."""
                self._scope.raise_if_cancelled()
                num_bits = frame.format.padded_bits_per_pixel if frame.format else 32
                num_bytes = output_bytes + num_buffers * frame.width * frame.height * num_bits // 8
                reservation.resize(max(num_bytes, reservation.num_bytes))

            reserve_buffers(stream.codec_context)
            decoder = _FrameDecoder(stream, self._keyframes[0], max_pixels, reserve_buffers)
            stack.callback(decoder.close)
            for num_yielded, index in enumerate(frame_indices):
                self._scope.raise_if_cancelled()
                if not decoder.seek_to_keyframe(self._find_keyframe(index)):
                    del self._keyframes[1:]
                    yield from self.decode_frames(frame_indices[num_yielded:])
                    return
                frame = decoder.read_frame(index)
                if frame is None:
                    raise RequestError(
                        f"{self._field}: no frame could be decoded; send the complete file"
                    )
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
                yield Image.fromarray(pixels).rotate(frame.rotation, expand=True)


class _FrameDecoder:
    """A forward-only decoder. It seeks by skipping packets, so it needs no container index."""

    def __init__(
        self,
        stream: Any,
        first_keyframe: _Keyframe,
        max_pixels: int,
        on_frame: Callable[[Any], None],
    ) -> None:
        self._codec, self._on_frame = stream.codec_context, on_frame
        self._codec.options = {"max_pixels": str(min(max_pixels, 2**31 - 1))}
        self._packets = _iter_packets(stream)
        self._num_packets = 0  # consumed from the stream so far
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None  # the last decoded frame, at index `_index`
        self._index = -1
        self._start_decoding(first_keyframe)

    def seek_to_keyframe(self, keyframe: _Keyframe) -> bool:
        """Seek to `keyframe`. Return False if decoding cannot start there (intra refresh)."""
        if keyframe.packet_index <= self._num_packets:
            return True
        self._start_decoding(keyframe)
        frame = self.read_frame(keyframe.frame_index)
        return frame is not None and frame.pts == keyframe.pts

    def read_frame(self, index: int) -> Any:
        """Return the frame at `index`, or the last one if there are fewer frames than packets."""
        for frame in islice(self._frames, index - self._index):
            self._on_frame(frame)
            self._frame, self._index = frame, self._index + 1
        return self._frame

    def close(self) -> None:
        """Free the frame buffers now. The `_frames` generator forms a reference cycle."""
        self._frames, self._frame = iter(()), None

    def _start_decoding(self, keyframe: _Keyframe) -> None:
        for _ in islice(self._packets, keyframe.packet_index - self._num_packets):
            self._num_packets += 1
        self._codec.flush_buffers()
        self._frames = self._decode_packets()
        self._index = keyframe.frame_index - 1

    def _decode_packets(self) -> Iterator[Any]:
        for packet in self._packets:
            self._num_packets += 1
            yield from self._codec.decode(packet)
        yield from self._codec.decode(None)


def _iter_packets(stream: Any) -> Iterator[Any]:
    return (packet for packet in stream.container.demux(stream) if packet.size)


def _index_packets(
    stream: Any, field: str, reservation: Reservation
) -> tuple[list[int], list[_Keyframe]]:
    """Return the sorted timestamps of the displayable frames, and the keyframes."""
    timestamps: list[int] = []
    keyframes: list[tuple[int, int]] = []
    pts = -1
    for packet_index, packet in enumerate(_iter_packets(stream)):
        if packet_index == MAX_PACKETS:
            raise RequestError(
                f"{field}: the video has more than {MAX_PACKETS:,} frames; send a shorter video"
            )
        if packet_index % PACKETS_PER_RESERVATION == 0:  # also stops a cancelled request
            reservation.resize((packet_index + PACKETS_PER_RESERVATION) * INDEX_BYTES_PER_PACKET)
        pts = pts + (packet.duration or 1) if packet.pts is None else packet.pts
        if packet.is_keyframe and (not keyframes or pts > keyframes[-1][1]):
            keyframes.append((packet_index, pts))
        # Packets before the start of a trimmed video are flagged as discarded.
        if keyframes and pts >= keyframes[0][1] and not packet.is_discard:
            timestamps.append(pts)
    if not timestamps:
        raise RequestError(f"{field}: the video has no frames; send the complete file")
    timestamps.sort()
    return timestamps, [
        _Keyframe(packet_index, bisect_left(timestamps, pts), pts)
        for packet_index, pts in keyframes
    ]


def _estimate_frame_rate(stream: Any, timestamps: list[int]) -> float:
    """Return the header's frame rate if the timestamps, which may be rounded, agree within 2%."""
    declared_fps = float(stream.average_rate or 0)
    span_s = float((timestamps[-1] - timestamps[0]) * (stream.time_base or 0))
    if span_s <= 0:
        return declared_fps or 1.0
    measured_fps = (len(timestamps) - 1) / span_s
    return declared_fps if abs(declared_fps - measured_fps) < 0.02 * measured_fps else measured_fps
