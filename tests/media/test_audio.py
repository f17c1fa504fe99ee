import numpy as np
import pytest
import soxr

from handlers.errors import RequestError
from tests.media.builders import encode_audio, encode_video, load_item, make_tone


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_s16le", 22050),
        ("wav", "pcm_s24le", 96000),
        ("mp3", "libmp3lame", 44100),
        ("flac", "flac", 16000),
        ("ogg", "libopus", 48000),
        ("ipod", "aac", 44100),
        ("webm", "libopus", 48000),
    ],
)
def test_each_format_preserves_pitch_amplitude_and_length(format, codec, rate):
    samples = load_item("audio", encode_audio(make_tone(rate), rate, format, codec)).decode_audio(
        16000
    )
    assert samples.dtype == np.float32
    assert 8000 <= len(samples) <= 8400  # a lossy codec pads its last block
    middle = samples[2000:6000]
    assert np.abs(np.fft.rfft(middle)).argmax() * 4 == 440
    assert middle.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.06)


@pytest.mark.parametrize("num_channels", [2, 8])
def test_channels_are_averaged(num_channels):
    channels = np.random.default_rng(0).uniform(-1, 1, (4000, num_channels)).astype("f4")
    samples = load_item("audio", encode_audio(channels, 16000)).decode_audio(16000)
    assert np.array_equal(samples, channels.mean(axis=1))


def test_resampling_uses_soxr_hq_and_rounds_length_up():
    original = make_tone(22050)[:1001]  # 726.3 samples at 16 kHz
    samples = load_item("audio", encode_audio(original, 22050)).decode_audio(16000)
    assert len(samples) == 727
    assert np.array_equal(samples[:726], soxr.resample(original, 22050, 16000, "HQ"))


def test_padded_and_concatenated_mp3_is_decoded():
    data = encode_audio(make_tone(16000), 16000, "mp3", "libmp3lame")
    baseline = load_item("audio", data).decode_audio(16000)
    assert np.array_equal(
        load_item("audio", data + bytes(3000)).decode_audio(16000)[: len(baseline)], baseline
    )
    assert len(load_item("audio", data * 2).decode_audio(16000)) >= 16000


def test_non_utf8_tag_does_not_affect_samples():
    data = encode_audio(make_tone(16000), 16000)
    assert b"Lavf" in data  # the encoder's tag
    samples = load_item("audio", data.replace(b"Lavf", "Café".encode("latin-1"), 1)).decode_audio(
        16000
    )
    assert np.array_equal(samples, make_tone(16000))


def test_duration_limit_applies_to_highly_compressed_silence():
    data = encode_audio(np.zeros(8000 * 20, "f4"), 8000, "flac", "flac")
    assert len(load_item("audio", data, max_audio_s=20).decode_audio(8000)) == 8000 * 20
    with pytest.raises(RequestError, match=r"at least 2\.\d+ seconds.*max_audio_s"):
        load_item("audio", data, max_audio_s=2).decode_audio(8000)


@pytest.mark.parametrize(
    ("make_data", "cause"),
    [
        (lambda: b"not a sound" * 100, "send WAV"),
        (lambda: encode_video(), "no audio"),
        (lambda: encode_audio(make_tone(8000), 8000, "aiff", "pcm_s16be"), "send WAV"),
        (
            lambda: encode_audio(make_tone(8000), 8000, "wav", "pcm_s16le")[:78],
            "no samples|corrupt",
        ),
        (lambda: encode_audio(np.full(100, np.nan, "f4"), 8000), "NaN"),
        (lambda: encode_audio(make_tone(8000), 2_000_000), "2000000 Hz"),
    ],
)
def test_invalid_audio_is_rejected(make_data, cause):
    with pytest.raises(RequestError, match=cause):
        load_item("audio", make_data()).decode_audio(16000)
