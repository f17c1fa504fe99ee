"""Audio decoding to mono float32 samples at the encoder's sample rate."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from handlers.errors import RequestError
from handlers.media.container import MAX_PROBE_PIXELS, open_stream
from handlers.media.limits import make_limit_error
from handlers.request_scope import RequestScope, Reservation
from handlers.settings import Settings

MAX_SAMPLE_RATE = 192_000
SOURCE_BYTES_PER_SAMPLE = 9  # the float32 chunks, their concatenation and a boolean mask
OUTPUT_BYTES_PER_SAMPLE = 48  # includes the float64 spectrogram that a feature extractor computes
CHUNK_OVERHEAD_BYTES = 200


def decode_audio(
    data: bytes, sample_rate: int, field: str, settings: Settings, scope: RequestScope
) -> np.ndarray:
    reservation = scope.reserve(0, field)
    with open_stream(data, "audio", field, MAX_PROBE_PIXELS) as stream:
        samples, source_rate = _read_mono(stream, sample_rate, field, settings, reservation)
    if not np.isfinite(samples).all():
        raise RequestError(f"{field}: the audio contains NaN or infinity; send samples in [-1, 1]")
    samples = _resample(samples, source_rate, sample_rate)
    reservation.release_with(samples)
    return samples


def _resample(samples: np.ndarray, source_rate: int, sample_rate: int) -> np.ndarray:
    if source_rate == sample_rate:
        return samples

    import soxr

    # Match librosa, which the encoders were trained with: soxr HQ, output length rounded up.
    length = -(-len(samples) * sample_rate // source_rate)
    resampled = soxr.resample(samples, source_rate, sample_rate, quality="HQ")[:length]
    return np.pad(resampled, (0, length - len(resampled)))


def _read_mono(
    stream: Any, output_rate: int, field: str, settings: Settings, reservation: Reservation
) -> tuple[np.ndarray, int]:
    """Growing `reservation` before each frame also stops a cancelled request."""
    import av

    float_converter = av.AudioResampler(format="flt")  # preserves sample rate and channels
    chunks, num_samples, sample_rate = [], 0, 0
    # Count samples while decoding, because the header's duration may be missing or wrong.
    for frame in _decode_frames(stream):
        sample_rate = sample_rate or frame.sample_rate
        if not 0 < sample_rate <= MAX_SAMPLE_RATE:
            raise RequestError(
                f"{field}: the sample rate is {sample_rate} Hz; send at most {MAX_SAMPLE_RATE} Hz"
            )
        num_samples += frame.samples
        if num_samples > settings.max_audio_s * sample_rate:
            actual = f"at least {num_samples / sample_rate:.2f} seconds of audio"
            raise make_limit_error(field, actual, settings, "max_audio_s")
        output_bytes = OUTPUT_BYTES_PER_SAMPLE * frame.samples * output_rate // sample_rate
        source_bytes = SOURCE_BYTES_PER_SAMPLE * frame.samples + CHUNK_OVERHEAD_BYTES
        reservation.resize(reservation.num_bytes + source_bytes + output_bytes)
        for float_frame in float_converter.resample(frame):
            chunks.append(float_frame.to_ndarray().reshape(float_frame.samples, -1).mean(axis=1))
    if not chunks:
        raise RequestError(f"{field}: the audio has no samples; send a longer clip")
    return np.concatenate(chunks), sample_rate


def _decode_frames(stream: Any) -> Iterator[Any]:
    import av

    for packet in stream.container.demux(stream):
        # Skip invalid packets, as players do: MP3 padding, or a tag between concatenated files.
        with suppress(av.InvalidDataError):
            yield from packet.decode()
