"""Packed batches: images of different sizes in one forward pass, without padding or masks.

The patches of all images are concatenated along one axis, so each linear layer runs once. Images
of equal shape are adjacent, so attention over them is one batched call on a view of that axis.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from handlers.layers.backends.device import get_batch_limits
from handlers.layers.backends.vision_attention import compute_attention
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.batching import batch_by_total_size, concatenate
from handlers.models.vision.grid import compute_2d_rope, partition_windows
from handlers.models.vision.pixels import Normalizer


class GridGroup(NamedTuple):
    """Consecutive images or windows of equal shape, each with its patches in row-major order."""

    num_grids: int
    rows: int
    columns: int

    @property
    def num_patches(self) -> int:
        return self.num_grids * self.rows * self.columns


class PackedImageEncoder(nn.Module):
    """Base class of the encoders that process each image at its own resolution."""

    patch_size: int
    token_size: tuple[int, int]  # the width and height in pixels of one output token

    def forward(self, pixel_values: Iterable[Tensor]) -> EncoderGenerator:
        """Run one pass over normalized stacks (images, 3, height, width), one stack per shape."""
        raise NotImplementedError

    def encode_images(self, images: Sequence[Tensor], normalize: Normalizer) -> EncoderGenerator:
        """Encode uint8 (height, width, 3) `images`. Return their embeddings in input order.

        A pass holds at most `encoder_batch_patches` patches, or one larger image.
        """
        device = self.device
        # Sorting puts equal shapes in the same pass, and small images next to each other.
        order = sorted(range(len(images)), key=lambda i: (images[i].numel(), images[i].shape))
        sizes = [(images[index].shape[1], images[index].shape[0]) for index in order]
        patch_counts = [width * height // self.patch_size**2 for width, height in sizes]
        max_patches = get_batch_limits(device).encoder_batch_patches
        embeddings: dict[int, Tensor] = {}
        for batch in batch_by_total_size(patch_counts, max_patches):
            stacks = _stack_by_shape(images[index] for index in order[batch])
            # Lazy, so that each float32 stack is freed as soon as its patches are embedded.
            output = yield from self(normalize(stack, device) for stack in stacks)
            token_counts = [self.count_tokens(*size) for size in sizes[batch]]
            embeddings.update(zip(order[batch], output.split(token_counts), strict=True))
        return concatenate(embeddings[index] for index in range(len(images)))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def count_tokens(self, width: int, height: int) -> int:
        return (width // self.token_size[0]) * (height // self.token_size[1])

    def estimate_peak_bytes(self, max_image_patches: int) -> int:
        """Return the activation memory for the larger of the largest image and a full batch."""
        max_batch_patches = get_batch_limits(self.device).encoder_batch_patches
        return self.estimate_pass_bytes(max(max_image_patches, max_batch_patches))

    def estimate_pass_bytes(self, num_patches: int) -> int:
        """Return the activation memory of a forward pass over `num_patches`."""
        raise NotImplementedError


def pack_patches(stacks: Iterable[Tensor]) -> tuple[Tensor, list[GridGroup]]:
    """Pack stacks of (images, rows, columns, hidden_size) into (patches, hidden_size)."""
    stacks = list(stacks)
    groups = [GridGroup(*stack.shape[:3]) for stack in stacks]
    return concatenate(stack.flatten(0, 2) for stack in stacks), groups


def unpack_patches(packed: Tensor, groups: Sequence[GridGroup]) -> list[Tensor]:
    """Return views (grids, rows, columns, ...) of `packed`, one per group."""
    parts = packed.split([group.num_patches for group in groups])
    return [part.unflatten(0, group) for part, group in zip(parts, groups, strict=True)]


def merge_patches(packed: Tensor, groups: Sequence[GridGroup], rows: int, columns: int) -> Tensor:
    """(patches, hidden_size) -> (tokens, rows * columns * hidden_size), by spatial blocks."""
    # Each image's height is a multiple of `rows`, so no block spans two stacked images.
    return concatenate(
        partition_windows(stack.flatten(0, 1), rows, columns).flatten(1)
        for stack in unpack_patches(packed, groups)
    )


def compute_packed_rope(
    groups: Sequence[GridGroup], head_size: int, device: torch.device
) -> Tensor:
    """Return `compute_2d_rope` for packed patches. Positions restart in each image."""
    return concatenate(
        compute_2d_rope(rows, columns, head_size, device).expand(count, -1, -1, -1).flatten(0, 1)
        for count, rows, columns in groups
    )


def compute_packed_attention(
    query: Tensor, key: Tensor, value: Tensor, groups: Sequence[GridGroup]
) -> Tensor:
    """Attend within each grid, one call per group. All shapes are (patches, heads, head_size)."""
    return concatenate(
        compute_attention(*qkv).flatten(0, 1) for qkv in _split_qkv(query, key, value, groups)
    )


def compute_chunked_attention(
    query: Tensor, key: Tensor, value: Tensor, groups: Sequence[GridGroup]
) -> EncoderGenerator:
    """Like `compute_packed_attention`, but yield after at most `encoder_chunk_rows` queries.

    A call holds several whole grids of a group, or part of the queries of one large grid.
    """
    chunk_rows = get_batch_limits(query.device).encoder_chunk_rows
    outputs, rows_since_yield = [], 0
    for qkv in _split_qkv(query, key, value, groups):
        num_grids = max(chunk_rows // qkv[0].shape[1], 1)
        for queries, keys, values in zip(*(tensor.split(num_grids) for tensor in qkv), strict=True):
            for query_chunk in queries.split(chunk_rows, dim=1):
                num_rows = query_chunk.shape[:2].numel()
                if rows_since_yield + num_rows > chunk_rows:
                    yield
                    rows_since_yield = 0
                outputs.append(compute_attention(query_chunk, keys, values).flatten(0, 1))
                rows_since_yield += num_rows
    return concatenate(outputs)


def _split_qkv(
    query: Tensor, key: Tensor, value: Tensor, groups: Sequence[GridGroup]
) -> Iterator[list[Tensor]]:
    """Yield the query, key and value of each group as (grids, patches, heads, head_size)."""
    for qkv in zip(*(unpack_patches(x, groups) for x in (query, key, value)), strict=True):
        yield [tensor.flatten(1, 2) for tensor in qkv]


def _stack_by_shape(images: Iterable[Tensor]) -> Iterator[Tensor]:
    for _, group in groupby(images, lambda image: image.shape):
        yield concatenate(image[None] for image in group)
