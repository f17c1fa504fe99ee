"""Triton kernels of `TritonBackend`. All take contiguous tensors and accumulate in float32.

Parameters are declared in the order that `KernelLauncher.launch` takes them: tensors, scalars,
constants. `do_not_specialize` lists the tensors whose alignment changes from step to step.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from handlers.layers.backends.triton.launcher import KernelLauncher

MIN_SCORE = constexpr(-1e30)  # finite, because -inf would give NaN for a fully masked row


@KernelLauncher
@triton.jit
def fused_add_rms_norm(
    residual: tensor,
    update: tensor,
    weight: tensor,
    output: tensor,
    eps: tensor,
    HIDDEN_SIZE: constexpr,
    BLOCK_DIM: constexpr,
) -> None:
    """Add `update` to `residual` in place and store the RMSNorm of the sum. Grid: (rows,)."""
    channels = tl.arange(0, BLOCK_DIM)
    mask, offsets = channels < HIDDEN_SIZE, tl.program_id(0) * HIDDEN_SIZE + channels
    x = tl.load(residual + offsets, mask, 0.0) + tl.load(update + offsets, mask, 0.0)
    tl.store(residual + offsets, x, mask)
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps)
    tl.store(output + offsets, x * tl.load(weight + channels, mask, 0.0), mask)


@KernelLauncher
@triton.jit
def silu_and_mul(
    gate_up: tensor, output: tensor, INTERMEDIATE_SIZE: constexpr, BLOCK_DIM: constexpr
) -> None:
    """Compute the SwiGLU activation. Grid: (rows, channel blocks)."""
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    mask, gate_pointers = channels < INTERMEDIATE_SIZE, gate_up + row * 2 * INTERMEDIATE_SIZE
    gate = tl.load(gate_pointers + channels, mask, 0.0).to(tl.float32)
    up = tl.load(gate_pointers + channels + INTERMEDIATE_SIZE, mask, 0.0)
    tl.store(output + row * INTERMEDIATE_SIZE + channels, gate * tl.sigmoid(gate) * up, mask)


@KernelLauncher
@triton.jit(do_not_specialize=["slot_mapping"])
def apply_rope_and_cache(
    qkv: tensor,
    queries: tensor,
    cache: tensor,
    slot_mapping: tensor,
    cos: tensor,
    sin: tensor,
    query_weight: tensor,
    key_weight: tensor,
    eps: tensor,
    NUM_HEADS: constexpr,
    NUM_KV_HEADS: constexpr,
    HEAD_DIM: constexpr,
    USE_QK_NORM: constexpr,
    BLOCK_HEADS: constexpr,
    BLOCK_DIM: constexpr,
) -> None:
    """Apply QK-norm and RoPE, and write keys and values to `cache`. Grid: (rows, head blocks).

    The head axis of `qkv` holds the query heads, then the key heads, then the value heads.
    """
    row = tl.program_id(0)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    paired_channels = (channels + HEAD_DIM // 2) % HEAD_DIM
    mask = (heads < NUM_HEADS + 2 * NUM_KV_HEADS) & (channels < HEAD_DIM)
    is_query = heads < NUM_HEADS
    head_pointers = qkv + (row * (NUM_HEADS + 2 * NUM_KV_HEADS) + heads) * HEAD_DIM
    unrotated = tl.load(head_pointers + channels, mask, 0.0).to(tl.float32)
    x, paired = unrotated, tl.load(head_pointers + paired_channels, mask, 0.0).to(tl.float32)
    if USE_QK_NORM:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        wrapped_channels = channels % HEAD_DIM
        x *= scale * tl.where(
            is_query,
            tl.load(query_weight + wrapped_channels),
            tl.load(key_weight + wrapped_channels),
        )
        paired *= scale * tl.where(
            is_query, tl.load(query_weight + paired_channels), tl.load(key_weight + paired_channels)
        )
    angle_offsets = row * HEAD_DIM + channels % HEAD_DIM
    x = x * tl.load(cos + angle_offsets) + paired * tl.load(sin + angle_offsets)
    tl.store(queries + (row * NUM_HEADS + heads) * HEAD_DIM + channels, x, mask & is_query)
    cache_heads = tl.load(slot_mapping + row) * 2 * NUM_KV_HEADS + heads - NUM_HEADS
    entries = tl.where(heads < NUM_HEADS + NUM_KV_HEADS, x, unrotated)
    tl.store(cache + cache_heads * HEAD_DIM + channels, entries, mask & (heads >= NUM_HEADS))


@KernelLauncher
@triton.jit(do_not_specialize=["tiles", "cache_indices", "table_offsets", "block_table"])
def compute_paged_attention(
    queries: tensor,
    cache: tensor,
    output: tensor,
    lse: tensor,
    tiles: tensor,
    cache_indices: tensor,
    table_offsets: tensor,
    block_table: tensor,
    scale: tensor,
    window: tensor,
    NUM_KV_HEADS: constexpr,
    QUERIES_PER_KV: constexpr,
    HEAD_DIM: constexpr,
    VALUE_DIM: constexpr,
    PAGE_SIZE: constexpr,
    IS_DECODE: constexpr,
    BLOCK_QUERIES: constexpr,
    BLOCK_KEYS: constexpr,
    BLOCK_DIM: constexpr,
    BLOCK_ROPE: constexpr,
) -> None:
    """Compute causal attention directly on the paged KV cache. Grid: (tiles, KV heads, splits).

    A tile is consecutive rows of one sequence, with all the query heads of one KV head. With
    `IS_DECODE`, a tile is one row and its keys are split across programs; each stores a partial
    output and its log-sum-exp for `merge_attention_splits`. If `BLOCK_ROPE` is not 0, `cache`
    holds MLA latents: `VALUE_DIM` channels that are both key and value, then the RoPE channels.
    """
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if IS_DECODE:
        first_row, num_rows = tile, 1
    else:
        first_row, num_rows = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    lanes = tl.arange(0, BLOCK_QUERIES)
    lane_mask = lanes < num_rows * QUERIES_PER_KV
    rows = first_row + lanes // QUERIES_PER_KV
    heads = (rows * NUM_KV_HEADS + kv_head) * QUERIES_PER_KV + lanes % QUERIES_PER_KV
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    query_mask = lane_mask[:, None] & (channels < VALUE_DIM)
    query_pointers = queries + heads[:, None] * HEAD_DIM
    query = tl.load(query_pointers + channels, query_mask, 0.0)
    if BLOCK_ROPE:
        rope_channels = VALUE_DIM + tl.arange(0, BLOCK_ROPE)[None, :]
        rope_mask = rope_channels < HEAD_DIM
        query_rope = tl.load(query_pointers + rope_channels, lane_mask[:, None] & rope_mask, 0.0)

    first_index = tl.load(cache_indices + first_row).to(tl.int32)
    query_indices = (first_index + lanes // QUERIES_PER_KV)[:, None]
    start, end = tl.maximum(first_index - window + 1, 0), first_index + num_rows
    split_size = tl.cdiv(tl.cdiv(end - start, tl.num_programs(2)), BLOCK_KEYS) * BLOCK_KEYS
    start += split * split_size
    end = tl.minimum(end, start + split_size)
    sequence_table = block_table + tl.load(table_offsets + first_row)

    row_max = tl.full([BLOCK_QUERIES], MIN_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK_QUERIES], tl.float32)
    accumulator = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for key_start in range(start, end, BLOCK_KEYS):
        key_indices = key_start + tl.arange(0, BLOCK_KEYS)
        block_ids = tl.load(sequence_table + key_indices // PAGE_SIZE, key_indices < end, 0)
        slots = (block_ids * PAGE_SIZE + key_indices % PAGE_SIZE)[:, None]
        key_mask = (key_indices < end)[:, None]
        if BLOCK_ROPE:
            key_pointers = cache + slots * HEAD_DIM
        else:
            key_pointers = cache + (slots * 2 * NUM_KV_HEADS + kv_head) * HEAD_DIM
        key = tl.load(key_pointers + channels, key_mask & (channels < VALUE_DIM), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if BLOCK_ROPE:
            key_rope = tl.load(key_pointers + rope_channels, key_mask & rope_mask, 0.0)
            scores += tl.dot(query_rope, tl.trans(key_rope), input_precision="ieee")
            value = key
        else:
            value_pointers = key_pointers + NUM_KV_HEADS * HEAD_DIM
            value = tl.load(value_pointers + channels, key_mask & (channels < HEAD_DIM), 0.0)
        causal_mask = key_indices[None, :] <= query_indices
        window_mask = key_indices[None, :] > query_indices - window
        scores = tl.where(causal_mask & window_mask, scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(
            weights.to(value.dtype), value, accumulator * rescale[:, None], input_precision="ieee"
        )
        row_max = new_max

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    output_rows = heads * tl.num_programs(2) + split
    output_pointers = output + output_rows[:, None] * VALUE_DIM + channels
    tl.store(output_pointers, accumulator / row_sum[:, None], query_mask)
    if IS_DECODE:
        tl.store(lse + output_rows, row_max + tl.log(row_sum), lane_mask)


@KernelLauncher
@triton.jit
def merge_attention_splits(
    partial_outputs: tensor,
    lse: tensor,
    output: tensor,
    num_splits: tensor,
    VALUE_DIM: constexpr,
    BLOCK_SPLITS: constexpr,
    BLOCK_DIM: constexpr,
) -> None:
    """Average the splits' outputs, weighted by softmax(`lse`). Grid: (rows * heads,)."""
    head, channels = tl.program_id(0), tl.arange(0, BLOCK_DIM)
    split_mask = tl.arange(0, BLOCK_SPLITS) < num_splits
    splits = tl.arange(0, BLOCK_SPLITS) + head * num_splits
    split_lse = tl.load(lse + splits, split_mask, MIN_SCORE)
    weights = tl.exp(split_lse - tl.max(split_lse))
    mask = split_mask[:, None] & (channels[None, :] < VALUE_DIM)
    values = tl.load(partial_outputs + splits[:, None] * VALUE_DIM + channels[None, :], mask, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * VALUE_DIM + channels, merged, channels < VALUE_DIM)


