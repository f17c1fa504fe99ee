"""Downscales an image to the patch limit, then pads or crops it to a multiple of the token size."""

import math
from dataclasses import dataclass

from PIL import Image

from handlers.families.shared.coordinates import Size
from handlers.families.shared.moonshot import ImageShapeError
from handlers.models.vision.moonvit import MAX_SIDE_PATCHES


@dataclass(frozen=True)
class Resizer:
    patch_size: int
    token_size: Size  # in pixels
    patch_limit: int
    pad: bool  # False selects a center crop

    @property
    def max_patches(self) -> int:
        """Upper bound after padding; `patch_limit` counts only whole patches before padding."""
        padding_patches = max(self.token_size) // self.patch_size
        return self.patch_limit + 2 * padding_patches * MAX_SIDE_PATCHES

    def resize_image(self, image: Image.Image) -> Image.Image:
        width, height = self._downscale_size(image.size)
        round_tokens = math.ceil if self.pad else math.floor
        token_width, token_height = self.token_size
        output_size = (
            round_tokens(width / token_width) * token_width,
            round_tokens(height / token_height) * token_height,
        )
        if max(output_size) // self.patch_size > MAX_SIDE_PATCHES:
            max_side = MAX_SIDE_PATCHES * self.patch_size // token_width * token_width
            raise ImageShapeError(
                f"the image is {image.width}x{image.height}, and after resizing one side "
                f"exceeds the model's limit of {max_side} pixels; downscale or split it"
            )
        if not min(output_size):
            raise ImageShapeError(
                f"the image is {image.width}x{image.height}, but this checkpoint needs at least "
                f"{token_width}x{token_height}; enlarge or pad it"
            )
        if (width, height) != image.size:
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        left = 0 if self.pad else round((width - output_size[0]) / 2)
        top = 0 if self.pad else round((height - output_size[1]) / 2)
        return image.crop(
            (left, top, left + output_size[0], top + output_size[1])
        )  # pads with black

    def _downscale_size(self, size: Size) -> Size:
        width, height = size
        num_patches = (width // self.patch_size) * (height // self.patch_size)
        if num_patches <= self.patch_limit:
            return size
        scale = math.sqrt(self.patch_limit / num_patches)
        return int(width * scale), int(height * scale)
