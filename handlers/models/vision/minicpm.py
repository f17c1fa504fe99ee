"""MiniCPM-V's vision encoder: variable-resolution SigLIP, followed by the resampler."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from handlers.checkpoint import Weights
from handlers.layers.backends.device import DeviceConfig, get_batch_limits
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.batching import batch_by_shape, concatenate
from handlers.models.vision.pixels import Normalizer, patchify_image
from handlers.models.vision.resampler import Resampler
from handlers.models.vision.vit import load_siglip_layers

# Maximum patch count of one SigLIP or resampler forward pass. A slice has about 1,024 patches.
MAX_PATCHES = 20_480


@dataclass(frozen=True)
class ResamplerInput:
    """The input for one placeholder range: the corresponding slice of each frame in a group."""

    slices: Sequence[torch.Tensor]  # uint8 (height, width, 3)
    temporal_ids: Sequence[int]


def compute_position_buckets(num_patches: int, num_buckets: int) -> torch.Tensor:
    """Return the row or column index in the position table for each patch along one axis.

    This equals floor(num_buckets * i / num_patches), except at some ties, where the float32
    arithmetic used in training gives one less. It is therefore computed in float32 on the CPU.
    """
    step = (1 / torch.tensor(num_patches, dtype=torch.float32)).item()
    coordinates = torch.arange(0, 1 - 1e-6, step, dtype=torch.float32)
    boundaries = torch.arange(1 / num_buckets, 1, 1 / num_buckets, dtype=torch.float32)
    return torch.bucketize(coordinates, boundaries, right=True)


class MiniCPMVisionEncoder(nn.Module):
    def __init__(
        self,
        config: Mapping[str, Any],
        preprocessor_config: Mapping[str, Any],
        weights: Weights,
        device_config: DeviceConfig,
    ) -> None:
        super().__init__()
        vision_config = dict(config["vision_config"])
        layer_weights = weights.with_prefix("vpm.encoder.layers.")
        if config.get("drop_vision_last_layer", True):
            vision_config["num_hidden_layers"] -= 1
            layer_weights.ignore_tensors(rf"^{vision_config['num_hidden_layers']}\.")
        self._device, self._dtype = device, dtype = device_config.device, device_config.dtype
        self._hidden_size = hidden_size = vision_config["hidden_size"]
        self._intermediate_size: int = vision_config["intermediate_size"]
        self._output_size: int = config["hidden_size"]
        self.patch_size: int = vision_config["patch_size"]
        self.num_queries: int = config.get("query_num", 64)
        self._num_buckets: int = vision_config["image_size"] // self.patch_size
        self._normalize = Normalizer(
            tuple(preprocessor_config.get("norm_mean", [0.5] * 3)),
            tuple(preprocessor_config.get("norm_std", [0.5] * 3)),
        )

        with torch.device("meta"):
            self.patch_embedding = nn.Conv2d(3, hidden_size, self.patch_size)
            position_table = torch.empty(self._num_buckets**2, hidden_size)
            self.position_embedding = nn.Embedding.from_pretrained(position_table)
            self.post_layernorm = nn.LayerNorm(
                hidden_size, vision_config.get("layer_norm_eps", 1e-6)
            )
            self.resampler = Resampler(self.num_queries, hidden_size, self._output_size)
        for prefix, module in {
            "vpm.embeddings.patch_embedding.": self.patch_embedding,
            "vpm.embeddings.position_embedding.": self.position_embedding,
            "vpm.post_layernorm.": self.post_layernorm,
            "resampler.": self.resampler,
        }.items():
            weights.with_prefix(prefix).load_module(module, device, dtype)
        self.layers = load_siglip_layers(vision_config, layer_weights, device_config)
        self._max_batch_patches = min(get_batch_limits(device).encoder_batch_patches, MAX_PATCHES)

    def estimate_memory_bytes(self, num_tokens: int) -> int:
        """Return the peak memory of an `encode` call that produces `num_tokens` embeddings."""
        # The resampler usually dominates: besides SigLIP's output, it holds its keys and values
        # per frame, concatenated and projected. The output embeddings are held twice.
        resampler_numel = 7 * self._output_size + 2 * self._hidden_size
        layer_numel = 8 * self._hidden_size + 2 * self._intermediate_size
        numel = MAX_PATCHES * max(resampler_numel, layer_numel) + 2 * num_tokens * self._output_size
        return numel * self._dtype.itemsize

    def encode(self, inputs: Sequence[ResamplerInput]) -> EncoderGenerator:
        """Encode `inputs`. Slices of equal shape share forward passes, also across inputs.

        The inputs are sorted by slice shape. The slices of one input stay adjacent, so that each
        input is resampled as soon as possible and the SigLIP features held in memory are bounded.
        """
        order = sorted(
            range(len(inputs)),
            key=lambda index: sorted({pixels.shape for pixels in inputs[index].slices}),
        )
        slices = (pixels for index in order for pixels in inputs[index].slices)
        batches = batch_by_shape(slices, self._max_batch_patches * 3 * self.patch_size**2)
        pending_features: deque[torch.Tensor] = deque()
        embeddings = {}
        for index in order:
            num_frames = len(inputs[index].slices)
            while len(pending_features) < num_frames:
                pending_features.extend((yield from self._encode_slices(next(batches))))
            embeddings[index] = self.resampler(
                [pending_features.popleft() for _ in range(num_frames)], inputs[index].temporal_ids
            )
            yield
        return concatenate(embeddings[index] for index in range(len(inputs)))

    def _encode_slices(self, slices: torch.Tensor) -> Generator[None, None, torch.Tensor]:
        """uint8 (batch, height, width, 3) -> (batch, rows, columns, hidden_size)"""
        pixels = self._normalize(slices, self._device).to(self._dtype)
        patches = patchify_image(pixels, self.patch_size)
        grid = patches.shape[1:3]
        rows, columns = (compute_position_buckets(length, self._num_buckets) for length in grid)
        position_ids = (rows[:, None] * self._num_buckets + columns).to(self._device)
        hidden_states = functional.linear(
            patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias
        )
        hidden_states = hidden_states.add_(self.position_embedding(position_ids)).flatten(1, 2)
        for layer in self.layers:
            hidden_states = layer(hidden_states)
            yield
        return self.post_layernorm(hidden_states).unflatten(1, grid)
