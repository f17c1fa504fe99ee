"""Qwen2-VL's "smart resize", which selects the encoder's input size for an image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from handlers.errors import RequestError
from handlers.families.shared.coordinates import Size
from handlers.families.shared.moonshot import ImageShapeError

MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class PixelRange:
    min_pixels: int = 4 * 28**2
    max_pixels: int = 16_384 * 28**2

    @classmethod
    def from_config(cls, preprocessor: Mapping[str, Any]) -> Self:
        size = preprocessor.get("size") or {}  # newer transformers saves both limits here
        return cls(
            preprocessor.get("min_pixels") or size.get("shortest_edge") or cls.min_pixels,
            preprocessor.get("max_pixels") or size.get("longest_edge") or cls.max_pixels,
        )

    def apply_overrides(self, min_pixels: int | None, max_pixels: int | None) -> Self:
        """Return a request's range. Encoder memory is reserved only up to `self.max_pixels`."""
        max_pixels = max_pixels or self.max_pixels
        if max_pixels > self.max_pixels:
            raise RequestError(
                f"max_pixels: {max_pixels} exceeds the checkpoint's limit of {self.max_pixels}; "
                "lower it or omit it"
            )
        min_pixels = min_pixels or min(self.min_pixels, max_pixels)
        if min_pixels > max_pixels:
            raise RequestError(
                f"min_pixels: {min_pixels} exceeds max_pixels={max_pixels}; lower it or omit it"
            )
        return type(self)(min_pixels, max_pixels)


def smart_resize(size: Size, factor: int, pixel_range: PixelRange) -> Size:
    """Round `size` to multiples of `factor`, scaling it if its area is outside `pixel_range`."""
    width, height = size
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise ImageShapeError(
            f"the image is {width}x{height}, but its longer side may be at most "
            f"{MAX_ASPECT_RATIO} times its shorter side; crop or pad it"
        )
    columns, rows = (round(side / factor) for side in size)
    area = columns * rows * factor**2
    if area > pixel_range.max_pixels:
        scale = math.sqrt(width * height / pixel_range.max_pixels)
        columns, rows = (max(1, math.floor(side / scale / factor)) for side in size)
    elif area < pixel_range.min_pixels:
        scale = math.sqrt(pixel_range.min_pixels / (width * height))
        columns, rows = (math.ceil(side * scale / factor) for side in size)
    return columns * factor, rows * factor
