"""Stacked MLPs, from which every multi_token projector is built."""

import re
from collections.abc import Sequence
from typing import Self

import torch
from torch import nn
from torch.nn import functional

from handlers.checkpoint import Weights


class StackedLinear(nn.Module):
    """Linear layers of equal shape, evaluated with one batched matrix product."""

    def __init__(self, layers: Sequence[Weights], input_size: int, device: torch.device) -> None:
        """Each element of `layers` contains a `weight` and a `bias`."""
        super().__init__()
        self.output_size = layers[0].get_shape("weight")[0]
        weight = torch.empty(len(layers), self.output_size, input_size, device=device)
        bias = torch.empty(len(layers), 1, self.output_size, device=device)
        for index, layer in enumerate(layers):
            weight[index] = layer.get_tensor("weight", (self.output_size, input_size))
            bias[index] = layer.get_tensor("bias", (self.output_size,))
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = nn.Parameter(bias, requires_grad=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """(num_layers, rows, input_size) -> (num_layers, rows, output_size)"""
        return torch.baddbmm(self.bias, inputs, self.weight.mT)


class StackedMLP(nn.Module):
    """MLPs of equal shape, with GELU between their layers, that are applied to the same input."""

    def __init__(
        self, layer_weights: Sequence[Sequence[Weights]], input_size: int, device: torch.device
    ) -> None:
        """`layer_weights[layer_index][mlp_index]` contains a `weight` and a `bias`."""
        super().__init__()
        self.num_mlps = len(layer_weights[0])
        self.output_size = input_size
        self.layers = nn.ModuleList()
        for weights in layer_weights:
            layer = StackedLinear(weights, self.output_size, device)
            self.layers.append(layer)
            self.output_size = layer.output_size

    @classmethod
    def from_sequentials(
        cls,
        sequentials: Sequence[Weights],
        linear_indices: Sequence[int],
        input_size: int,
        device: torch.device,
    ) -> Self:
        """Load `nn.Sequential` state dicts whose linear layers are at `linear_indices`."""
        layer_weights = [
            [sequential.with_prefix(f"{index}.") for sequential in sequentials]
            for index in linear_indices
        ]
        return cls(layer_weights, input_size, device)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """(batch, rows, input_size) -> (batch, num_mlps * rows, output_size)"""
        hidden_states = features.flatten(0, 1).expand(self.num_mlps, -1, -1)
        for index, layer in enumerate(self.layers):
            hidden_states = layer(functional.gelu(hidden_states) if index else hidden_states)
        return hidden_states.unflatten(1, features.shape[:2]).transpose(0, 1).flatten(1, 2)


def split_module_list(weights: Weights) -> list[Weights]:
    """Split an `nn.ModuleList` state dict. A missing index later fails as a missing tensor."""
    return [weights.with_prefix(f"{index}.") for index in range(get_max_module_index(weights) + 1)]


def get_max_module_index(weights: Weights) -> int:
    matches = (re.match(r"\d+", name) for name in weights.get_names())
    return max((int(match[0]) for match in matches if match), default=0)
