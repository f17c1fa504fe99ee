"""Loading, validation and decoding of images, video and audio from URLs, base64 or bytes."""

from handlers.media.item import MediaItem, load_media_item
from handlers.media.source import (
    MediaContext,
    MediaSource,
    Modality,
    is_encoded_image,
    prefetch_urls,
)
from handlers.media.video import Video

__all__ = [
    "MediaContext",
    "MediaItem",
    "MediaSource",
    "Modality",
    "Video",
    "is_encoded_image",
    "load_media_item",
    "prefetch_urls",
]
