"""Batching and chunking of encoder inputs under a size limit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice

import torch

from handlers.layers.backends.device import get_batch_limits
from handlers.models.encoder import EncoderGenerator


def batch_by_shape(tensors: Iterable[torch.Tensor], max_numel: int) -> Iterator[torch.Tensor]:
    """Stack consecutive tensors of equal shape, up to `max_numel` elements or one tensor."""
    for shape, group in groupby(tensors, lambda tensor: tensor.shape):
        while batch := list(islice(group, max(max_numel // shape.numel(), 1))):
            yield torch.stack(batch)


def batch_by_total_size(sizes: Sequence[int], max_total: int) -> Iterator[slice]:
    """Split `sizes` into consecutive slices that sum to at most `max_total`, or hold one item."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > max_total:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def concatenate(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Like `torch.cat`, but return a single tensor without copying it."""
    parts = list(tensors)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def apply_in_chunks(
    function: Callable[..., torch.Tensor], *tensors: torch.Tensor
) -> EncoderGenerator:
    """Compute a row-wise `function(*tensors)` in chunks of rows, yielding between chunks.

    A whole layer over a 4K screenshot would stall the streams of other clients.
    """
    chunk_rows = get_batch_limits(tensors[0].device).encoder_chunk_rows
    outputs: list[torch.Tensor] = []
    for chunks in zip(*(tensor.split(chunk_rows) for tensor in tensors), strict=True):
        if outputs:
            yield
        outputs.append(function(*chunks))
    return concatenate(outputs)
