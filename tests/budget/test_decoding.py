"""Decoders reserve memory before they allocate it, and stop when their request is cancelled."""

import base64
import io
import struct

import pytest
from PIL import Image

from handlers.errors import RequestCancelledError, RequestError
from handlers.media import video
from handlers.settings import MIB
from tests.budget.helpers import create_scope
from tests.media.builders import encode_audio, encode_image, encode_video, load_item, make_tone


def make_webp_with_header_size(width, height):
    data = bytearray(encode_image(Image.new("RGBA", (8, 8)), "WEBP", lossless=True))
    offset = data.index(b"VP8L") + 9
    struct.pack_into("<I", data, offset, (width - 1) | (height - 1) << 14 | 1 << 28)
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_image_is_rejected_from_its_header():
    item = load_item("image", make_webp_with_header_size(12_000, 10_000), create_scope(1400 * MIB))
    assert item.is_large_image
    with pytest.raises(RequestError, match=r"^inputs: .*memory_budget_bytes"):
        item.decode_image()


@pytest.mark.parametrize("encode", [bytes, base64.b64encode, None])
def test_image_memory_is_held_only_while_it_is_referenced(encode):
    scope, data = create_scope(64 * MIB), encode_image(Image.new("RGBA", (500, 400)), "PNG")
    sources = {bytes: data, None: Image.open(io.BytesIO(data))}
    item = load_item("image", sources.get(encode, base64.b64encode(data).decode()), scope)
    content_bytes = {bytes: 0, None: 4 * 500 * 400}.get(encode, len(data))
    image = item.decode_image()
    assert scope.reserved_bytes >= content_bytes + 12 * 500 * 400
    del image
    assert scope.reserved_bytes == content_bytes
    del item
    assert scope.reserved_bytes == 0


def test_video_frames_are_rejected_from_the_header():
    data = encode_image(Image.new("P", (2000, 2000)), "GIF")
    clip = load_item("video", data, create_scope(64 * MIB)).open_video()
    with pytest.raises(RequestError, match="memory_budget_bytes"):
        next(clip.decode_frames([0]))


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
def test_probing_a_large_video_is_reserved_first(monkeypatch, format):
    monkeypatch.setattr(video, "MAX_PROBE_PIXELS", 100)
    data = encode_video(format)
    assert next(load_item("video", data).open_video().decode_frames([0])).size == (64, 48)
    with pytest.raises(RequestError, match="memory_budget_bytes"):
        load_item("video", data, create_scope(64 * MIB)).open_video()


def test_video_memory_is_released_after_decoding():
    scope = create_scope(MIB)
    frames = load_item("video", encode_video(), scope).open_video().sample_uniform_frames(4)
    next(frames)
    assert scope.reserved_bytes > 16 * 64 * 48
    assert len(list(frames)) == 3
    assert scope.reserved_bytes == 0


def test_cancellation_stops_a_video_between_skipped_frames(monkeypatch):
    scope, decoded, decode_packets = create_scope(MIB), [], video._FrameDecoder._decode_packets

    def cancel_at_third_frame(decoder):
        for frame in decode_packets(decoder):
            decoded.append(frame)
            if len(decoded) == 3:
                scope.cancel()
            yield frame

    monkeypatch.setattr(video._FrameDecoder, "_decode_packets", cancel_at_third_frame)
    clip = load_item("video", encode_video(g="600", sc_threshold="0"), scope).open_video()
    with pytest.raises(RequestCancelledError):
        next(clip.decode_frames([59]))
    assert len(decoded) == 3


def test_audio_is_counted_at_its_output_rate():
    scope = create_scope(16 * MIB)
    item = load_item("audio", encode_audio(make_tone(8000, 10), 8000), scope)
    samples = item.decode_audio(8000)
    assert scope.reserved_bytes > samples.nbytes
    del samples
    assert scope.reserved_bytes == 0
    with pytest.raises(RequestError, match="memory_budget_bytes"):
        item.decode_audio(48_000)
    scope.cancel()
    with pytest.raises(RequestCancelledError):
        item.decode_audio(8000)


def test_document_is_counted():
    item = load_item("document", bytes(MIB), create_scope(2 * MIB))
    with pytest.raises(RequestError, match="memory_budget_bytes"), item.open_text():
        pass
