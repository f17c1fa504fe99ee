"""Rotary position embeddings. Angles are always computed in float32."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from handlers.layers.backends.device import DeviceConfig
from handlers.layers.forward_batch import ForwardBatch


class RotaryEmbedding(nn.Module):
    """The default, llama3 and longrope variants, from transformers' `rope_parameters`."""

    def __init__(
        self,
        parameters: Mapping[str, Any],
        rotary_dim: int,
        context_length: int,
        device_config: DeviceConfig,
    ) -> None:
        super().__init__()
        original_length = parameters["original_max_position_embeddings"]
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        short = long = 1 / parameters["rope_theta"] ** exponents
        self._attention_factor = 1.0
        if parameters["rope_type"] == "llama3":
            # Low frequencies are divided by `factor`, high ones are kept, the rest interpolate.
            num_rotations = original_length * short / (2 * math.pi)
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            smooth = ((num_rotations - low) / (high - low)).clamp(0, 1)
            short = long = (1 - smooth) * short / parameters["factor"] + smooth * short
        elif parameters["rope_type"] == "longrope":
            short = short / torch.tensor(parameters["short_factor"])
            long = long / torch.tensor(parameters["long_factor"])
            factor = max(parameters.get("factor") or context_length / original_length, 1)
            default = math.sqrt(1 + math.log(factor) / math.log(original_length))
            self._attention_factor = parameters.get("attention_factor") or default
        frequencies = torch.stack([short, long])  # (2, rotary_dim / 2)
        # Negated frequencies give the first half its negative sines, and leave the cosines equal.
        self._frequencies = torch.cat([-frequencies, frequencies], 1).to(device_config.device)
        self._dtype = device_config.dtype

    def forward(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each (num_rows, 1, rotary_dim)."""
        angles = (self._frequencies[batch.uses_long_rope] * batch.positions[:, None])[:, None]
        cos, sin = angles.cos() * self._attention_factor, angles.sin() * self._attention_factor
        return cos.to(self._dtype), sin.to(self._dtype)
