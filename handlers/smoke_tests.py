"""The smoke test type of `handlers verify`, and shared test inputs. Serving never imports it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw, ImageFont

Completion = dict[str, Any]
IMAGE_SIZE = (640, 400)
BUTTON_BOX = (400, 60, 600, 160)  # Off center, so that swapped or unscaled coordinates fail.


@dataclass(frozen=True)
class SmokeTest:
    name: str
    inputs: Any  # the request's `inputs`
    check: Callable[[Completion], bool]


def make_user_message(*parts: str | Image.Image | dict[str, str]) -> dict[str, Any]:
    content: list[Any] = []
    for part in parts:
        if isinstance(part, Image.Image):
            content.append({"type": "image", "image": part})
        else:
            content.append({"type": "text", "text": part} if isinstance(part, str) else part)
    return {"role": "user", "content": content}


def draw_button() -> Image.Image:
    """Draw a blue Submit button at `BUTTON_BOX`, for grounding tests."""
    image = Image.new("RGB", IMAGE_SIZE, "white")
    canvas = ImageDraw.Draw(image)
    canvas.rounded_rectangle(BUTTON_BOX, 12, "royalblue")
    canvas.text((500, 110), "Submit", "white", ImageFont.load_default(36), "mm")
    return image


def is_on_button(x: float, y: float) -> bool:
    left, top, right, bottom = BUTTON_BOX
    return left <= x <= right and top <= y <= bottom
