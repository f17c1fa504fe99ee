"""The operations of `TorchBackend`, implemented with Triton kernels."""

from functools import cache, cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from handlers.layers.backends.attention import TorchPagedAttention
from handlers.layers.backends.buckets import ChunkShape
from handlers.layers.backends.device import copy_to_device
from handlers.layers.backends.torch_backend import RMSNormWeights, TorchBackend
from handlers.layers.backends.triton import kernels
from handlers.layers.kv_cache import BLOCK_SIZE

NO_WINDOW = 2**30
MAX_SPLITS = 32
# Pipeline stages of attention: block table load, key load, matmul. Triton 3.1 fails with fewer.
NUM_STAGES = 3
TARGET_GRID_SIZE = 512  # a few programs for each multiprocessor of a large GPU


def _get_block_size(size: int) -> int:
    """Round `size` up to a power of two, and to at least 16, the minimum of `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


class TritonBackend(TorchBackend):
    name = "triton"
    _prefill_tiles: Tensor | None = None  # computed once per step and shared by all layers

    def fused_add_rms_norm(self, residual: Tensor, update: Tensor, norm: RMSNormWeights) -> Tensor:
        (num_rows, hidden_size), output = residual.shape, torch.empty_like(residual)
        kernels.fused_add_rms_norm.launch(
            (num_rows, 1, 1),
            (residual, update, norm.weight, output),
            (norm.eps,),
            (hidden_size, _get_block_size(hidden_size)),
            num_warps=8,
        )
        return output

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        num_rows, intermediate_size = gate_up.shape[0], gate_up.shape[1] // 2
        output = gate_up.new_empty(num_rows, intermediate_size)
        kernels.silu_and_mul.launch(
            (num_rows, -(-intermediate_size // 1024), 1),
            (gate_up, output),
            (),
            (intermediate_size, 1024),
        )
        return output

    def apply_rope_and_cache(
        self, qkv: Tensor, cache: Tensor, norms: tuple[RMSNormWeights, RMSNormWeights] | None
    ) -> Tensor:
        (num_rows, num_qkv_heads, head_dim), num_kv_heads = qkv.shape, cache.shape[1] // 2
        num_heads = num_qkv_heads - 2 * num_kv_heads
        queries = qkv.new_empty(num_rows, num_heads, head_dim)
        query_norm, key_norm = norms or (RMSNormWeights(qkv, 0.0),) * 2  # not read without QK-norm
        norm_weights = (query_norm.weight, key_norm.weight)
        kernels.apply_rope_and_cache.launch(
            (num_rows, -(-num_qkv_heads // 8), 1),
            (qkv, queries, cache, self.batch.slot_mapping, self.cos, self.sin, *norm_weights),
            (query_norm.eps,),
            (num_heads, num_kv_heads, head_dim, norms is not None, 8, _get_block_size(head_dim)),
        )
        return queries

    def compute_paged_attention(
        self, queries: Tensor, cache: Tensor, scale: float, window: int | None, value_dim: int
    ) -> Tensor:
        (num_rows, num_heads, head_dim), num_kv_heads = queries.shape, max(cache.shape[1] // 2, 1)
        num_queries_per_kv, batch = num_heads // num_kv_heads, self.batch
        output = queries.new_empty(num_rows, num_heads, value_dim)
        page_tensors = (batch.cache_indices, batch.table_offsets, batch.block_table)
        scalars = (scale, window or NO_WINDOW)
        sizes = (num_kv_heads, num_queries_per_kv, head_dim, value_dim, BLOCK_SIZE)
        use_small_tiles = value_dim * queries.element_size() > 256  # to fit in shared memory
        block_heads = _get_block_size(num_queries_per_kv)
        block_keys, block_dim = 32 if use_small_tiles else 64, _get_block_size(value_dim)
        block_rope = _get_block_size(head_dim - value_dim) if head_dim > value_dim else 0

        if num_decode_rows := self._num_decode_rows:
            num_splits = TARGET_GRID_SIZE // (num_decode_rows * num_kv_heads)
            num_splits = max(1, min(num_splits, MAX_SPLITS))
            lse = queries.new_empty(num_decode_rows, num_heads, num_splits, dtype=torch.float32)
            partial_outputs = lse.new_empty(num_decode_rows, num_heads, num_splits, value_dim)
            # Decode does not read `tiles`, so any tensor can be passed for it.
            kernels.compute_paged_attention.launch(
                (num_decode_rows, num_kv_heads, num_splits),
                (queries, cache, partial_outputs, lse, batch.block_table, *page_tensors),
                scalars,
                (*sizes, True, block_heads, block_keys, block_dim, block_rope),
                num_stages=NUM_STAGES,
            )
            kernels.merge_attention_splits.launch(
                (num_decode_rows * num_heads, 1, 1),
                (partial_outputs, lse, output),
                (num_splits,),
                (value_dim, MAX_SPLITS, block_dim),
            )

        # Triton 3.1 aborts on Hopper for a tile of 64 rows with 8 warps.
        use_large_tiles = _is_hopper(queries.device) and not use_small_tiles
        block_queries = max(32 if use_small_tiles else 128 if use_large_tiles else 64, block_heads)
        tiles = self._get_prefill_tiles(block_queries // num_queries_per_kv)
        if num_tiles := tiles.shape[0]:
            # Prefill does not write `lse`, so any tensor can be passed for it.
            kernels.compute_paged_attention.launch(
                (num_tiles, num_kv_heads, 1),
                (queries, cache, output, output, tiles, *page_tensors),
                scalars,
                (*sizes, False, block_queries, block_keys, block_dim, block_rope),
                num_warps=8 if use_large_tiles or use_small_tiles else 4,
                num_stages=NUM_STAGES,
            )
        for attention in self._tree_attentions:
            tree_output = attention(queries[attention.rows], cache, scale, window)
            output[attention.rows] = tree_output[..., :value_dim]
        return output

    def run_experts(self, x: Tensor, expert_ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        num_experts, num_rows = gate_up.shape[0], expert_ids.numel()
        sorted_expert_ids, sorted_rows = expert_ids.flatten().sort()
        expert_range = torch.arange(num_experts + 1, device=x.device)
        expert_offsets = torch.searchsorted(sorted_expert_ids, expert_range, out_int32=True)
        block_m = 16 if num_rows <= 16 * num_experts else 64

        def apply_weights(inputs: Tensor, weights: Tensor, top_k: int) -> Tensor:
            _, out_features, in_features = weights.shape
            output = inputs.new_empty(num_rows, out_features)
            kernels.compute_grouped_gemm.launch(
                (-(-out_features // 64), num_experts, 1),
                (inputs, weights, output, sorted_rows, expert_offsets),
                (),
                (top_k, in_features, out_features, block_m, 256 // inputs.element_size(), 64),
            )
            return output

        activations = self.silu_and_mul(apply_weights(x, gate_up, expert_ids.shape[1]))
        return apply_weights(activations, down, 1).view(*expert_ids.shape, -1)

    @cached_property
    def _causal_chunks(self) -> list[ChunkShape]:
        """The chunks without a token tree. They precede the others in the batch."""
        return [chunk for bucket in self.buckets if not bucket.has_trees for chunk in bucket.chunks]

    @cached_property
    def _num_decode_rows(self) -> int:
        """The number of single-token chunks. They are the first rows of the batch."""
        return sum(chunk.num_queries == 1 for chunk in self._causal_chunks)

    @cached_property
    def _tree_attentions(self) -> list[TorchPagedAttention]:
        """The kernel has only a causal mask, so token trees use the torch implementation."""
        buckets = (bucket for bucket in self.buckets if bucket.has_trees)
        return [TorchPagedAttention(bucket, self.batch, self.cache_heads) for bucket in buckets]

    def _get_prefill_tiles(self, rows_per_tile: int) -> Tensor:
        """Return (first row, row count) for each tile of the multi-token chunks, last one first."""
        if self._prefill_tiles is None:
            sizes = [chunk.num_queries for chunk in self._causal_chunks]
            tiles = [
                (first_row + offset, min(rows_per_tile, size - offset))
                for first_row, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
                if size > 1
                for offset in range(0, size, rows_per_tile)
            ]
            device = self.batch.block_table.device if tiles else torch.device("cpu")
            self._prefill_tiles = copy_to_device(tiles[::-1], device, np.int32)
        return self._prefill_tiles
