"""Temperature, top-k, top-p, min-p and typical-p sampling, with different parameters per row."""

import math

import numpy as np
import torch
from torch import Tensor

from handlers.worker.sampling_state import ParamColumns
from handlers.worker.types import SamplingParams


def compute_sampling_weights(
    scores: Tensor, columns: ParamColumns, params: list[SamplingParams]
) -> Tensor:
    """Unnormalized probabilities of at most 1, after the filters in transformers' order.

    `params` is the host's copy of `columns`. It decides which filters the batch needs.
    """
    weights = ((scores - scores.amax(-1, keepdim=True)) / columns.temperature).exp_()
    max_top_k = max(row.top_k for row in params)
    if any(row.top_p < 1 and not row.top_k for row in params):
        ranked = _sort_descending(weights)
    elif max_top_k:
        ranked = weights.topk(max_top_k).values
    if max_top_k:
        cutoff = ranked.gather(1, (columns.top_k.long() - 1).clamp_(min=0))
        weights = weights * (weights >= cutoff * (columns.top_k > 0))
    if any(row.top_p < 1 for row in params):
        last = _find_cumsum_cutoff(ranked, columns.top_p * weights.sum(-1, keepdim=True))
        weights = weights * (weights >= ranked.gather(1, last) * (columns.top_p < 1))
    if any(row.min_p for row in params):
        weights = weights * (weights >= columns.min_p)
    if any(row.typical_p < 1 for row in params):
        probabilities = weights / weights.sum(-1, keepdim=True)
        entropy = torch.special.entr(probabilities).sum(-1, keepdim=True)
        distances = (probabilities.log() + entropy).abs()
        ranked, order = distances.sort(-1)
        last = _find_cumsum_cutoff(probabilities.gather(1, order), columns.typical_p)
        cutoff = torch.where(columns.typical_p < 1, ranked.gather(1, last), math.inf)
        weights = weights * (distances <= cutoff)
    return weights


def sample_inverse_cdf(weights: Tensor, uniform_samples: Tensor) -> Tensor:
    # Integer sums are exact in any order, so a token of weight zero is never selected.
    cumulative = (weights * 2.0**34).long().cumsum(-1)
    targets = (uniform_samples[:, None] * cumulative[:, -1:]).long()
    token_ids = torch.searchsorted(cumulative, targets, right=True)[:, 0]
    return token_ids.clamp_(max=weights.shape[1] - 1)


def _find_cumsum_cutoff(values: Tensor, totals: Tensor) -> Tensor:
    """The first column at which each row's cumulative sum reaches its total."""
    return (values.cumsum(-1) < totals).sum(-1, keepdim=True).clamp_(max=values.shape[1] - 1)


def _sort_descending(values: Tensor) -> Tensor:
    if not values.is_cpu:
        return values.sort(-1, descending=True).values
    return -torch.from_numpy(np.sort(-values.numpy()))  # torch's CPU sort is not vectorized
