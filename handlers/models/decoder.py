"""The native decoder: a stack of layers on one device, or pipelined over several."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from handlers.checkpoint import Weights
from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig, get_free_memory
from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.forward_batch import ForwardBatch
from handlers.layers.linear import make_linear
from handlers.layers.module import InferenceModule
from handlers.layers.rotary import RotaryEmbedding
from handlers.models.config import ModelConfig
from handlers.models.deepseek import DeepseekMoE, MLAAttention
from handlers.models.llama import LlamaAttention, LlamaMLP
from handlers.models.weight_loader import WeightLoader

MAX_WEIGHT_FRACTION = 0.8  # of the first GPU's free memory; a larger model uses all GPUs

# Builds the backend of one step on one device, from the batch and its RoPE cosines and sines.
BackendFactory = Callable[[ForwardBatch, Tensor, Tensor], TorchBackend]


class DecoderLayer(InferenceModule):
    self_attn: nn.Module
    mlp: nn.Module

    def __init__(self, config: ModelConfig, index: int, loader: WeightLoader) -> None:
        super().__init__()
        hidden_size, eps, deepseek = config.hidden_size, config.rms_norm_eps, config.deepseek
        self.attention_norm = loader.load_norm("input_layernorm", hidden_size, eps)
        self.mlp_norm = loader.load_norm("post_attention_layernorm", hidden_size, eps)
        attention_loader, mlp_loader = loader.with_prefix("self_attn."), loader.with_prefix("mlp.")
        if deepseek:
            self.self_attn = MLAAttention(config, deepseek, attention_loader)
        else:
            self.self_attn = LlamaAttention(config, attention_loader, config.sliding_windows[index])
        if deepseek and index >= deepseek.first_k_dense_replace:
            self.mlp = DeepseekMoE(config, deepseek, mlp_loader)
        else:
            self.mlp = LlamaMLP(config, mlp_loader, config.intermediate_size)

    def forward(
        self, residual: Tensor, update: Tensor, cache: Tensor, backend: TorchBackend
    ) -> Tensor:
        """Add `update` and the attention output to `residual` in place; return the MLP output."""
        x = backend.fused_add_rms_norm(residual, update, self.attention_norm)
        x = backend.fused_add_rms_norm(residual, self.self_attn(x, cache, backend), self.mlp_norm)
        return self.mlp(x, backend)


class PipelineStage(nn.Module):
    """The layers on one device, with their part of the KV cache."""

    kv_cache: Tensor  # (layers, slots, cache_heads, dim)

    def __init__(self, config: ModelConfig, layer_indices: range, loader: WeightLoader) -> None:
        super().__init__()
        self.device_config = loader.device_config
        self.layers = nn.ModuleList(
            DecoderLayer(config, index, loader.with_prefix(f"layers.{index}."))
            for index in layer_indices
        )
        self.rotary_emb = RotaryEmbedding(
            config.rope_parameters, config.rotary_dim, config.context_length, self.device_config
        )
        self._cache_shape = config.cache_shape

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self.layers) * math.prod(self._cache_shape) * self.device_config.dtype.itemsize

    def allocate_kv_cache(self, num_slots: int) -> None:
        shape = (len(self.layers), num_slots, *self._cache_shape)
        device, dtype = self.device_config.device, self.device_config.dtype
        self.kv_cache = torch.empty(shape, dtype=dtype, device=device)
        self._layer_caches = self.kv_cache.unbind()

    def forward(self, residual: Tensor, backend: TorchBackend) -> Tensor:
        """Add the layers' outputs to `residual` (rows, hidden_size), in place."""
        update = torch.zeros_like(residual)
        for layer, cache in zip(self.layers, self._layer_caches, strict=True):
            update = layer(residual, update, cache, backend)
        return residual.add_(update)


class CausalLM(nn.Module):
    stages: Any  # an `nn.ModuleList` of `PipelineStage`

    def __init__(
        self, config: ModelConfig, body: Weights, head: Weights, device_config: DeviceConfig
    ) -> None:
        super().__init__()
        if config.deepseek and device_config.load_bits != 16:
            raise CheckpointError(
                f"load_bits is {device_config.load_bits}, but a model with experts cannot be "
                "quantized; use 16"
            )
        self.device_config = device_config
        shape = (config.vocab_size, config.hidden_size)
        self.embed_tokens = device_config.to_device(body.get_tensor("embed_tokens.weight", shape))
        is_tied = config.tie_word_embeddings and "weight" not in head
        head_weight = self.embed_tokens if is_tied else head.get_tensor("weight", shape)
        self.lm_head = make_linear(head_weight, None, replace(device_config, load_bits=16))
        loader = WeightLoader(body, device_config)
        self.norm = loader.load_norm("norm", config.hidden_size, config.rms_norm_eps)

        layers = body.with_prefix("layers.")
        num_parameters = sum(math.prod(layers.get_shape(name)) for name in layers.get_names())
        num_bytes = num_parameters * device_config.dtype.itemsize * device_config.load_bits / 16
        devices = (device_config.device, *device_config.pipeline_devices)
        free_bytes = [get_free_memory(device) for device in devices]
        partitions = partition_layers(len(config.sliding_windows), num_bytes, free_bytes)
        self.stages = nn.ModuleList(
            PipelineStage(
                config, indices, WeightLoader(body, replace(device_config, device=device))
            )
            for device, indices in zip(devices, partitions, strict=False)
            if indices
        )

    def forward(
        self, hidden: Tensor, batches: list[ForwardBatch], create_backend: BackendFactory
    ) -> Tensor:
        """Input embeddings -> final hidden states. `batches` has the batch of each stage."""
        for stage, batch in zip(self.stages, batches, strict=True):
            with stage.device_config.use_device():
                backend = create_backend(batch, *stage.rotary_emb(batch))
                hidden = stage(hidden.to(stage.device_config.device), backend)
        return backend.rms_norm(hidden.to(self.device_config.device), self.norm)


def partition_layers(num_layers: int, num_bytes: float, free_bytes: list[int]) -> list[range]:
    """The layer indices of each device.

    The first device gets all layers if they fit. Otherwise the split is proportional to free
    memory, which leaves each device room for the same number of cached tokens.
    """
    if num_bytes <= MAX_WEIGHT_FRACTION * free_bytes[0]:
        return [range(num_layers)]
    ends = [round(num_layers * total / sum(free_bytes)) for total in accumulate(free_bytes)]
    return [range(start, end) for start, end in pairwise([0, *ends])]
