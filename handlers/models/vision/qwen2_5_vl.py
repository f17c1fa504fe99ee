"""The Qwen2.5-VL vision encoder and patch merger. Attribute names match the checkpoint's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from handlers.checkpoint import Weights
from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig
from handlers.layers.linear import prepack_linears
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.batching import apply_in_chunks
from handlers.models.vision.grid import apply_rotary_emb
from handlers.models.vision.packing import (
    GridGroup,
    PackedImageEncoder,
    compute_chunked_attention,
    compute_packed_attention,
    compute_packed_rope,
    merge_patches,
    pack_patches,
)
from handlers.models.vision.pixels import patchify_image
from handlers.models.vision.vit import count_activations_per_patch
from handlers.models.vision.windows import sort_into_windows

NORM_EPS = 1e-6
MLP_ALIGNMENT = 64


class AttentionMetadata(NamedTuple):
    """The positions and attention boundaries of packed patches."""

    rotations: torch.Tensor
    groups: Sequence[GridGroup]  # images if `is_full_attention`, else windows
    is_full_attention: bool


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float16:  # torch 2.5 squares in float16, which overflows
            return functional.rms_norm(
                x.float(), self.weight.shape, self.weight.float(), NORM_EPS
            ).half()
        return functional.rms_norm(x, self.weight.shape, self.weight, NORM_EPS)


class Attention(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size)
        self.proj = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: torch.Tensor, metadata: AttentionMetadata) -> EncoderGenerator:
        """Return the attention output before `proj`: (patches, heads, head_size)."""
        qkv = yield from apply_in_chunks(self._project_qkv, x, metadata.rotations)
        query, key, value = qkv.unbind(1)
        if metadata.is_full_attention:
            return (yield from compute_chunked_attention(query, key, value, metadata.groups))
        return compute_packed_attention(query, key, value, metadata.groups)

    def _project_qkv(self, x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, -1, 2 * rotations.shape[-1]))
        qkv[:, :2] = apply_rotary_emb(qkv[:, :2], rotations[:, None])
        return qkv

    def permute_rotary_channels(self, head_size: int) -> None:
        """Permute the query and key channels into the layout that `apply_rotary_emb` expects.

        In the checkpoint, the quarters of a head rotate by row, column, row and column, and
        channel i pairs with i + head_size / 2. The same permutation of both preserves the scores.
        """
        order = torch.arange(head_size).view(2, 2, -1).flip(1).permute(2, 1, 0).flatten()
        for tensor in (self.qkv.weight, self.qkv.bias):
            qk = tensor.data.unflatten(0, (3, -1, head_size))[:2]
            qk.copy_(qk[:, :, order])


class MLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size)
        self.up_proj = nn.Linear(hidden_size, intermediate_size)
        self.down_proj = nn.Linear(intermediate_size, hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(
            functional.silu(self.gate_proj(x), inplace=True).mul_(self.up_proj(x))
        )

    def pad_intermediate_size(self) -> None:
        """Zero-pad the intermediate size: fast GPU kernels need a multiple of 8, unlike 3420."""
        padding = -self.down_proj.in_features % MLP_ALIGNMENT
        for linear in (self.gate_proj, self.up_proj):
            linear.weight.data = functional.pad(linear.weight, (0, 0, 0, padding))
            linear.bias.data = functional.pad(linear.bias, (0, padding))
            linear.out_features += padding
        self.down_proj.weight.data = functional.pad(self.down_proj.weight, (0, padding))
        self.down_proj.in_features += padding


class VisionBlock(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.norm1, self.attn = RMSNorm(hidden_size), Attention(hidden_size)
        self.norm2, self.mlp = RMSNorm(hidden_size), MLP(hidden_size, intermediate_size)

    def forward(self, x: torch.Tensor, metadata: AttentionMetadata) -> EncoderGenerator:
        attention_output = yield from self.attn(self.norm1(x), metadata)
        return (yield from apply_in_chunks(self._apply_proj_and_mlp, x, attention_output))

    def _apply_proj_and_mlp(self, x: torch.Tensor, attention_output: torch.Tensor) -> torch.Tensor:
        x += self.attn.proj(attention_output.flatten(1))
        x += self.mlp(self.norm2(x))
        if x.dtype == torch.float16:  # one overflowed channel would make the whole patch NaN
            limit = torch.finfo(x.dtype).max
            x.clamp_(-limit, limit)
        return x


class PatchMerger(nn.Module):
    def __init__(self, hidden_size: int, merge_size: int, out_hidden_size: int) -> None:
        super().__init__()
        self.merge_size = merge_size
        merged_size = hidden_size * merge_size**2
        self.ln_q = RMSNorm(hidden_size)
        self.mlp = nn.Sequential(
            nn.Linear(merged_size, merged_size), nn.GELU(), nn.Linear(merged_size, out_hidden_size)
        )

    def forward(self, x: torch.Tensor, groups: Sequence[GridGroup]) -> EncoderGenerator:
        """Packed (patches, hidden_size) -> (tokens, out_hidden_size)."""
        merged = merge_patches(self.ln_q(x), groups, self.merge_size, self.merge_size)
        return apply_in_chunks(self.mlp, merged)


class PatchEmbedding(nn.Module):
    def __init__(self, hidden_size: int, num_frames: int, patch_size: int) -> None:
        super().__init__()
        self.proj = nn.Conv3d(3, hidden_size, (num_frames, patch_size, patch_size), bias=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """(images, 3, height, width) -> (images, rows, columns, hidden_size)."""
        kernel = self.proj.weight.sum(2)  # an image is repeated along the temporal axis
        return functional.linear(
            patchify_image(pixels.to(kernel.dtype), kernel.shape[-1]), kernel.flatten(1)
        )


class Qwen25VLEncoder(PackedImageEncoder):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.hidden_size = config["hidden_size"]
        self.intermediate_size = config["intermediate_size"]
        self.patch_size = config["patch_size"]
        self.head_size = self.hidden_size // config["num_heads"]
        merge_size = config["spatial_merge_size"]
        token_edge = self.patch_size * merge_size
        self.token_size = token_edge, token_edge
        self.window_size = config["window_size"] // token_edge * merge_size  # in patches
        self.full_attention_layers = frozenset(config["fullatt_block_indexes"])
        self.patch_embed = PatchEmbedding(
            self.hidden_size, config["temporal_patch_size"], self.patch_size
        )
        self.blocks = nn.ModuleList(
            VisionBlock(self.hidden_size, self.intermediate_size) for _ in range(config["depth"])
        )
        self.merger = PatchMerger(self.hidden_size, merge_size, config["out_hidden_size"])

    def forward(self, pixel_values: Iterable[torch.Tensor]) -> EncoderGenerator:
        x, image_groups = pack_patches(map(self.patch_embed, pixel_values))
        rotations = compute_packed_rope(image_groups, self.head_size, x.device)
        order, window_groups = sort_into_windows(image_groups, self.window_size, x.device)
        # Window order interleaves the images, so full attention must restore image order. A
        # single image needs no reordering, since attention is permutation-equivariant.
        is_interleaved = sum(group.num_grids for group in image_groups) > 1
        windowed = AttentionMetadata(rotations[order], window_groups, False)
        if not is_interleaved:
            rotations = windowed.rotations
        full = AttentionMetadata(rotations, image_groups, True)

        x = x[order]
        for index, block in enumerate(self.blocks):
            if index not in self.full_attention_layers:
                x = yield from block(x, windowed)
            elif is_interleaved:
                x = (yield from block(x[order.argsort()], full))[order]
            else:
                x = yield from block(x, full)
            yield
        return (yield from self.merger(x[order.argsort()], image_groups))

    def estimate_pass_bytes(self, num_patches: int) -> int:
        activations_per_patch = count_activations_per_patch(
            self.hidden_size, self.intermediate_size
        )
        return num_patches * activations_per_patch * self.merger.ln_q.weight.itemsize


def load_qwen2_5_vl_encoder(
    config: Mapping[str, Any], weights: Weights, device_config: DeviceConfig
) -> Qwen25VLEncoder:
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise CheckpointError(f"vision_config.hidden_act is {activation!r}; only silu is supported")
    with torch.device("meta"):
        encoder = Qwen25VLEncoder(config)
    weights.load_module(encoder, device_config.device, device_config.dtype)
    for module in encoder.modules():
        if isinstance(module, Attention):
            module.permute_rotary_channels(encoder.head_size)
        elif isinstance(module, MLP):
            module.pad_intermediate_size()
    prepack_linears(encoder)
    return encoder
