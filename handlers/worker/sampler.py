"""Turns a step's logits into tokens and logprobs, in float32, without blocking the host."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handlers.layers.backends.device import copy_to_device, record_event
from handlers.worker.logits_processors import apply_logits_processors
from handlers.worker.random_sampling import compute_sampling_weights, sample_inverse_cdf
from handlers.worker.sampling_state import SamplingState
from handlers.worker.types import (
    BeamRow,
    ModelRunnerOutput,
    Row,
    SampledToken,
    SamplingRow,
    ScoringRow,
    get_plain_token,
)

RowTokens = list[SampledToken] | None


@dataclass(frozen=True)
class _DeviceResult:
    """The result for the rows of one type. `parse` takes `tensors` as Python lists."""

    tensors: list[Tensor]
    parse: Callable[..., Iterator[RowTokens]]


class AsyncModelRunnerOutput:
    """A step's output, while the device computes it and copies it to pinned host memory."""

    def __init__(
        self, rows: list[Row], results: dict[type, _DeviceResult], device: torch.device
    ) -> None:
        self._rows, self._results = rows, results
        for result in results.values():
            result.tensors[:] = [tensor.to("cpu", non_blocking=True) for tensor in result.tensors]
        self._event = record_event(device)

    def wait_until_ready(self) -> None:
        if self._event:
            self._event.synchronize()
            self._event = None

    def get_output(self) -> ModelRunnerOutput:
        self.wait_until_ready()
        parsed = {
            row_type: result.parse(*(tensor.tolist() for tensor in result.tensors))
            for row_type, result in self._results.items()
        }
        return ModelRunnerOutput([next(parsed[type(row)]) for row in self._rows])


class Sampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.state = SamplingState(vocab_size, device)
        # The previous step's sampled ids, which the next step reads on the device.
        self._sampled_ids = torch.empty(0, dtype=torch.long, device=device)
        self._sampled_rows: list[SamplingRow] = []

    def sample_tokens(self, logits: Tensor, rows: list[Row]) -> AsyncModelRunnerOutput:
        methods: dict[type, Callable[[Tensor, list[Any]], _DeviceResult]] = {
            SamplingRow: self._sample_rows,
            BeamRow: self._rank_candidates,
            ScoringRow: _score_tokens,
        }
        results = {}
        for row_type, method in methods.items():
            if selected := [row for row in rows if type(row) is row_type]:
                indices = [row.logits_index for row in selected]
                results[row_type] = method(select_rows(logits, indices).float(), selected)
        return AsyncModelRunnerOutput(rows, results, logits.device)

    def get_pending_token_ids(self, sequence_ids: list[int]) -> Tensor:
        """The ids that the last `sample_tokens` call sampled for these sequences."""
        indices = {row.sequence_id: index for index, row in enumerate(self._sampled_rows)}
        return select_rows(self._sampled_ids, [indices[key] for key in sequence_ids])

    def _sample_rows(self, logits: Tensor, rows: list[SamplingRow]) -> _DeviceResult:
        scores = apply_logits_processors(logits, rows, self.state)
        max_scores, token_ids = _find_max(scores)
        if indices := [index for index, row in enumerate(rows) if row.params.temperature]:
            random_rows = [rows[index] for index in indices]
            weights = compute_sampling_weights(
                select_rows(scores, indices),
                self.state.get_params(random_rows),
                [row.params for row in random_rows],
            )
            uniform_samples = [row.uniform_sample for row in random_rows]
            sampled_ids = sample_inverse_cdf(
                weights, copy_to_device(uniform_samples, logits.device, np.float64)
            )
            token_ids.index_copy_(0, copy_to_device(indices, logits.device), sampled_ids)
        self._sampled_ids, self._sampled_rows = token_ids, rows

        def parse(
            max_scores: list[float], ids: list[int], logprobs: Any = None, *top: Any
        ) -> Iterator[RowTokens]:
            for index, row in enumerate(rows):
                if not math.isfinite(max_scores[index]):
                    yield None
                elif row.num_top_logprobs is None:
                    yield [get_plain_token(ids[index])]
                else:
                    top_logprobs = _parse_top_logprobs(top, index, row)
                    yield [SampledToken(ids[index], logprobs[index][0], top_logprobs)]

        tensors = [max_scores, token_ids]
        if any(row.num_top_logprobs is not None for row in rows):
            logprobs = logits.log_softmax(-1)
            tensors += [logprobs.gather(1, token_ids[:, None]), *_find_top_logprobs(logprobs, rows)]
        return _DeviceResult(tensors, parse)

    def _rank_candidates(self, logits: Tensor, rows: list[Any]) -> _DeviceResult:
        logprobs = logits.log_softmax(-1)
        num_candidates = min(max(row.num_candidates for row in rows), logits.shape[1])
        best = apply_logits_processors(logprobs, rows, self.state).topk(num_candidates)

        def parse(ids: Any, logprobs: Any, scores: Any, *top: Any) -> Iterator[RowTokens]:
            for index, row in enumerate(rows):
                top_logprobs = _parse_top_logprobs(top, index, row)
                candidates = zip(ids[index], logprobs[index], scores[index], strict=True)
                yield _discard_if_nan(
                    [
                        SampledToken(token_id, logprob, top_logprobs, score)
                        for token_id, logprob, score in islice(candidates, row.num_candidates)
                    ]
                )

        tensors = [best.indices, logprobs.gather(1, best.indices), best.values]
        return _DeviceResult([*tensors, *_find_top_logprobs(logprobs, rows)], parse)


