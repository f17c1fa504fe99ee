"""Image decoding to 8-bit RGB, with EXIF orientation and transparency applied."""

import io
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
from PIL import Image, ImageOps

from handlers.errors import RequestError
from handlers.media.limits import make_limit_error
from handlers.settings import Settings

logger = logging.getLogger(__name__)

FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")
FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF"
# The JPEG limit. Each row has a memory overhead regardless of the image width.
MAX_SIDE = 65_535
MAX_JPEG_SCANS = 256  # typical encoders write about 10; each is a pass over all pixels
# Pillow stores 4 bytes per pixel. Rotation, conversion and resizing hold about three copies.
IMAGE_BYTES_PER_PIXEL = 14
# The buffers that these decoders hold in addition.
DECODER_BYTES_PER_PIXEL = {"WEBP": 4, "AVIF": 4, "HEIF": 4}

# A client's PIL image may be lazily loaded from its file and shared by concurrent requests.
_copy_lock = threading.Lock()


def estimate_image_bytes(data: bytes | Image.Image, field: str, settings: Settings) -> int:
    """Return the peak memory of decoding and preprocessing an image, from its header."""
    image = data if isinstance(data, Image.Image) else _open_image(data, field, settings)
    validate_image_size(*image.size, field, settings)
    bytes_per_pixel = DECODER_BYTES_PER_PIXEL.get(image.format or "", 0) + IMAGE_BYTES_PER_PIXEL
    # Some decoders copy the file.
    return image.width * image.height * bytes_per_pixel + (
        len(data) if isinstance(data, bytes) else 0
    )


def decode_image(data: bytes, field: str, settings: Settings) -> Image.Image:
    image = _open_image(data, field, settings)
    with _translate_decode_errors(field, settings):
        if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
            raise RequestError(
                f"{field}: the JPEG has more than {MAX_JPEG_SCANS} scans; re-encode it"
            )
        image.load()
        return _normalize_to_rgb(image)


def copy_image(image: Image.Image, field: str, settings: Settings) -> Image.Image:
    """Return a normalized RGB copy of a PIL image passed in-process."""
    with _translate_decode_errors(field, settings):
        with _copy_lock:
            image = image.copy()
        return _normalize_to_rgb(image)


def _open_image(data: bytes, field: str, settings: Settings) -> Image.Image:
    """Read and validate only the header."""
    formats = _register_heif_formats() if data[4:8] == b"ftyp" else FORMATS
    with _translate_decode_errors(field, settings):
        image = Image.open(io.BytesIO(data), formats=formats)
    validate_image_size(*image.size, field, settings)
    return image


def validate_image_size(width: int, height: int, field: str, settings: Settings) -> None:
    if width * height > settings.max_image_pixels:
        actual = f"{width}x{height} is {width * height:,} pixels"
        raise make_limit_error(field, actual, settings, "max_image_pixels")
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise RequestError(
            f"{field}: the image is {width}x{height}; send 1 to {MAX_SIDE:,} pixels per side"
        )


@cache
def _register_heif_formats() -> tuple[str, ...]:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    Image.init()
    return tuple(name for name in ("AVIF", "HEIF") if name in Image.OPEN)  # AVIF: Pillow 11.3


@contextmanager
def _translate_decode_errors(field: str, settings: Settings) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:  # Pillow's limit, raised before the size is available
        actual = f"over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
        raise make_limit_error(field, actual, settings, "max_image_pixels") from None
    except Image.UnidentifiedImageError:
        raise RequestError(
            f"{field}: the data is not an image in a supported format; send {FORMAT_NAMES}"
        ) from None
    except Exception as error:  # Pillow raises many exception types on corrupt files
        logger.info("Could not decode %s: %r", field, error)
        raise RequestError(
            f"{field}: the image is corrupt or truncated; send the complete file"
        ) from None


def _normalize_to_rgb(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # corrupt EXIF data does not affect the pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")
