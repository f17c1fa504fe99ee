"""Pixel tensors. They stay uint8 on the host and are normalized on the encoder's device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

Channels = tuple[float, ...]

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def to_tensor(image: Image.Image) -> torch.Tensor:
    """Convert an RGB image to uint8 (height, width, 3)."""
    return torch.from_numpy(np.array(image))


@dataclass(frozen=True)
class Normalizer:
    mean: Channels = CLIP_MEAN
    std: Channels = CLIP_STD

    @classmethod
    def from_config(cls, preprocessor: Mapping[str, Any]) -> Self:
        """Read preprocessor_config.json; missing keys default to CLIP's values."""
        mean, std = preprocessor.get("image_mean"), preprocessor.get("image_std")
        return cls(tuple(mean or CLIP_MEAN), tuple(std or CLIP_STD))

    def __call__(self, pixels: torch.Tensor, device: torch.device) -> torch.Tensor:
        """uint8 (..., height, width, 3) -> float32 (..., 3, height, width) on `device`."""
        mean, std = torch.tensor([self.mean, self.std]).to(device)
        return pixels.to(device).float().div_(255).sub_(mean).div_(std).movedim(-1, -3)


def patchify_image(pixels: torch.Tensor, patch_size: int) -> torch.Tensor:
    """(..., 3, height, width) -> (..., rows, columns, 3 * patch_size**2).

    Each patch has the memory layout of a convolution kernel, so `F.linear` with the flattened
    kernel computes the patch embedding.
    """
    patches = pixels.unflatten(-1, (-1, patch_size)).unflatten(-3, (-1, patch_size))
    # (..., channel, row, y, column, x) -> (..., row, column, channel, y, x)
    return patches.movedim((-4, -2), (-5, -4)).flatten(-3)
