"""The device-side inputs of one forward pass."""

from dataclasses import dataclass, fields
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class ForwardBatch:
    """Views of one int64 buffer, which reaches the device in a single copy.

    Every field but `block_table` is a column of shape (num_rows,), with one row for each token.
    """

    token_ids: Tensor
    positions: Tensor  # RoPE positions
    uses_long_rope: Tensor  # selects longrope's second set of frequencies
    cache_indices: Tensor  # index in the sequence's KV cache; differs from `positions` in a tree
    slot_mapping: Tensor  # index in the whole KV cache
    table_offsets: Tensor  # start of the sequence's blocks in `block_table`
    block_table: Tensor  # the block ids of all sequences, concatenated

    @classmethod
    def view(cls, buffer: Tensor, num_rows: int) -> Self:
        columns = buffer[: NUM_COLUMNS * num_rows].view(NUM_COLUMNS, num_rows)
        return cls(*columns.unbind(), buffer[NUM_COLUMNS * num_rows :])  # type: ignore[call-arg]


NUM_COLUMNS = len(fields(ForwardBatch)) - 1
