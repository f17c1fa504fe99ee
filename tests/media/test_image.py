import base64
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from handlers.errors import RequestError
from handlers.media import is_encoded_image
from tests.media.builders import encode_image, load_item

ORIENTATION = 0x0112
RED = Image.new("RGB", (32, 16), (200, 0, 0))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 20, 3), np.uint8))


def encode_heic(image, **options):
    file = io.BytesIO()
    pillow_heif.encode("RGB", image.size, image.tobytes(), file, **options)
    return file.getvalue()


def load_as_bytes_and_pil(data):
    """Load `data` both as request bytes and as a PIL image passed in-process."""
    return [
        load_item("image", source).decode_image() for source in (data, Image.open(io.BytesIO(data)))
    ]


def make_png_with_header_size(width, height):
    data = encode_image(RED, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_each_supported_format_is_decoded_and_detected(format):
    data = encode_heic(RED) if format == "HEIC" else encode_image(RED, format)
    image = load_item("image", data).decode_image()
    assert (image.mode, image.size) == ("RGB", (32, 16))
    assert image.getpixel((5, 5)) == pytest.approx((200, 0, 0), abs=4)
    assert is_encoded_image(base64.b64encode(data).decode())


@pytest.mark.parametrize("format", ["PPM", "EPS", "ICO", "PCX"])
def test_unsupported_formats_are_rejected(format):
    with pytest.raises(RequestError, match="not an image in a supported format; send JPEG"):
        load_item("image", encode_image(RED, format)).decode_image()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(format):
    stored = Image.new("L", (4, 2))
    stored.paste(255, (0, 0, 2, 2))  # the left half, which becomes the top half
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    for image in load_as_bytes_and_pil(encode_image(stored, format, exif=exif)):
        assert image.size == (2, 4)
        assert image.getpixel((0, 0))[0] > 200 > 50 > image.getpixel((0, 3))[0]


def test_heic_orientation_is_applied():
    photo = Image.new("RGB", (128, 64))
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    assert load_item("image", encode_heic(photo, exif=exif.tobytes())).decode_image().size == (
        64,
        128,
    )


def test_corrupt_exif_is_ignored():
    assert load_item(
        "image", encode_image(RED, "PNG", exif=b"Exif\0\0junk")
    ).decode_image().size == (
        32,
        16,
    )


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, 255),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 128)), {}, 127),
        (Image.new("LA", (2, 2), (0, 0)), {}, 255),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, 255),
        (Image.new("RGB", (2, 2)), {"transparency": (0, 0, 0)}, 255),
        (Image.new("I;16", (2, 2), 32768), {}, 128),
        (Image.new("1", (1, 1), 1), {}, 255),
    ],
)
def test_transparency_and_bit_depth_are_normalized(image, options, expected):
    for decoded in load_as_bytes_and_pil(encode_image(image, "PNG", **options)):
        assert decoded.getpixel((0, 0)) == (expected,) * 3


def test_cmyk_jpeg_is_converted_to_rgb():
    image = load_item("image", encode_image(RED.convert("CMYK"), "JPEG")).decode_image()
    assert image.getpixel((0, 0)) == pytest.approx((200, 0, 0), abs=2)


def test_multi_megabyte_jpeg_is_decoded():
    pixels = np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), np.uint8)
    data = encode_image(Image.fromarray(pixels), "JPEG", quality=100)
    assert len(data) > 3_000_000
    assert load_item("image", base64.b64encode(data).decode()).decode_image().size == (1600, 1200)


@pytest.mark.parametrize(
    "to_string",
    [
        lambda data: base64.b64encode(data).decode(),
        lambda data: base64.encodebytes(data).decode(),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: "data:image/jpeg;charset=utf-8;base64," + base64.b64encode(data).decode(),
        lambda data: "data:application/octet-stream;base64," + base64.b64encode(data).decode(),
    ],
)
def test_base64_variants_give_the_same_digest_and_pixels(to_string):
    data = encode_image(NOISE, "PNG")
    assert is_encoded_image(to_string(data))
    item = load_item("image", to_string(data))
    assert item.digest == load_item("image", data).digest
    assert item.decode_image().tobytes() == NOISE.tobytes()


@pytest.mark.parametrize(
    "text",
    [
        "Hello",
        "a" * 400,
        base64.b64encode(b"BMW makes cars, and this is no bitmap.").decode(),
        base64.b64encode(encode_image(RED, "PNG")).decode() + " is base64 of what?",
        "data:text/plain;base64," + base64.b64encode(b"Plain words. " * 9).decode(),
    ],
)
def test_prompt_is_not_detected_as_image(text):
    assert not is_encoded_image(text)


@pytest.mark.parametrize("to_string", [str, lambda path: path.as_uri()])
def test_server_file_path_is_rejected(tmp_path, to_string):
    RED.save(path := tmp_path / "red.png")
    with pytest.raises(RequestError, match="never read") as exc_info:
        load_item("image", to_string(path))
    assert "red.png" not in str(exc_info.value)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_truncated_file_is_rejected(format):
    with pytest.raises(RequestError, match=r"^inputs: .*corrupt"):
        load_item("image", encode_image(NOISE, format)[:700]).decode_image()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_pixel_limit_is_checked_from_header(side):
    with pytest.raises(RequestError, match="max_image_pixels"):
        load_item("image", make_png_with_header_size(side, side)).decode_image()


def test_oversized_side_is_rejected():
    with pytest.raises(RequestError, match="65,535 pixels per side"):
        load_item("image", make_png_with_header_size(1, 70_000)).decode_image()


def test_jpeg_with_too_many_scans_is_rejected():
    data = encode_image(RED, "JPEG", progressive=True)
    assert load_item("image", data).decode_image().size == RED.size
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(RequestError, match="256 scans"):
        load_item("image", data[:-2] + last_scan * 300 + data[-2:]).decode_image()


def test_limits_are_inclusive():
    data = encode_image(RED, "PNG")
    assert load_item("image", data, max_image_pixels=512, max_media_bytes=len(data)).decode_image()
    with pytest.raises(RequestError, match="max_image_pixels"):
        load_item("image", RED, max_image_pixels=511)
    with pytest.raises(RequestError, match="max_media_bytes"):
        load_item("image", data, max_media_bytes=len(data) - 1)


def test_different_pil_images_have_different_digests():
    first, second = Image.new("P", (2, 3)), Image.new("P", (2, 3))
    second.putpalette([255, 0, 0])
    images = [first, second, Image.new("P", (3, 2))]
    assert len({load_item("image", image).digest for image in images}) == 3


def test_pil_image_is_copied_and_not_mutated():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    image = Image.open(io.BytesIO(encode_image(RED, "PNG", exif=exif)))
    with ThreadPoolExecutor(4) as pool:
        items = list(pool.map(lambda _: load_item("image", image), range(8)))
    assert (image.size, image.getexif()[ORIENTATION]) == ((32, 16), 6)
    image.paste(0, (0, 0, 32, 16))
    assert {item.decode_image().getpixel((0, 31)) for item in items} == {(200, 0, 0)}


def test_document_url_is_literal_text():
    with load_item("document", "https://host.invalid/é").open_text() as text:
        assert text == "https://host.invalid/é"
