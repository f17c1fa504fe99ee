"""Flattens the chunks of a step into the host buffer of a `ForwardBatch`."""

from array import array

import numpy as np

from handlers.layers.forward_batch import NUM_COLUMNS
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.worker.types import ScheduledChunk


def reorder_batch(chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
    """Put chunks of similar shape together: pending tokens, other decodes, prefills, trees."""
    return sorted(
        chunks,
        key=lambda chunk: (
            bool(chunk.parents),
            len(chunk.token_ids),
            not chunk.has_pending_token,
            -chunk.start,
        ),
    )


def prepare_inputs(
    chunks: list[ScheduledChunk], num_rows: int, max_short_rope_length: float, null_block: int
) -> np.ndarray:
    """Rows beyond the chunks' tokens are padding, which reads and writes `null_block`."""
    token_ids: list[int] = []
    block_table = array("q", [null_block])
    metadata: list[int] = []
    for chunk in chunks:
        row = len(token_ids)
        metadata += (len(chunk.token_ids), chunk.start - row, chunk.prompt_length, len(block_table))
        token_ids += chunk.token_ids
        block_table += chunk.block_table

    buffer = np.zeros(NUM_COLUMNS * num_rows + len(block_table), np.int64)
    table = buffer[NUM_COLUMNS * num_rows :]
    table[:] = block_table
    columns = buffer[: NUM_COLUMNS * num_rows].reshape(NUM_COLUMNS, num_rows)
    ids, positions, uses_long_rope, cache_indices, _, table_offsets = columns[:, : len(token_ids)]

    per_chunk = np.array(metadata, np.int64).reshape(-1, 4).T
    index_shifts, prompt_lengths, table_offsets[:] = per_chunk[1:].repeat(per_chunk[0], 1)
    ids[:] = np.maximum(token_ids, 0)
    positions[:] = cache_indices[:] = index_shifts + np.arange(len(token_ids))
    for chunk, end_row in zip(chunks, per_chunk[0].cumsum().tolist(), strict=True):
        if chunk.parents:
            root_row = end_row - len(chunk.parents)
            positions[root_row:end_row] = positions[root_row] + _compute_depths(chunk.parents)
    # As in transformers, a prompt switches to `long_factor` as a whole, and a completion from the
    # first token beyond the limit.
    uses_long_rope[:] = np.maximum(prompt_lengths, positions + 1) > max_short_rope_length

    *_, cache_indices, slot_mapping, table_offsets = columns  # including the padding rows
    block_ids = table[table_offsets + cache_indices // BLOCK_SIZE]
    slot_mapping[:] = block_ids * BLOCK_SIZE + cache_indices % BLOCK_SIZE
    return buffer


def _compute_depths(parents: list[int]) -> np.ndarray:
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)
    return np.array(depths)
