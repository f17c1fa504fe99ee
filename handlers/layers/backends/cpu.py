"""CPU backends, with fewer operator calls and fewer KV cache copies than `TorchBackend`."""

import sys
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from handlers.layers.backends.attention import TorchPagedAttention
from handlers.layers.backends.buckets import AttentionBucket, ChunkShape
from handlers.layers.backends.torch_backend import RMSNormWeights, TorchBackend

MAX_LAYER_NORM_ROWS = 32
MAX_QUERIES = 128  # a longer chunk is split, so that its earlier queries skip the later keys
MAX_EMBEDDING_BAG_QUERIES = 4
MIN_MATMUL_COST = 3200  # for a cheaper bucket, one SDPA call is faster


class CpuFloat32Backend(TorchBackend):
    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        # sqrt(mean(x²) + eps) equals hypot(|x|, sqrt(size * eps)) / sqrt(size).
        sqrt_size = x.shape[-1] ** 0.5
        divisor = torch.linalg.vector_norm(x, 2, -1, True)
        divisor.hypot_(_get_scalar(sqrt_size * norm.eps**0.5))
        return torch.addcmul(_get_scalar(0.0), x, norm.weight, value=sqrt_size).div_(divisor)

    @cached_property
    def _attentions(self) -> list[TorchPagedAttention]:
        return [
            _select_attention(bucket, TorchPagedAttention)(bucket, self.batch, self.cache_heads)
            for bucket in self.buckets
        ]


class CpuBfloat16Backend(TorchBackend):
    """For a CPU whose bf16 SDPA is slow."""

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        if x.shape[0] > MAX_LAYER_NORM_ROWS:
            return super().rms_norm(x, norm)
        # [x, -x] has mean zero, so the fused LayerNorm of it is an RMSNorm.
        size = x.shape[-1]
        normalized = torch.layer_norm(torch.cat([x, -x], -1), (2 * size,), None, None, norm.eps)
        return normalized[..., :size] * norm.weight

    @cached_property
    def _attentions(self) -> list[TorchPagedAttention]:
        return [
            _select_attention(part, MatmulAttention)(part, self.batch, self.cache_heads)
            for bucket in self.buckets
            for part in _split_bucket(bucket)
        ]


class MatmulAttention(TorchPagedAttention):
    """Two explicit matmuls. The scores round as in transformers' eager attention."""

    length_alignment = 32  # oneDNN builds a kernel for each shape
    max_folded_queries = sys.maxsize

    def compute_attention(
        self, queries: Tensor, cache: Tensor, scale: float, window: int | None
    ) -> Tensor:
        queries, keys = queries.flatten(0, 1), torch.embedding(cache, self._key_gather_indices)
        scores = queries.new_empty(*queries.shape[:2], self.length)
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=scale)
        if self.needs_mask(window):
            head_scores = scores.view(self.num_chunks, -1, self.num_queries, self.length)
            head_scores.add_(self.get_mask(window, scores.dtype))
        return self.sum_values(torch.softmax(scores, -1, out=scores), cache)

    def sum_values(self, weights: Tensor, cache: Tensor) -> Tensor:
        """(chunks * KV heads, rows, length) -> any view of (chunks * KV heads, rows, dim)."""
        return torch.bmm(weights, torch.embedding(cache, self.gather_indices[-1].flatten(0, 1)))

    @cached_property
    def _key_gather_indices(self) -> Tensor:
        return self.gather_indices[0].flatten(0, 1)


class EmbeddingBagAttention(MatmulAttention):
    """Sums the values directly from the cache, which is faster than a gather for few queries."""

    _bags: tuple[Tensor, Tensor] | None = None  # `embedding_bag`'s indices and offsets

    def sum_values(self, weights: Tensor, cache: Tensor) -> Tensor:
        if self._bags is None:
            indices = self.gather_indices[-1].view(-1, 1, self.length).expand_as(weights).flatten()
            self._bags = indices, torch.arange(0, len(indices) + 1, self.length, dtype=torch.int32)
        return torch.embedding_bag(
            cache, *self._bags, per_sample_weights=weights.view(-1), include_last_offset=True
        )[0]


@lru_cache
def _get_scalar(value: float) -> Tensor:
    """torch would otherwise convert a Python number to a tensor on each call."""
    return torch.tensor(value, dtype=torch.float32)


def _select_attention(
    bucket: AttentionBucket, prefill_attention: type[TorchPagedAttention]
) -> type[TorchPagedAttention]:
    if bucket.cost < MIN_MATMUL_COST:
        return TorchPagedAttention
    if bucket.num_queries <= MAX_EMBEDDING_BAG_QUERIES:
        return EmbeddingBagAttention
    return prefill_attention


def _split_bucket(bucket: AttentionBucket) -> list[AttentionBucket]:
    if bucket.has_trees or bucket.num_queries <= MAX_QUERIES:
        return [bucket]
    prefix_length = bucket.length - bucket.num_queries
    parts = []
    for start in range(0, bucket.num_queries, MAX_QUERIES):
        end = min(start + MAX_QUERIES, bucket.num_queries)
        shape = ChunkShape(end - start, prefix_length + end)
        parts.append(AttentionBucket.from_chunk(bucket.first_row + start, shape))
    return parts