@KernelLauncher
@triton.jit
def compute_grouped_gemm(
    x: tensor,
    weights: tensor,
    output: tensor,
    sorted_rows: tensor,
    expert_offsets: tensor,
    TOP_K: constexpr,
    IN_FEATURES: constexpr,
    OUT_FEATURES: constexpr,
    BLOCK_M: constexpr,
    BLOCK_K: constexpr,
    BLOCK_N: constexpr,
) -> None:
    """Multiply each row by the weights of its expert. Grid: (output column blocks, experts).

    Expert e writes the rows `sorted_rows[expert_offsets[e]:expert_offsets[e + 1]]`, and row r
    reads `x[r // TOP_K]`. The weights of an expert without rows are not read.
    """
    columns = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    column_mask = columns < OUT_FEATURES
    expert = tl.program_id(1).to(tl.int64)
    end = tl.load(expert_offsets + expert + 1)
    for start in range(tl.load(expert_offsets + expert), end, BLOCK_M):
        indices = (start + tl.arange(0, BLOCK_M))[:, None]
        rows = tl.load(sorted_rows + indices, indices < end, 0)
        accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k_start in range(0, IN_FEATURES, BLOCK_K):
            k = k_start + tl.arange(0, BLOCK_K)
            x_pointers = x + rows // TOP_K * IN_FEATURES + k[None, :]
            x_tile = tl.load(x_pointers, k[None, :] < IN_FEATURES, 0.0)
            weight_offsets = (expert * OUT_FEATURES + columns) * IN_FEATURES + k[:, None]
            weight_mask = (k[:, None] < IN_FEATURES) & column_mask
            weight_tile = tl.load(weights + weight_offsets, weight_mask, 0.0)
            accumulator = tl.dot(x_tile, weight_tile, accumulator, input_precision="ieee")
        tl.store(output + rows * OUT_FEATURES + columns, accumulator, (indices < end) & column_mask)
