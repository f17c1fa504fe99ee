"""The pre-norm vision transformer layer used by SigLIP and its derivatives."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from handlers.checkpoint import Weights
from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig
from handlers.layers.backends.vision_attention import compute_attention
from handlers.layers.linear import linear_gelu, prepack_linears

# `VitLayer` submodule -> the checkpoint modules that it is loaded from.
SIGLIP_NAMES = {
    "norm1": ["layer_norm1"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "proj": ["self_attn.out_proj"],
    "norm2": ["layer_norm2"],
    "fc1": ["mlp.fc1"],
    "fc2": ["mlp.fc2"],
}

# Maps query, key and value to the attention output, all of shape (..., heads, head_size).
AttentionFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class VitLayer(nn.Module):
    """Full attention within each image, followed by an MLP with tanh GELU."""

    def __init__(
        self, hidden_size: int, intermediate_size: int, num_heads: int, eps: float
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.norm1 = nn.LayerNorm(hidden_size, eps)
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size)
        self.proj = nn.Linear(hidden_size, hidden_size)
        self.norm2 = nn.LayerNorm(hidden_size, eps)
        self.fc1 = nn.Linear(hidden_size, intermediate_size)
        self.fc2 = nn.Linear(intermediate_size, hidden_size)

    def forward(
        self, hidden_states: torch.Tensor, attention: AttentionFunction = compute_attention
    ) -> torch.Tensor:
        """(batch, patches, hidden_size) -> the same shape. `attention` may use another layout."""
        qkv = self.qkv(self.norm1(hidden_states)).unflatten(-1, (3, self.num_heads, -1))
        hidden_states = self.proj(attention(*qkv.unbind(-3)).flatten(-2)).add_(hidden_states)
        del qkv
        intermediate = linear_gelu(self.fc1, self.norm2(hidden_states))
        return self.fc2(intermediate).add_(hidden_states)


def count_activations_per_patch(hidden_size: int, intermediate_size: int) -> int:
    """Return the peak activation count per patch of a RoPE layer, allowing for fragmentation."""
    return max(14 * hidden_size, 5 * hidden_size + 5 * intermediate_size // 2)


def load_siglip_layers(
    config: Mapping[str, Any], weights: Weights, device_config: DeviceConfig
) -> nn.ModuleList:
    """Load and prepack the layers of a SigLIP `vision_config` from a view of `encoder.layers.`."""
    activation = config.get("hidden_act", "gelu_pytorch_tanh")
    if activation != "gelu_pytorch_tanh":
        raise CheckpointError(
            f"vision_config.hidden_act is {activation!r}; only gelu_pytorch_tanh is supported"
        )
    hidden_size, eps = config["hidden_size"], config.get("layer_norm_eps", 1e-6)
    device, dtype = device_config.device, device_config.dtype
    layers = nn.ModuleList()
    for index in range(config["num_hidden_layers"]):
        with torch.device("meta"):
            layer = VitLayer(
                hidden_size, config["intermediate_size"], config["num_attention_heads"], eps
            )
        layers.append(
            weights.with_prefix(f"{index}.").load_module(layer, device, dtype, SIGLIP_NAMES)
        )
        prepack_linears(layer)
    return layers
