"""Magma's image preprocessing: selects the grid of square crops that an image is resized to."""

import torch
from PIL import Image

from handlers.families.shared.coordinates import Size
from handlers.models.vision.convnext import TiledImage, resize_bilinear
from handlers.models.vision.pixels import to_tensor


def tile_image(image: Image.Image, crop_size: int, max_crops: int) -> TiledImage:
    rows, columns = select_grid(image.size, crop_size, max_crops)
    height, width = rows * crop_size, columns * crop_size
    pixels = to_tensor(image)
    # Queue the smaller representation: the original uint8 pixels or the resized float32 pixels.
    if image.width * image.height > height * width * torch.float32.itemsize:
        pixels = resize_bilinear(pixels, (height, width))
    return TiledImage(pixels, rows, columns)


def select_grid(image_size: Size, crop_size: int, max_crops: int) -> tuple[int, int]:
    """Return the (rows, columns) with the highest effective resolution, then the fewest crops."""
    width, height = image_size

    def score_grid(grid: tuple[int, int]) -> tuple[int, int]:
        rows, columns = grid
        scale = min(crop_size * columns / width, crop_size * rows / height)
        return min(int(width * scale) * int(height * scale), width * height), -rows * columns

    counts = range(1, max_crops + 1)
    grids = ((rows, columns) for columns in counts for rows in counts[: max_crops // columns])
    return max(grids, key=score_grid)
