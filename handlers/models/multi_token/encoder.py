"""The base class of the frozen modality encoders. All run in float32, as in training."""

from collections.abc import Generator
from typing import Any

import torch
from torch import nn

from handlers.checkpoint import Checkpoint, Weights
from handlers.errors import CheckpointError
from handlers.layers.backends.device import get_batch_limits
from handlers.layers.linear import prepack_linears
from handlers.settings import MIB

MAX_ACTIVATION_BYTES = 512 * MIB  # the memory budget of one forward pass

FeatureGenerator = Generator[None, None, torch.Tensor]


class ModalityEncoder(nn.Module):
    """A subclass implements `load_model`, and either `forward` or `extract_features`."""

    model_type: str  # the required `model_type` in the encoder's config.json
    config: Any  # the transformers config of the loaded model
    output_size: int
    num_output_patches = 0  # nonzero if the encoder outputs one feature per patch
    num_output_layers = 0  # nonzero if it outputs the hidden states of all layers for each frame
    max_batch_size = 1  # raised by the encoders whose inputs all have the same shape

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__()
        if (model_type := checkpoint.config.get("model_type")) != self.model_type:
            raise CheckpointError(
                f"encoder: {checkpoint.name} has model_type {model_type}, "
                f"but this adapter requires {self.model_type}"
            )
        self.device = device
        self.load_model(checkpoint)

    def load_model(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def extract_features(self, inputs: torch.Tensor) -> FeatureGenerator:
        """Encode a batch of preprocessed inputs, yielding wherever a decode step may run.

        Returns (batch, 1, output_size), (batch, patches, output_size) or
        (batch, layers, frames, output_size).
        """
        yield
        return self(inputs.to(self.device))

    def compute_max_batch_size(
        self, num_patches: int, hidden_size: int, intermediate_size: int, scores_per_patch: int
    ) -> int:
        """Return how many inputs of `num_patches` fit the patch and memory budgets of one pass.

        The sizes are those of the largest layer. `scores_per_patch` is heads times attended keys,
        because transformers may use eager attention, which materializes the scores.
        """
        numel = num_patches * (8 * hidden_size + 2 * intermediate_size + 2 * scores_per_patch)
        patch_limit = get_batch_limits(self.device).encoder_batch_patches // num_patches
        memory_limit = MAX_ACTIVATION_BYTES // (numel * torch.float32.itemsize)
        return max(min(patch_limit, memory_limit), 1)

    def load_weights(self, module: nn.Module, weights: Weights) -> Any:
        """Load and return `module`. Unused tensors, such as a text encoder's, are allowed."""
        weights.load_module(module, self.device, torch.float32)
        prepack_linears(module)
        return module


def create_meta_model(class_name: str, config: dict[str, Any], **model_kwargs: Any) -> Any:
    """Create a transformers model with meta parameters and materialized computed buffers."""
    import transformers
    from accelerate import init_empty_weights

    model_class = getattr(transformers, class_name)
    config_kwargs = {key: config[key] for key in config.keys() - {"model_type", "auto_map"}}
    with init_empty_weights(include_buffers=False):
        return model_class(model_class.config_class(**config_kwargs), **model_kwargs)


def select_submodules(model: nn.Module, *names: str) -> nn.ModuleDict:
    return nn.ModuleDict({name: model.get_submodule(name) for name in names})
