"""Paged attention in torch. It runs on every device and is the Triton kernel's reference."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from handlers.layers.backends.buckets import MAX_FOLDED_QUERIES, AttentionBucket
from handlers.layers.backends.device import copy_to_device
from handlers.layers.forward_batch import ForwardBatch
from handlers.layers.kv_cache import BLOCK_SIZE


class TorchPagedAttention:
    """Attention for one bucket. Gather indices and masks are built once and used by all layers."""

    length_alignment = 1  # the keys are padded to a multiple of this
    max_folded_queries = MAX_FOLDED_QUERIES

    def __init__(self, bucket: AttentionBucket, batch: ForwardBatch, cache_heads: int) -> None:
        self.bucket, self.rows = bucket, bucket.rows
        self.num_chunks, self.num_queries = len(bucket.chunks), bucket.num_queries
        self.length = -(-bucket.length // self.length_alignment) * self.length_alignment
        device, query_counts = batch.block_table.device, [c.num_queries for c in bucket.chunks]

        # Pad with the chunk's own last query and key. Other KV slots may contain NaN, which an
        # additive -inf mask does not remove.
        self._pad_indices = self._unpad_indices = None
        if min(query_counts) < self.num_queries:
            is_query = np.arange(self.num_queries) < np.array(query_counts)[:, None]
            self._pad_indices = copy_to_device(is_query.cumsum() - 1, device)
            self._unpad_indices = copy_to_device(np.flatnonzero(is_query), device)
        self._query_indices, self._positions, table_offsets = (
            self._pad_rows(column[self.rows]).view(self.num_chunks, -1, 1)
            for column in (batch.cache_indices, batch.positions, batch.table_offsets)
        )
        self._key_indices = torch.arange(self.length, device=device)
        index = torch.minimum(self._key_indices, self._query_indices[:, -1])  # (chunks, length)
        block_ids = batch.block_table[table_offsets[:, 0] + index // BLOCK_SIZE]
        slots = block_ids * BLOCK_SIZE + index % BLOCK_SIZE
        heads = torch.arange(cache_heads, device=device).view(min(cache_heads, 2), 1, -1, 1)
        # Rows of the cache viewed as (slots * cache_heads, dim). The shape is (2, chunks, KV heads,
        # length) for keys and values, or (1, chunks, 1, length) for MLA latents.
        self.gather_indices = (slots[:, None] * cache_heads + heads).int()
        self._min_visible_keys = 1 + min(c.length - c.num_queries for c in bucket.chunks)
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, queries: Tensor, cache: Tensor, scale: float, window: int | None) -> Tensor:
        """(rows, heads, dim) over (slots, cache_heads, dim) -> (rows, heads, dim)."""
        _, num_heads, dim = queries.shape
        _, num_chunks, num_kv_heads, _ = self.gather_indices.shape
        cache = cache.view(-1, dim)
        if self.num_queries == 1:
            queries = queries.view(num_chunks, num_kv_heads, -1, dim)
            return self.compute_attention(queries, cache, scale, window).reshape(-1, num_heads, dim)
        queries = self._pad_rows(queries).view(num_chunks, self.num_queries, num_kv_heads, -1, dim)
        queries = queries.permute(0, 2, 3, 1, 4)  # (chunks, KV heads, queries per KV, queries, dim)
        if self.num_queries <= self.max_folded_queries:
            output = self.compute_attention(queries.flatten(2, 3), cache, scale, window)
        else:
            output = self._compute_prefill_attention(queries[0], cache, scale, window)
        output = output.view(queries.shape).permute(0, 3, 1, 2, 4).reshape(-1, num_heads, dim)
        if self._unpad_indices is None:
            return output
        return output.index_select(0, self._unpad_indices)

    def compute_attention(
        self, queries: Tensor, cache: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """`queries` is (chunks, KV heads, num_queries_per_kv * queries, dim).

        The query heads of a KV head are folded into one sequence, so its keys are read once.
        """
        keys, values = self._gather_kv(cache)
        mask = None
        if self.needs_mask(window):
            mask = self.get_mask(window, queries.dtype, queries.shape[2] // self.num_queries)
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)

    def needs_mask(self, window: int | None) -> bool:
        return self._min_visible_keys < self.length or self._exceeds_window(window)

    def get_mask(self, window: int | None, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """An additive mask of shape (chunks, 1, repeats * queries, length)."""
        if window not in self._masks:
            is_masked = self._build_mask(window)[:, None]
            if self.num_queries > 1 and repeats > 1:  # a single query's row broadcasts
                is_masked = is_masked.repeat(1, 1, repeats, 1)
            mask = torch.zeros_like(is_masked, dtype=dtype)
            self._masks[window] = mask.masked_fill_(is_masked, -math.inf)
        return self._masks[window]

    def _compute_prefill_attention(
        self, queries: Tensor, cache: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """One long chunk. Heads are not folded, so an uncached prompt can use `is_causal`."""
        num_queries_per_kv = queries.shape[1]
        keys, values = (
            tensor[0, :, None].expand(-1, num_queries_per_kv, -1, -1)
            for tensor in self._gather_kv(cache)
        )
        has_prefix = self.length > self.num_queries
        is_causal = not (has_prefix or self.bucket.has_trees or self._exceeds_window(window))
        mask = None if is_causal else self.get_mask(window, queries.dtype)
        return scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=is_causal, scale=scale
        )

    def _gather_kv(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each (chunks, KV heads, length, dim). An MLA latent is both."""
        gathered = torch.embedding(cache, self.gather_indices).unbind()
        return gathered[0], gathered[-1]

    def _pad_rows(self, rows: Tensor) -> Tensor:
        return rows if self._pad_indices is None else rows.index_select(0, self._pad_indices)

    def _exceeds_window(self, window: int | None) -> bool:
        return window is not None and window < self.bucket.length

    def _build_mask(self, window: int | None) -> Tensor:
        """(chunks, queries, length): True where a query must not attend to a key."""
        is_masked = self._key_indices > self._query_indices
        key_positions = self._key_indices.repeat(self.num_chunks, 1, 1)
        for index, chunk in enumerate(self.bucket.chunks):
            if chunk.parents:
                num_nodes = len(chunk.parents)
                rows = slice(chunk.num_queries - num_nodes, chunk.num_queries)
                keys = slice(chunk.length - num_nodes, chunk.length)
                tree_mask = _build_tree_mask(chunk.parents)
                is_masked[index, rows, keys] = copy_to_device(tree_mask, is_masked.device, bool)
                key_positions[index, 0, keys] = self._positions[index, rows, 0]
        if window:
            is_masked |= key_positions <= self._positions - window
        return is_masked


def _build_tree_mask(parents: list[int]) -> np.ndarray:
    """True where the column is neither the row's node nor one of its ancestors."""
    is_visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents[1:], 1):
        is_visible[node] |= is_visible[parent]
    return ~is_visible
