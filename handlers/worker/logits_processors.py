"""Penalties, logit biases, constraint bitmasks and banned tokens, for a batch of rows."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from handlers.layers.backends.device import copy_to_device
from handlers.worker.sampling_state import SamplingState
from handlers.worker.types import SamplingRow


def apply_logits_processors(
    scores: Tensor, rows: list[SamplingRow], state: SamplingState
) -> Tensor:
    """Process float32 `scores` (num_rows, vocab_size), without modifying that tensor."""

    def apply_to(
        indices: list[int], process: Callable[[Tensor, list[SamplingRow], SamplingState], Tensor]
    ) -> Tensor:
        if not indices:
            return scores
        if len(indices) == len(rows):
            return process(scores, rows, state)
        index = copy_to_device(indices, scores.device)
        processed = process(scores.index_select(0, index), [rows[i] for i in indices], state)
        return scores.index_copy(0, index, processed)

    params = list(enumerate(row.params for row in rows))
    scores = apply_to([i for i, p in params if p.repetition_penalty != 1], _penalize_repetition)
    scores = apply_to([i for i, p in params if p.logit_bias], _add_logit_bias)
    scores = apply_to(
        [i for i, p in params if p.frequency_penalty or p.presence_penalty], _penalize_frequency
    )
    if any(row.token_bitmask is not None for row in rows):
        scores = _apply_token_bitmasks(scores, rows)
    for level in range(max(len(row.banned_token_ids) for row in rows)):
        banned = {
            index: row.banned_token_ids[level]
            for index, row in enumerate(rows)
            if level < len(row.banned_token_ids)
        }
        scores = _ban_tokens(scores, banned)
    return scores


def _penalize_repetition(scores: Tensor, rows: list[SamplingRow], state: SamplingState) -> Tensor:
    penalty = state.get_params(rows).repetition_penalty
    penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
    return torch.where(state.get_seen_counts(rows) > 0, penalized, scores)


def _add_logit_bias(scores: Tensor, rows: list[SamplingRow], state: SamplingState) -> Tensor:
    return state.get_logit_biases(rows).add_(scores)


def _penalize_frequency(scores: Tensor, rows: list[SamplingRow], state: SamplingState) -> Tensor:
    params, counts = state.get_params(rows), state.get_output_counts(rows).float()
    penalties = counts * params.frequency_penalty
    return scores - penalties.addcmul_(counts.clamp_(max=1), params.presence_penalty)


def _apply_token_bitmasks(scores: Tensor, rows: list[SamplingRow]) -> Tensor:
    num_rows, vocab_size = scores.shape
    words = np.full((num_rows, -(-vocab_size // 32)), -1, np.int32)
    for index, row in enumerate(rows):
        if row.token_bitmask is not None:
            words[index] = row.token_bitmask[: words.shape[1]]
    mask_bytes = copy_to_device(words.view(np.uint8), scores.device, np.uint8).int()
    biases = embedding(mask_bytes, _get_bitmask_bias_table(scores.device)).flatten(1)
    return biases[:, :vocab_size].add_(scores)


@cache
def _get_bitmask_bias_table(device: torch.device) -> Tensor:
    """(256, 8): for each value of a bitmask byte, -inf at its clear bits and 0 at the others."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return copy_to_device(np.where(bits, 0, -math.inf), device, np.float32)


def _ban_tokens(scores: Tensor, token_ids_by_row: dict[int, list[int]]) -> Tensor:
    """Set the banned scores to -inf, except in rows where that would leave no token."""
    vocab_size = scores.shape[1]
    flat_indices = np.concatenate(
        [np.array(ids, np.int64) + row * vocab_size for row, ids in token_ids_by_row.items()]
    )
    indices, original = copy_to_device(flat_indices, scores.device), scores.flatten()
    masked = original.index_fill(0, indices, -math.inf)
    is_exhausted = masked.view(-1, vocab_size).amax(-1) == -math.inf
    restored = torch.where(is_exhausted[indices // vocab_size], original[indices], -math.inf)
    return masked.index_copy_(0, indices, restored).view(-1, vocab_size)
