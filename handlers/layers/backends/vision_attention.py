"""Unmasked attention for vision encoders, by SDPA or by explicit matrix products."""

from itertools import product

import torch
from torch.nn import functional

from handlers.layers.backends.device import has_slow_attention

MIN_EAGER_PATCHES = 256
MAX_SCORES = 2**20  # scores materialized at once, so that memory is not quadratic in the patches


def compute_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Attend with the faster implementation. All shapes are (batch, patches, heads, head_size)."""
    if key.shape[1] >= MIN_EAGER_PATCHES and has_slow_attention(query):
        return compute_eager_attention(query, key, value)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)


def compute_eager_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Attend in query blocks. The scores are rounded as in transformers' eager attention."""
    batch_size, num_queries, num_heads, head_size = query.shape
    query, output = query * head_size**-0.5, query.new_empty(query.shape)
    num_rows = max(MAX_SCORES // key.shape[1], 1)
    for image, head in product(range(batch_size), range(num_heads)):
        keys, values = key[image, :, head].T.contiguous(), value[image, :, head].contiguous()
        for start in range(0, num_queries, num_rows):
            rows = (image, slice(start, start + num_rows), head)
            scores = query[rows] @ keys
            output[rows] = torch.softmax(scores, -1, out=scores) @ values
    return output
