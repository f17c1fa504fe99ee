"""The vision encoder of SmolVLM and Idefics3: SigLIP and a pixel-shuffle connector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from handlers.checkpoint import Weights
from handlers.layers.backends.device import DeviceConfig, get_batch_limits
from handlers.layers.linear import prepack_linears
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.pixels import patchify_image
from handlers.models.vision.vit import load_siglip_layers

# The defaults of transformers' `Idefics3VisionConfig`.
VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class SmolVLMEncoder(nn.Module):
    """Encodes square tiles independently, with one token per `scale_factor`**2 patches."""

    def __init__(
        self,
        config: Mapping[str, Any],
        text_hidden_size: int,
        weights: Weights,
        device_config: DeviceConfig,
    ) -> None:
        super().__init__()
        vision_config = VISION_DEFAULTS | config["vision_config"]
        self.hidden_size = hidden_size = vision_config["hidden_size"]
        self.intermediate_size = vision_config["intermediate_size"]
        self.patch_size = patch_size = vision_config["patch_size"]
        self.grid_size = vision_config["image_size"] // patch_size  # patches per tile edge
        self.scale_factor = config.get("scale_factor", 2)
        self.num_tile_patches = self.grid_size**2
        self.num_tile_tokens = (self.grid_size // self.scale_factor) ** 2
        device, dtype = device_config.device, device_config.dtype

        vision_weights = weights.with_prefix("vision_model.")
        get_tensor = vision_weights.with_prefix("embeddings.").get_tensor
        kernel = get_tensor("patch_embedding.weight", (hidden_size, 3, patch_size, patch_size))
        bias = get_tensor("patch_embedding.bias", (hidden_size,))
        positions = get_tensor("position_embedding.weight", (self.num_tile_patches, hidden_size))
        self.patch_weight = nn.Parameter(kernel.flatten(1).to(device, dtype, copy=True), False)
        # The position embeddings with the patch embedding's bias folded in.
        self.patch_bias = nn.Parameter((positions.float() + bias.float()).to(device, dtype), False)
        self.layers = load_siglip_layers(
            vision_config, vision_weights.with_prefix("encoder.layers."), device_config
        )
        with torch.device("meta"):
            self.post_layernorm = nn.LayerNorm(
                hidden_size, vision_config.get("layer_norm_eps", 1e-6)
            )
            self.connector = nn.Linear(
                hidden_size * self.scale_factor**2, text_hidden_size, bias=False
            )
        vision_weights.with_prefix("post_layernorm.").load_module(
            self.post_layernorm, device, dtype
        )
        weights.with_prefix("connector.modality_projection.proj.").load_module(
            self.connector, device, dtype
        )
        prepack_linears(self)

    def forward(self, pixel_values: torch.Tensor) -> EncoderGenerator:
        """Normalized (tiles, 3, edge, edge) -> (tiles * num_tile_tokens, text_hidden_size)."""
        edge = self.grid_size * self.patch_size  # a 384-pixel tile has 6 pixels beyond its patches
        pixel_values = pixel_values[..., :edge, :edge].to(self.patch_weight.dtype)
        patches = patchify_image(pixel_values, self.patch_size).flatten(1, 2)
        hidden_states = functional.linear(patches, self.patch_weight).add_(self.patch_bias)
        del pixel_values, patches
        for layer in self.layers:
            hidden_states = layer(hidden_states)
            yield
        tokens_per_edge = self.grid_size // self.scale_factor
        grid = self.post_layernorm(hidden_states).view(
            len(hidden_states), tokens_per_edge, self.scale_factor, tokens_per_edge, -1
        )
        return self.connector(grid.transpose(2, 3).flatten(3).flatten(0, 2))

    @property
    def max_batch_tiles(self) -> int:
        """The number of tiles per forward pass that the device's patch budget allows."""
        max_patches = get_batch_limits(self.patch_weight.device).encoder_batch_patches
        return max(max_patches // self.num_tile_patches, 1)

    def estimate_peak_bytes(self) -> int:
        """Return the activation memory of a full batch. A larger image takes several passes."""
        num_patches = self.max_batch_tiles * self.num_tile_patches
        activations_per_patch = 8 * self.hidden_size + 2 * self.intermediate_size
        return num_patches * activations_per_patch * self.patch_weight.itemsize
