"""Annotation of an input image with a completion's boxes, points and click positions."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from handlers.cli.console import CommandError, console
from handlers.media import MediaSource, load_media_item
from handlers.settings import Settings

COLORS = ("#e6194b", "#0057d9", "#00873e", "#911eb4", "#d45500", "#007a80")


def validate_output_path(path: Path) -> None:
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise CommandError(
            f"--draw: the extension of {path} is not a writable image format; use .png or .jpg"
        )
    if not path.parent.is_dir():
        raise CommandError(f"--draw: directory {path.parent} does not exist")


def save_annotated_image(
    image_url: str, completion: Mapping[str, Any], output_path: Path, settings: Settings
) -> None:
    # Use the handler's decoder: coordinates refer to the image after EXIF rotation.
    image = load_media_item(MediaSource("image", image_url, "--image"), settings).decode_image()
    shapes = list(_iter_shapes(completion))
    canvas = ImageDraw.Draw(image)
    for (label, coordinates), color in zip(shapes, cycle(COLORS)):
        _draw_shape(canvas, image.size, label, coordinates, color)
    image.save(output_path)
    note = "" if shapes else ", but the completion has no boxes or points"
    console.print(f"Saved {output_path}{note}")


def _iter_shapes(completion: Mapping[str, Any]) -> Iterator[tuple[str, Sequence[float]]]:
    """Yield a label with (x, y) for each point or action, or (x1, y1, x2, y2) for each box."""
    for field, key in (("boxes", "box"), ("points", "point")):
        for shape in completion.get(field, ()):
            yield str(shape.get("label") or shape.get("mark", "")), shape[key]
    for action in completion.get("actions", ()):
        point = [action["arguments"].get(axis) for axis in "xy"]
        if all(isinstance(value, int | float) for value in point):
            yield action["name"], point


def _draw_shape(
    canvas: ImageDraw.ImageDraw,
    image_size: tuple[int, int],
    label: str,
    coordinates: Sequence[float],
    color: str,
) -> None:
    line_width = max(2, max(image_size) // 300)
    xs, ys = coordinates[::2], coordinates[1::2]
    radius = 3 * line_width if len(xs) == 1 else 0
    bounds = (min(xs) - radius, min(ys) - radius, max(xs) + radius, max(ys) + radius)
    if radius:
        canvas.ellipse(bounds, fill=color, outline="white", width=line_width // 2)
    else:
        canvas.rectangle(bounds, outline=color, width=line_width)
    if label:
        font = ImageFont.load_default(7 * line_width)
        _, _, text_width, text_height = canvas.textbbox((0, 0), label, font)
        left = max(0, min(bounds[0], image_size[0] - text_width))
        top = max(0, bounds[1] - text_height - line_width)
        canvas.rectangle((left, top, left + text_width, top + text_height + line_width), fill=color)
        canvas.text((left, top), label, fill="white", font=font)
