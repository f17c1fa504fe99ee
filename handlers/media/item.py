"""Loaded media content, decoded on demand."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from handlers.errors import RequestError
from handlers.media.audio import decode_audio
from handlers.media.image import copy_image, decode_image, estimate_image_bytes
from handlers.media.source import MediaContext, MediaSource, Modality, read_content
from handlers.media.video import Video
from handlers.request_scope import RequestScope
from handlers.settings import MIB, Settings

# An image that takes this much memory to decode would delay small ones noticeably.
MIN_LARGE_IMAGE_BYTES = 160 * MIB
TEXT_BYTES_PER_BYTE = 4  # one character outside the BMP widens a whole string


@dataclass(frozen=True, eq=False, repr=False)
class MediaItem:
    """A decoded result holds a reservation in the request's scope while it is referenced."""

    modality: Modality
    field: str
    digest: str
    context: MediaContext
    num_reserved_bytes: int  # for the content, until this item is garbage collected
    _content: bytes | Image.Image
    _settings: Settings

    @property
    def scope(self) -> RequestScope:
        return self.context.scope

    @property
    def is_large_image(self) -> bool:
        return self.modality == "image" and self._image_decode_bytes >= MIN_LARGE_IMAGE_BYTES

    def decode_image(self) -> Image.Image:
        """Decode to RGB, with EXIF orientation applied and alpha composited over white."""
        reservation = self.scope.reserve(self._image_decode_bytes, self.field)
        if isinstance(self._content, Image.Image):
            image = self._content.copy()
        else:
            image = decode_image(self._content, self.field, self._settings)
        reservation.release_with(image)
        return image

    def open_video(self) -> Video:
        return Video(self._get_bytes(), self.field, self._settings, self.scope)

    def decode_audio(self, sample_rate: int) -> np.ndarray:
        """Decode to mono float32 samples at `sample_rate` Hz."""
        return decode_audio(self._get_bytes(), sample_rate, self.field, self._settings, self.scope)

    @contextmanager
    def open_text(self) -> Iterator[str]:
        with self.scope.reserve(TEXT_BYTES_PER_BYTE * len(self._get_bytes()), self.field):
            yield self._get_bytes().decode(errors="replace")

    @property
    def _image_decode_bytes(self) -> int:
        return estimate_image_bytes(self._content, self.field, self._settings)

    def _get_bytes(self) -> bytes:
        assert isinstance(self._content, bytes)
        return self._content


def load_media_item(source: MediaSource, settings: Settings) -> MediaItem:
    """Download or base64-decode the content of `source`, and compute its digest."""
    modality, data, field, scope = source.modality, source.data, source.field, source.context.scope
    scope.raise_if_cancelled()
    content: bytes | Image.Image
    if isinstance(data, Image.Image):
        if modality != "image":
            raise RequestError(
                f"{field}: expected {modality} as a string or bytes, not a PIL image"
            )
        reservation = scope.reserve(estimate_image_bytes(data, field, settings), field)
        content = copy_image(data, field, settings)
        digest = f"{content.width}x{content.height}-{hashlib.sha256(content.tobytes()).hexdigest()}"
        reservation.resize(4 * content.width * content.height)
    else:
        if modality == "document" and isinstance(data, str):
            reservation = scope.reserve(4 * len(data), field)
            content = data.encode(errors="replace")
            reservation.resize(len(content))
        else:
            content, reservation = read_content(source, settings)
        digest = hashlib.sha256(content).hexdigest()
    num_bytes = reservation.num_bytes
    item = MediaItem(modality, field, digest, source.context, num_bytes, content, settings)
    reservation.release_with(item)
    return item
