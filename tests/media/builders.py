"""Builders for small in-memory media files."""

import io
from fractions import Fraction

import av
import numpy as np

from handlers.media import MediaContext, MediaSource, load_media_item
from handlers.settings import Settings


def load_item(modality, data, scope=None, **settings):
    context = MediaContext(scope) if scope else MediaContext()
    return load_media_item(MediaSource(modality, data, "inputs", context), Settings(**settings))


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


class NonSeekableBuffer(io.BytesIO):
    """A non-seekable output: as in a browser recording, the muxer writes no duration or index."""

    def seekable(self):
        return False


def encode_video(format="mp4", codec="libx264", *, num_frames=60, rate=30, file=None, **options):
    """Encode a 64x48 video in which a white bar moves one pixel per frame."""
    file = file or io.BytesIO()
    rotation, first_pts = options.pop("rotation", 0), options.pop("first_pts", 0)
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=Fraction(rate), options={"g": "12"} | options)
        stream.cctx.width, stream.cctx.height = 64, 48
        stream.cctx.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(num_frames):
            pixels = np.zeros((48, 64, 3), np.uint8)
            pixels[:16, index % 60 : index % 60 + 4] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = first_pts + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def make_tone(rate, duration_s=0.5):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * duration_s)) / rate)).astype("f4")


def encode_audio(samples, rate, format="wav", codec="pcm_f32le"):
    """Encode `samples`, of shape (time,) or (time, channels)."""
    samples = samples.reshape(len(samples), -1)
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples.shape[1]]
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
