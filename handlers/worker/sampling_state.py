"""Per-sequence sampling state on the device: parameters, logit biases and token counts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from handlers.layers.backends.device import copy_to_device
from handlers.worker.types import SamplingRow


class ParamColumns(NamedTuple):
    """The `SamplingParams` of a batch, each of shape (num_rows, 1)."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    typical_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


@dataclass(slots=True)
class _Entry:
    index: int
    num_counted_tokens: int


class _StateTable:
    """A tensor with a row for each sequence that has needed one. It grows by doubling."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.empty(0, width, dtype=dtype, device=device)
        self.entries: dict[int, _Entry] = {}  # by sequence id
        self._free_indices: list[int] = []

    def allocate_row(self, sequence_id: int, num_counted_tokens: int = 0) -> Tensor:
        """Return the new row, which is not initialized."""
        if not self._free_indices:
            size, width = self.data.shape
            self.data = torch.cat([self.data, self.data.new_empty(max(size, 1), width)])
            self._free_indices += reversed(range(size, len(self.data)))
        index = self._free_indices.pop()
        self.entries[sequence_id] = _Entry(index, num_counted_tokens)
        return self.data[index]

    def free_row(self, sequence_id: int) -> None:
        if entry := self.entries.pop(sequence_id, None):
            self._free_indices.append(entry.index)

    def gather_rows(self, rows: list[SamplingRow]) -> Tensor:
        indices = [self.entries[row.sequence_id].index for row in rows]
        return self.data.index_select(0, copy_to_device(indices, self.data.device))


class SamplingState:
    """A sequence's state is uploaded on first use. After that, only its new tokens are."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._params = _StateTable(len(ParamColumns._fields), torch.float32, device)
        self._logit_biases = _StateTable(vocab_size, torch.float32, device)
        self._output_counts = _StateTable(vocab_size, torch.int32, device)
        self._seen_counts = _StateTable(vocab_size, torch.int32, device)

    @property
    def num_rows(self) -> int:
        return sum(len(table.entries) for table in self._get_tables())

    def free_sequence(self, sequence_id: int) -> None:
        for table in self._get_tables():
            table.free_row(sequence_id)

    def get_params(self, rows: list[SamplingRow]) -> ParamColumns:
        for row in rows:
            if row.sequence_id not in self._params.entries:
                values = [getattr(row.params, name) for name in ParamColumns._fields]
                uploaded = copy_to_device(values, self._device, np.float32)
                self._params.allocate_row(row.sequence_id).copy_(uploaded)
        return ParamColumns(*self._params.gather_rows(rows).split(1, 1))

    def get_logit_biases(self, rows: list[SamplingRow]) -> Tensor:
        """(num_rows, vocab_size)."""
        for row in rows:
            if row.sequence_id not in self._logit_biases.entries:
                bias = row.params.logit_bias
                token_ids = copy_to_device(list(bias), self._device)
                values = copy_to_device(list(bias.values()), self._device, np.float32)
                state_row = self._logit_biases.allocate_row(row.sequence_id)
                state_row.zero_().index_copy_(0, token_ids, values)
        return self._logit_biases.gather_rows(rows)

    def get_output_counts(self, rows: list[SamplingRow]) -> Tensor:
        """(num_rows, vocab_size): the occurrences of each token in the completion."""
        return self._count_tokens(self._output_counts, rows, [row.prompt_length for row in rows])

    def get_seen_counts(self, rows: list[SamplingRow]) -> Tensor:
        """As `get_output_counts`, but including the prompt of rows with `penalize_prompt`."""
        starts = [0 if row.params.penalize_prompt else row.prompt_length for row in rows]
        return self._count_tokens(self._seen_counts, rows, starts)

    def _count_tokens(
        self, table: _StateTable, rows: list[SamplingRow], starts: list[int]
    ) -> Tensor:
        """Add newly confirmed tokens to `table`, and draft tokens to the returned copy only."""
        confirmed, drafts = [], []
        for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
            if row.sequence_id not in table.entries:
                table.allocate_row(row.sequence_id, start).zero_()
            entry, end = table.entries[row.sequence_id], len(row.token_ids) - row.num_draft_tokens
            new_token_ids = row.token_ids[entry.num_counted_tokens : end]
            confirmed += [(entry.index, token_id) for token_id in new_token_ids if token_id >= 0]
            drafts += [(index, token_id) for token_id in row.token_ids[end:]]
            entry.num_counted_tokens = end
        _increment_counts(table.data, confirmed)
        counts = table.gather_rows(rows)
        _increment_counts(counts, drafts)
        return counts

    def _get_tables(self) -> tuple[_StateTable, ...]:
        return self._params, self._logit_biases, self._output_counts, self._seen_counts


def _increment_counts(counts: Tensor, coordinates: list[tuple[int, int]]) -> None:
    if coordinates:
        vocab_size = counts.shape[1]
        flat_indices = [row * vocab_size + token_id for row, token_id in coordinates]
        indices = copy_to_device(flat_indices, counts.device)
        counts.view(-1).index_add_(0, indices, counts.new_ones(len(indices)))
