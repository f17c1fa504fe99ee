"""MiniCPM-V's resampler: learned queries cross-attend to the patches of one or more frames."""

from collections.abc import Sequence

import torch
from torch import nn

HEAD_SIZE = 128
LAYER_NORM_EPS = 1e-6
NO_TEMPORAL_ID = -1  # the temporal id of a still image, which gets no temporal embedding


class Resampler(nn.Module):
    """Parameter names match the checkpoint. Position embeddings are computed in float32."""

    def __init__(self, num_queries: int, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(num_queries, hidden_size))
        self.kv_proj = nn.Linear(input_size, hidden_size, bias=False)
        self.ln_q = nn.LayerNorm(hidden_size, LAYER_NORM_EPS)
        self.ln_kv = nn.LayerNorm(hidden_size, LAYER_NORM_EPS)
        self.attn = nn.MultiheadAttention(hidden_size, hidden_size // HEAD_SIZE)
        self.ln_post = nn.LayerNorm(hidden_size, LAYER_NORM_EPS)
        self.proj = nn.Parameter(torch.empty(hidden_size, hidden_size))
        self.spatial_inv_freq: torch.Tensor
        self.temporal_inv_freq: torch.Tensor
        self.register_buffer(
            "spatial_inv_freq", _compute_inv_freq(hidden_size // 2), persistent=False
        )
        self.register_buffer("temporal_inv_freq", _compute_inv_freq(hidden_size), persistent=False)

    def forward(
        self, features: Sequence[torch.Tensor], temporal_ids: Sequence[int]
    ) -> torch.Tensor:
        """One (rows, columns, input_size) tensor per frame -> (num_queries, hidden_size)."""
        values = [self.ln_kv(self.kv_proj(frame_features)) for frame_features in features]
        keys = [
            self._add_position_embeddings(value, temporal_id)
            for value, temporal_id in zip(values, temporal_ids, strict=True)
        ]
        attention_output, _ = self.attn(
            self.ln_q(self.query),
            _concat_patches(keys),
            _concat_patches(values),
            need_weights=False,
        )
        return self.ln_post(attention_output) @ self.proj

    def _add_position_embeddings(self, value: torch.Tensor, temporal_id: int) -> torch.Tensor:
        """Add the embeddings of each patch's column, row and `temporal_id`, in float32."""
        rows, columns, _ = value.shape
        positions = torch.arange(max(rows, columns), device=value.device)
        spatial_embeddings = _compute_sincos(positions[:, None] * self.spatial_inv_freq)
        key = value.to(torch.float32, copy=True)
        column_half, row_half = key.chunk(2, -1)
        column_half += spatial_embeddings[:columns]
        row_half += spatial_embeddings[:rows, None]
        if temporal_id != NO_TEMPORAL_ID:
            key += _compute_sincos(temporal_id * self.temporal_inv_freq)
        return key.to(value.dtype)


def _compute_inv_freq(embedding_size: int) -> torch.Tensor:
    # The device is explicit because the module is constructed on the meta device.
    indices = torch.arange(embedding_size // 2, dtype=torch.float32, device="cpu")
    return 1 / 10000 ** (indices / (embedding_size / 2))


def _compute_sincos(angles: torch.Tensor) -> torch.Tensor:
    return torch.cat([angles.sin(), angles.cos()], -1)


def _concat_patches(frames: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([frame.flatten(0, 1) for frame in frames])
