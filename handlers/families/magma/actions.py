"""Robot actions: seven values, each encoded as one of the last 256 base vocabulary tokens."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field, StrictBool

ACTION_DIM = 7  # x, y, z, roll, pitch, yaw, gripper
NUM_ACTION_TOKENS = 256
NUM_BINS = NUM_ACTION_TOKENS - 1  # each token represents a bin edge

_ACTION_LENGTH = Field(min_length=ACTION_DIM, max_length=ACTION_DIM)
_Quantile = Annotated[float, Field(ge=-1e9, le=1e9, allow_inf_nan=False)]


class ActionStats(BaseModel, frozen=True):
    """A robot's action statistics. Other keys of a `dataset_statistics.json` entry are ignored."""

    q01: Annotated[tuple[_Quantile, ...], _ACTION_LENGTH]
    q99: Annotated[tuple[_Quantile, ...], _ACTION_LENGTH]
    mask: Annotated[tuple[StrictBool, ...], _ACTION_LENGTH] = (True,) * ACTION_DIM

    def denormalize_action(self, action: Sequence[float]) -> list[float]:
        """Map each value from [-1, 1] to [`q01`, `q99`] where `mask` is true."""
        return [
            (value + 1) / 2 * (high - low) + low if scaled else value
            for value, low, high, scaled in zip(action, self.q01, self.q99, self.mask, strict=True)
        ]


def decode_action(token_ids: Sequence[int], num_base_tokens: int) -> list[float] | None:
    """Return bin centers in [-1, 1], or None unless `token_ids` is exactly seven action tokens."""
    edges = [num_base_tokens - 1 - token_id for token_id in token_ids]
    if len(edges) != ACTION_DIM or not all(0 <= edge < NUM_ACTION_TOKENS for edge in edges):
        return None
    return [(2 * min(edge, NUM_BINS - 1) + 1) / NUM_BINS - 1 for edge in edges]
