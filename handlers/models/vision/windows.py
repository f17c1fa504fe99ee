"""Patch ordering for window attention without a mask.

On older transformers, the reference encoder builds a (patches, patches) mask: 1.8 billion entries
for a 4K screenshot. Here the patches are reordered so that windows of equal shape form a batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import torch

from handlers.models.vision.grid import partition_windows
from handlers.models.vision.packing import GridGroup, unpack_patches


def sort_into_windows(
    image_groups: Sequence[GridGroup], window_size: int, device: torch.device
) -> tuple[torch.Tensor, list[GridGroup]]:
    """Return the indices of packed patches in window order, and one group per window shape.

    An image has up to four window shapes: full, right edge, bottom edge and corner.
    """
    indices = torch.arange(sum(group.num_patches for group in image_groups), device=device)
    windows_by_shape: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
    for stack in unpack_patches(indices, image_groups):  # (images, rows, columns)
        bands = (_split_axis(length, window_size) for length in stack.shape[1:])
        for row_band, column_band in product(*bands):
            region = stack[:, row_band, column_band]
            if region.numel():
                shape = min(window_size, region.shape[1]), min(window_size, region.shape[2])
                windows_by_shape[shape].append(partition_windows(region.flatten(0, 1), *shape))
    order = torch.cat([part.flatten() for parts in windows_by_shape.values() for part in parts])
    groups = [GridGroup(sum(map(len, parts)), *shape) for shape, parts in windows_by_shape.items()]
    return order, groups


def _split_axis(length: int, window_size: int) -> tuple[slice, slice]:
    """Return the range that full windows cover, and the remainder."""
    boundary = length - length % window_size
    return slice(boundary), slice(boundary, length)
