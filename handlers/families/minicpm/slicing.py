"""Splits an image into slices: an overview and, for a large image, a grid of tiles."""

import math
from dataclasses import dataclass

import torch
from PIL import Image

from handlers.families.shared.coordinates import Size
from handlers.models.vision.pixels import to_tensor

Grid = tuple[int, int]  # columns, rows
EMPTY_GRID = (0, 0)


@dataclass(frozen=True)
class SlicedImage:
    slices: list[torch.Tensor]  # uint8 (height, width, 3): the overview, then tiles row by row
    grid: Grid
    original_size: Size


@dataclass(frozen=True)
class ImageSlicer:
    resolution: int  # a slice has about `resolution**2` pixels
    patch_size: int

    def slice_image(self, image: Image.Image, max_tiles: int) -> SlicedImage:
        slices = [_resize_bicubic(image, self.compute_slice_size(*image.size))]
        columns, rows = grid = self.select_grid(image.size, max_tiles)
        if grid != EMPTY_GRID:
            width, height = self.compute_slice_size(
                _round_to_multiple(image.width, columns) / columns,
                _round_to_multiple(image.height, rows) / rows,
            )
            resized = _resize_bicubic(image, (columns * width, rows * height))
            slices += [tile for row in resized.split(height, 0) for tile in row.split(width, 1)]
        return SlicedImage(slices, grid, image.size)

    def compute_slice_size(self, width: float, height: float) -> Size:
        """Return the size of a slice with this aspect ratio, in multiples of `patch_size`."""
        aspect_ratio = width / height
        slice_height = int(self.resolution / math.sqrt(aspect_ratio))
        slice_width = int(slice_height * aspect_ratio)
        return (
            _round_to_multiple(slice_width, self.patch_size),
            _round_to_multiple(slice_height, self.patch_size),
        )

    def select_grid(self, image_size: Size, max_tiles: int) -> Grid:
        width, height = image_size
        target_tiles = min(math.ceil(width * height / self.resolution**2), max_tiles)
        if target_tiles <= 1:
            return EMPTY_GRID
        grids = (
            (columns, num_tiles // columns)
            for num_tiles in range(max(target_tiles - 1, 2), min(target_tiles + 1, max_tiles) + 1)
            for columns in range(1, num_tiles + 1)
            if num_tiles % columns == 0
        )
        log_aspect_ratio = math.log(width / height)
        return min(grids, key=lambda grid: abs(log_aspect_ratio - math.log(grid[0] / grid[1])))


def _round_to_multiple(length: int, factor: int) -> int:
    return max(round(length / factor), 1) * factor


def _resize_bicubic(image: Image.Image, size: Size) -> torch.Tensor:
    # Pillow 13 runs the vertical pass first under this condition, and Pillow 11 does not. Each pass
    # rounds, so the order is explicit to give the same pixels on every host.
    width, height = size
    if image.height - height > max(2 * (image.width - width), 0):
        image = image.resize((image.width, height), Image.Resampling.BICUBIC)
    return to_tensor(image.resize(size, Image.Resampling.BICUBIC))
