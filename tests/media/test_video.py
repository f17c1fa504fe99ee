import io
from fractions import Fraction

import av
import numpy as np
import pytest

from handlers.errors import RequestError
from handlers.media import video as video_module
from tests.media.builders import NonSeekableBuffer, encode_audio, encode_video, load_item, make_tone

OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}
VIDEO_BUILDERS = {
    "mp4": lambda: encode_video(),
    "mp4 with a trimmed start": lambda: encode_video(first_pts=-5),
    "mp4 with open GOPs": lambda: encode_video(**OPEN_GOP),
    "mp4 with intra refresh": lambda: encode_video(**{"x264-params": "intra-refresh=1"}),
    "mkv": lambda: encode_video("matroska"),
    "non-seekable webm": lambda: encode_video("webm", "libvpx", file=NonSeekableBuffer()),
    "avi with open GOPs": lambda: encode_video("avi", **OPEN_GOP),
    "mjpeg avi": lambda: encode_video("avi", "mjpeg"),
    "transport stream": lambda: encode_video("mpegts", "mpeg2video", bf="2"),
    "gif": lambda: encode_video("gif", "gif"),
}


def decode_all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", VIDEO_BUILDERS)
def test_seeking_matches_sequential_decoding(name):
    data = VIDEO_BUILDERS[name]()
    expected = decode_all_frames(data)
    video = load_item("video", data).open_video()
    assert video.num_frames == len(expected)
    last = len(expected) - 1
    for indices in ([0, 0, 1], [11, 12, 13], [23], [3, 34, 35, 35, 50], [last], range(last + 1)):
        frames = list(video.decode_frames(indices))
        assert np.array_equal(np.stack(frames), [expected[i] for i in indices])


def test_decoding_starts_at_nearest_keyframe(monkeypatch):
    decoded, decode_packets = [], video_module._FrameDecoder._decode_packets

    def record_frames(self):
        for frame in decode_packets(self):
            decoded.append(frame)
            yield frame

    monkeypatch.setattr(video_module._FrameDecoder, "_decode_packets", record_frames)
    video = load_item("video", encode_video(num_frames=240, sc_threshold="0")).open_video()
    assert len(list(video.decode_frames([14, 230]))) == 2
    assert len(decoded) == 6  # 12 to 14, and 228 to 230


def test_recording_without_frame_count_or_duration_is_indexed():
    data = encode_video("webm", "libvpx", file=NonSeekableBuffer(), rate=25)
    with av.open(io.BytesIO(data)) as container:
        assert (container.streams.video[0].frames, container.duration) == (0, None)
    video = load_item("video", data).open_video()
    assert (video.num_frames, video.fps) == (60, 25)


def test_frame_rate_is_exact_despite_rounded_timestamps():
    video = load_item("video", encode_video("matroska", rate=Fraction(30000, 1001))).open_video()
    assert video.fps == pytest.approx(30000 / 1001, rel=1e-6)


def test_uniform_frames_are_segment_midpoints():
    data = encode_video()
    frames = list(load_item("video", data).open_video().sample_uniform_frames(6))
    assert np.array_equal(np.stack(frames), decode_all_frames(data)[5::10])


@pytest.mark.parametrize("num_frames", [1, 3])
def test_short_video_yields_each_frame_once(num_frames):
    video = load_item("video", encode_video(num_frames=num_frames)).open_video()
    assert len(list(video.sample_uniform_frames(8))) == num_frames
    assert video.fps == 30


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_display_rotation_is_applied(degrees):
    data = encode_video(rotation=degrees)
    stored = decode_all_frames(data)
    frames = load_item("video", data).open_video().decode_frames([0, 40])
    expected = [np.rot90(stored[i], degrees // 90) for i in (0, 40)]
    assert np.array_equal(np.stack(list(frames)), expected)


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("max_video_frames", 7), ("max_image_pixels", 64 * 48 - 1), ("max_video_pixels", 64 * 48 * 8)],
)
def test_limits_are_checked_before_decoding(setting, limit):
    with pytest.raises(RequestError, match=setting):
        load_item("video", encode_video(), **{setting: limit}).open_video().sample_uniform_frames(8)


@pytest.mark.parametrize(
    "make_data",
    [
        lambda: b"not a video" * 100,
        lambda: encode_video()[:600],
        lambda: encode_audio(make_tone(8000), 8000, "mp4", "aac"),
        lambda: encode_video("flv", "flv"),  # supported by FFmpeg, but not in `DEMUXERS`
    ],
)
def test_unsupported_data_is_rejected(make_data):
    with pytest.raises(RequestError, match=r"^inputs: .*send MP4"):
        load_item("video", make_data()).open_video()


def test_playlist_cannot_open_local_file(tmp_path, monkeypatch):
    (tmp_path / "clip.mkv").write_bytes(encode_video("matroska"))
    monkeypatch.chdir(tmp_path)
    playlist = b"ffconcat version 1.0\nfile clip.mkv\n"
    assert len(decode_all_frames(playlist)) == 60  # unrestricted FFmpeg opens the file
    with pytest.raises(RequestError, match="format"):
        load_item("video", playlist).open_video()