def select_rows(tensor: Tensor, indices: list[int]) -> Tensor:
    """`tensor[indices]`. It is a view if the indices are 0, 1, 2 and so on."""
    if indices == list(range(len(indices))):
        return tensor[: len(indices)]
    return tensor.index_select(0, copy_to_device(indices, tensor.device))


def _score_tokens(logits: Tensor, rows: list[ScoringRow]) -> _DeviceResult:
    logprobs, vocab_size = logits.log_softmax(-1), logits.shape[1]
    flat_indices = [
        index * vocab_size + token_id
        for index, row in enumerate(rows)
        for token_id in row.token_ids
    ]

    def parse(logprobs: list[float], *top: Any) -> Iterator[RowTokens]:
        remaining = iter(logprobs)
        for index, row in enumerate(rows):
            top_logprobs = _parse_top_logprobs(top, index, row)
            yield _discard_if_nan(
                [
                    SampledToken(token_id, next(remaining), top_logprobs)
                    for token_id in row.token_ids
                ]
            )

    selected = logprobs.take(copy_to_device(flat_indices, logits.device))
    return _DeviceResult([selected, *_find_top_logprobs(logprobs, rows)], parse)


def _find_max(scores: Tensor) -> tuple[Tensor, Tensor]:
    if not scores.is_cpu:
        return scores.max(-1)
    token_ids = torch.from_numpy(scores.numpy().argmax(-1))  # torch's CPU argmax is not vectorized
    return scores.gather(1, token_ids[:, None])[:, 0], token_ids


def _find_top_logprobs(logprobs: Tensor, rows: list[Any]) -> tuple[Tensor, ...]:
    """Values and ids, or an empty tuple if no row requests any."""
    count = min(max(row.num_top_logprobs or 0 for row in rows), logprobs.shape[1])
    return logprobs.topk(count) if count else ()


def _parse_top_logprobs(top: Any, index: int, row: Row) -> tuple[tuple[int, float], ...]:
    if not row.num_top_logprobs:
        return ()
    values, token_ids = top
    return tuple(zip(token_ids[index], values[index], strict=True))[: row.num_top_logprobs]


def _discard_if_nan(tokens: list[SampledToken]) -> RowTokens:
    """One NaN or infinite logit makes all logprobs of its row NaN."""
    return None if tokens and math.isnan(tokens[0].logprob or 0.0) else tokens
