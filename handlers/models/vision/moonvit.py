"""The MoonViT encoder and Kimi-VL's projector. transformers 4 implements neither."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from handlers.checkpoint import Weights
from handlers.layers.backends.device import DeviceConfig
from handlers.layers.linear import prepack_linears
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.grid import apply_rotary_emb
from handlers.models.vision.packing import (
    GridGroup,
    PackedImageEncoder,
    compute_packed_attention,
    compute_packed_rope,
    merge_patches,
    pack_patches,
)
from handlers.models.vision.pixels import patchify_image
from handlers.models.vision.vit import VitLayer, count_activations_per_patch

MAX_SIDE_PATCHES = 511  # the limit of the reference implementation's RoPE table
NORM_EPS = 1e-5
# `VitLayer` submodule -> the checkpoint modules that it is loaded from.
LAYER_NAMES = {
    "norm1": ["norm0"],
    "qkv": ["wqkv"],
    "proj": ["wo"],
    "norm2": ["norm1"],
    "fc1": ["mlp.fc0"],
    "fc2": ["mlp.fc1"],
}


class InterpolatedPositionEmbedding(nn.Module):
    def __init__(self, rows: int, columns: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns, hidden_size))

    def forward(self, rows: int, columns: int) -> torch.Tensor:
        """Interpolate the embeddings to (rows, columns, hidden_size), in float32.

        Bicubic interpolation is linear and separable, so it is two matrix products.
        """
        table = self.weight.float()
        table = _build_bicubic_matrix(table.shape[1], columns, table.device) @ table
        matrix = _build_bicubic_matrix(table.shape[0], rows, table.device)
        return (matrix @ table.flatten(1)).unflatten(1, (columns, -1))


def _build_bicubic_matrix(length: int, new_length: int, device: torch.device) -> torch.Tensor:
    identity = torch.eye(length, device=device)[None, None]
    return functional.interpolate(
        identity, (new_length, length), mode="bicubic", align_corners=False
    )[0, 0]


class PatchEmbedding(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        hidden_size = config["hidden_size"]
        self.proj = nn.Conv2d(3, hidden_size, config["patch_size"])
        self.pos_emb = InterpolatedPositionEmbedding(
            config["init_pos_emb_height"], config["init_pos_emb_width"], hidden_size
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """(images, 3, height, width) -> (images, rows, columns, hidden_size)."""
        kernel = self.proj.weight
        patches = patchify_image(pixels.to(kernel.dtype), kernel.shape[-1])
        x = functional.linear(patches, kernel.flatten(1), self.proj.bias)
        return x.add_(self.pos_emb(*x.shape[1:3]))


class Projector(nn.Module):
    def __init__(
        self, hidden_size: int, merge_shape: tuple[int, int], out_hidden_size: int
    ) -> None:
        super().__init__()
        self.merge_shape = merge_shape
        merged_size = hidden_size * merge_shape[0] * merge_shape[1]
        self.pre_norm = nn.LayerNorm(hidden_size, NORM_EPS)
        self.linear_1 = nn.Linear(merged_size, merged_size)
        self.linear_2 = nn.Linear(merged_size, out_hidden_size)

    def forward(self, x: torch.Tensor, groups: Sequence[GridGroup]) -> torch.Tensor:
        """Packed (patches, hidden_size) -> (tokens, out_hidden_size)."""
        merged = merge_patches(self.pre_norm(x), groups, *self.merge_shape)
        return self.linear_2(functional.gelu(self.linear_1(merged)))


class MoonViTEncoder(PackedImageEncoder):
    def __init__(self, config: Mapping[str, Any], out_hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = config["hidden_size"]
        self.intermediate_size = config["intermediate_size"]
        self.patch_size = config["patch_size"]
        num_heads = config["num_attention_heads"]
        self.head_size = self.hidden_size // num_heads
        merge_rows, merge_columns = config["merge_kernel_size"]
        self.token_size = merge_columns * self.patch_size, merge_rows * self.patch_size
        self.patch_embed = PatchEmbedding(config)
        self.blocks = nn.ModuleList(
            VitLayer(self.hidden_size, self.intermediate_size, num_heads, NORM_EPS)
            for _ in range(config["num_hidden_layers"])
        )
        self.final_layernorm = nn.LayerNorm(self.hidden_size, NORM_EPS)
        self.projector = Projector(self.hidden_size, (merge_rows, merge_columns), out_hidden_size)

    def forward(self, pixel_values: Iterable[torch.Tensor]) -> EncoderGenerator:
        x, groups = pack_patches(map(self.patch_embed, pixel_values))
        rotations = compute_packed_rope(groups, self.head_size, x.device)

        def compute_rotary_attention(
            query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> torch.Tensor:
            query, key = apply_rotary_emb(query, rotations), apply_rotary_emb(key, rotations)
            return compute_packed_attention(query, key, value, groups)

        for block in self.blocks:
            x = block(x, compute_rotary_attention)
            yield
        return self.projector(self.final_layernorm(x), groups)

    def estimate_pass_bytes(self, num_patches: int) -> int:
        activations_per_patch = count_activations_per_patch(
            self.hidden_size, self.intermediate_size
        )
        table = self.patch_embed.pos_emb.weight
        interpolation_bytes = (
            len(table) * MAX_SIDE_PATCHES * self.hidden_size * torch.float32.itemsize
        )
        return num_patches * activations_per_patch * table.itemsize + interpolation_bytes


def load_moonvit_encoder(
    config: Mapping[str, Any], weights: Weights, device_config: DeviceConfig
) -> MoonViTEncoder:
    with torch.device("meta"):
        encoder = MoonViTEncoder(config["vision_config"], config["text_config"]["hidden_size"])
    device, dtype = device_config.device, device_config.dtype
    vision_weights = weights.with_prefix("vision_tower.")
    vision_weights.with_prefix("patch_embed.").load_module(encoder.patch_embed, device, dtype)
    for index, block in enumerate(encoder.blocks):
        vision_weights.with_prefix(f"encoder.blocks.{index}.").load_module(
            block, device, dtype, LAYER_NAMES
        )
    vision_weights.with_prefix("encoder.final_layernorm.").load_module(
        encoder.final_layernorm, device, dtype
    )
    weights.with_prefix("multi_modal_projector.").load_module(encoder.projector, device, dtype)
    prepack_linears(encoder)
    return encoder
