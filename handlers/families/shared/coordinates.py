"""Conversion of generated coordinates to pixels of the original image."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import cycle

Size = tuple[int, int]  # width, height


def to_pixels(
    values: Sequence[float],
    scale: int | Size,
    size: Size,
    rounding: Callable[[Fraction], int] = int,
) -> list[int]:
    """Map the finite `values` (x, y, x, y, ...) from the range 0 to `scale` onto `size`.

    Uses exact decimal arithmetic: in floating point, 0.29 of 100 pixels truncates to 28.
    """
    scales = (scale, scale) if isinstance(scale, int) else scale
    axes = cycle(zip(scales, size, strict=True))
    return [
        rounding(Fraction(str(value)) * pixels / extent)
        for value, (extent, pixels) in zip(values, axes, strict=False)
    ]
