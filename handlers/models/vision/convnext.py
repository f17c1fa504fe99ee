"""Magma's vision encoder: ConvNeXt over a grid of crops, one embedding per feature map position."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.convnext import ConvNeXt
from torch import nn

from handlers.checkpoint import Weights
from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig, get_batch_limits
from handlers.layers.linear import prepack_linears
from handlers.models.encoder import EncoderGenerator
from handlers.models.vision.batching import batch_by_shape, concatenate
from handlers.models.vision.pixels import Normalizer

NUM_STAGES = 4
STEM_STRIDE = 4
OUTPUT_STRIDE = 32  # input pixels per position of the last feature map, along each axis
LAYER_NORM_EPS = 1e-5  # not stored in the checkpoint; smaller ConvNeXt models use 1e-6
MAX_BATCH_CROPS = 8  # bounds the activation memory
# ConvNeXt has no patches; `encoder_batch_patches` is converted to pixels with a typical ViT patch.
PIXELS_PER_PATCH = 16**2


@dataclass(frozen=True)
class TiledImage:
    pixels: torch.Tensor  # (height, width, 3) in [0, 255]: original uint8 or resized float32
    rows: int
    columns: int


def resize_bilinear(pixels: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """(height, width, 3) -> float32 (*size, 3). Antialiasing or rounding would change outputs."""
    channels = [  # one channel at a time, to limit the size of the float32 copy
        F.interpolate(channel[None, None].float(), size, mode="bilinear", align_corners=False)
        for channel in pixels.unbind(-1)
    ]
    return torch.stack(channels, -1)[0, 0]


class MagmaProjector(nn.Module):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.proj = nn.Sequential(
            nn.Linear(input_size, output_size), nn.GELU(), nn.Linear(output_size, output_size)
        )
        self.row_seperator = nn.Parameter(torch.empty(1, 1, output_size))  # checkpoint's spelling

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.proj(features)


class ConvNeXtEncoder(nn.Module):
    def __init__(
        self,
        config: Mapping[str, Any],
        preprocessor_config: Mapping[str, Any],
        weights: Weights,
        device_config: DeviceConfig,
    ) -> None:
        super().__init__()
        vision_config = config["vision_config"]
        strategy = _get_config_option(vision_config, "img_anyres_strategy", "crop", "global")
        _get_config_option(vision_config, "mm_projector_type", "mlp2x_gelu")
        _get_config_option(vision_config, "mm_use_row_seperator", True)
        self._split_into_crops = strategy == "crop"
        self.crop_size: int = preprocessor_config.get("base_img_size", 512)
        self.max_crops: int = preprocessor_config.get("num_crops", 4)
        self._normalize = Normalizer.from_config(preprocessor_config)
        self._device, self._dtype = device, dtype = device_config.device, device_config.dtype

        clip_weights = weights.with_prefix("vision_tower.clip_vision_model.")
        clip_weights.ignore_tensors(r"(trunk\.head\.norm\.(weight|bias)|head\.proj\.weight)")
        trunk_weights = clip_weights.with_prefix("trunk.").with_renamed_keys(_rename_layer_scale)
        depths, hidden_sizes = _infer_stage_sizes(trunk_weights)
        output_size = config["text_config"]["hidden_size"]
        with torch.device("meta"):
            trunk = ConvNeXt(
                depths=depths, dims=hidden_sizes, norm_eps=LAYER_NORM_EPS, num_classes=0
            )
            projector = MagmaProjector(hidden_sizes[-1], output_size)
        del trunk.head
        self.trunk = trunk_weights.load_module(trunk, device, dtype)
        self.trunk.to(memory_format=torch.channels_last)  # avoids copies in the norms and MLPs
        projector_weights = weights.with_prefix("multi_modal_projector.")
        self.projector = projector_weights.load_module(projector, device, dtype)
        prepack_linears(self)

        self._stem_size, self._output_size = hidden_sizes[0], output_size
        self._max_batch_pixels = min(
            get_batch_limits(device).encoder_batch_patches * PIXELS_PER_PATCH,
            MAX_BATCH_CROPS * self.crop_size**2,
        )

    def estimate_memory_bytes(self, num_tokens: int) -> int:
        """Return the peak memory of an `encode` call that produces `num_tokens` embeddings."""
        # The first stage has the largest activations: three tensors of its hidden size and two of
        # its MLP's intermediate size are live at once. The factor of 16 includes fragmentation.
        max_pixels = max(self._max_batch_pixels, self.max_crops * self.crop_size**2)
        activation_numel = max_pixels // STEM_STRIDE**2 * self._stem_size * 16
        # The embeddings are held as feature maps, per image, and concatenated.
        return (activation_numel + 3 * num_tokens * self._output_size) * self._dtype.itemsize

    def count_tokens(self, image: TiledImage) -> int:
        map_size = self.crop_size // OUTPUT_STRIDE
        return map_size * image.rows * (map_size * image.columns + 1)

    def encode(self, images: Sequence[TiledImage]) -> EncoderGenerator:
        """Encode `images`. Crops of equal shape share forward passes, also across images."""
        order = list(range(len(images)))
        if not self._split_into_crops:  # the shape depends on the grid; make equal grids adjacent
            order.sort(key=lambda index: (images[index].rows, images[index].columns))
        crops = (crop for index in order for crop in self._extract_crops(images[index]))
        feature_maps: list[torch.Tensor] = []
        for batch in batch_by_shape(crops, 3 * self._max_batch_pixels):
            feature_maps.extend((yield from self._encode_crops(batch)))
        remaining_maps = iter(feature_maps)
        embeddings = {
            index: self._merge_feature_maps(images[index], remaining_maps) for index in order
        }
        return concatenate(embeddings[index] for index in range(len(images)))

    def _extract_crops(self, image: TiledImage) -> list[torch.Tensor]:
        """Return normalized (3, height, width) crops. The `global` strategy has a single crop."""
        crop_size = self.crop_size
        size = (image.rows * crop_size, image.columns * crop_size)
        pixels = resize_bilinear(image.pixels.to(self._device), size)
        pixels = self._normalize(pixels, self._device).to(self._dtype)
        if not self._split_into_crops:
            return [pixels]
        return [crop for row in pixels.split(crop_size, -2) for crop in row.split(crop_size, -1)]

    def _encode_crops(self, crops: torch.Tensor) -> Generator[None, None, torch.Tensor]:
        """(batch, 3, height, width) -> (batch, rows, columns, output_size)"""
        hidden_states = self.trunk.stem(crops.contiguous(memory_format=torch.channels_last))
        for stage in self.trunk.stages:
            hidden_states = stage.downsample(hidden_states)
            for block in stage.blocks:
                hidden_states = block(hidden_states)
                yield
        return self.projector(hidden_states.movedim(1, -1))

    def _merge_feature_maps(
        self, image: TiledImage, feature_maps: Iterator[torch.Tensor]
    ) -> torch.Tensor:
        """Consume the feature maps of `image`, tile them, and append the separator to each row."""
        rows, columns = (image.rows, image.columns) if self._split_into_crops else (1, 1)
        merged = torch.cat(
            [torch.cat([next(feature_maps) for _ in range(columns)], 1) for _ in range(rows)]
        )
        separators = self.projector.row_seperator.expand(len(merged), 1, -1)
        return torch.cat([merged, separators], 1).flatten(0, 1)


def _get_config_option(vision_config: Mapping[str, Any], key: str, *supported_values: Any) -> Any:
    """Return the validated value of `key`. The first supported value is the default."""
    value = vision_config.get(key, supported_values[0])
    if value not in supported_values:
        expected = " or ".join(map(repr, supported_values))
        raise CheckpointError(f"config.json: vision_config.{key} is {value!r}; expected {expected}")
    return value


def _rename_layer_scale(name: str) -> str:
    """Some transformers versions saved a block's `gamma` parameter as `weight`."""
    module_name, _, parameter_name = name.rpartition(".")
    is_block = module_name.split(".")[-2:-1] == ["blocks"]
    return f"{module_name}.gamma" if is_block and parameter_name == "weight" else name


def _infer_stage_sizes(weights: Weights) -> tuple[list[int], list[int]]:
    """Return the depth and hidden size of each stage, which config.json does not specify."""
    depths, hidden_sizes = [], []
    for stage_index in range(NUM_STAGES):
        block_weights = weights.with_prefix(f"stages.{stage_index}.blocks.")
        hidden_sizes.append(block_weights.get_shape("0.conv_dw.weight")[0])
        depths.append(len({name.partition(".")[0] for name in block_weights.get_names()}))
    return depths, hidden_sizes
