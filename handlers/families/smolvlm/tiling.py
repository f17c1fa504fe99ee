"""Idefics3 image splitting: a grid of square tiles, followed by a downscaled global image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from PIL import Image

from handlers.families.shared.coordinates import Size
from handlers.models.vision.pixels import to_tensor

MAX_EDGE = 4096


class ImageTiles(NamedTuple):
    pixels: torch.Tensor  # uint8 (tiles, tile_edge, tile_edge, 3); the global image is last
    num_rows: int  # the grid of the other tiles; 0 x 0 if the image is not split
    num_columns: int


@dataclass(frozen=True)
class Tiler:
    """Follows the reference processor's resizes exactly: each one rounds, so none is redundant."""

    longest_edge: int | None
    tile_edge: int
    do_image_splitting: bool
    resample: int

    @classmethod
    def from_config(cls, preprocessor: Mapping[str, Any]) -> Self:
        longest_edge = preprocessor.get("size", {}).get("longest_edge", 4 * 364)
        return cls(
            min(longest_edge, MAX_EDGE) if preprocessor.get("do_resize", True) else None,
            preprocessor.get("max_image_size", {}).get("longest_edge", 364),
            preprocessor.get("do_image_splitting", True),
            preprocessor.get("resample", Image.Resampling.LANCZOS),
        )

    def tile_image(self, image: Image.Image, do_image_splitting: bool) -> ImageTiles:
        edge = self.tile_edge
        if self.longest_edge:
            image = image.resize(_scale_size(image.size, self.longest_edge, 2), self.resample)
        if do_image_splitting:
            size = _scale_size(image.size, _round_up(min(max(image.size), MAX_EDGE), edge), edge)
            image = image.resize((max(size[0], edge), max(size[1], edge)), self.resample)
        global_image = to_tensor(image.resize((edge, edge), self.resample))[None]
        if not do_image_splitting or image.size == (edge, edge):
            return ImageTiles(global_image, 0, 0)
        num_rows, num_columns = image.height // edge, image.width // edge
        tiles = to_tensor(image).view(num_rows, edge, num_columns, edge, 3).transpose(1, 2)
        return ImageTiles(torch.cat([tiles.flatten(0, 1), global_image]), num_rows, num_columns)


def _scale_size(size: Size, longest_edge: int, multiple: int) -> Size:
    """Scale the longer edge of `size` to `longest_edge`; round the other up to `multiple`."""
    width, height = size
    if width >= height:
        return longest_edge, max(_round_up(int(longest_edge / (width / height)), multiple), 1)
    return max(_round_up(int(longest_edge * (width / height)), multiple), 1), longest_edge


def _round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
