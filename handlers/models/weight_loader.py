"""Builds decoder layers from checkpoint tensors, fusing projections as it loads them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from handlers.checkpoint import Weights
from handlers.layers.backends.device import DeviceConfig
from handlers.layers.backends.torch_backend import RMSNormWeights
from handlers.layers.linear import TorchLinear, make_linear


@dataclass(frozen=True)
class WeightLoader:
    """Loads the tensors under one prefix onto one device."""

    weights: Weights
    device_config: DeviceConfig

    def with_prefix(self, prefix: str) -> Self:
        return replace(self, weights=self.weights.with_prefix(prefix))

    def load_norm(self, name: str, size: int, eps: float) -> RMSNormWeights:
        weight = self.weights.get_tensor(f"{name}.weight", (size,))
        return RMSNormWeights(self.device_config.to_device(weight), eps)

    def load_stacked(self, output_sizes: dict[str, int], suffix: str, *shape: int) -> Tensor:
        """The tensors of several projections, concatenated along the output dimension."""
        parts = [
            self.weights.get_tensor(name + suffix, (size, *shape))
            for name, size in output_sizes.items()
        ]
        if self.device_config.load_bits == 16:  # concatenate on the device, not in host memory
            parts = [self.device_config.to_device(part) for part in parts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def load_linear(
        self, input_size: int, output_sizes: dict[str, int], *, bias: bool = False
    ) -> nn.Module:
        weight = self.load_stacked(output_sizes, ".weight", input_size)
        biases = self.load_stacked(output_sizes, ".bias") if bias else None
        if weight.is_meta:  # no values to quantize, so validation does not need bitsandbytes
            return TorchLinear(weight, biases)
        return make_linear(weight, biases, self.device_config)
