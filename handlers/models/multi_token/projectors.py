"""Projectors, which map encoder features to decoder embeddings in float32."""

import torch
from torch import nn

from handlers.checkpoint import Checkpoint, Weights
from handlers.errors import CheckpointError
from handlers.models.multi_token.encoder import ModalityEncoder
from handlers.models.multi_token.mlp import StackedMLP, get_max_module_index, split_module_list
from handlers.models.multi_token.multitask import MultiTaskProjector, load_tasks_config

PROJECTOR_FILE = "non_lora_trainables.bin"
MLP_LINEAR_INDICES = (0, 2)  # of nn.Sequential(Linear, GELU, Linear)


class MLPProjector(nn.Module):
    """Applies each MLP of `head` to each feature row, after an optional shared backbone."""

    def __init__(
        self, head: StackedMLP, num_rows: int = 1, backbone: StackedMLP | None = None
    ) -> None:
        super().__init__()
        self.backbone = nn.Identity() if backbone is None else nn.Sequential(backbone, nn.GELU())
        self.head = head
        self.num_tokens, self.output_size = head.num_mlps * num_rows, head.output_size

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """(batch, num_rows, input_size) -> (batch, num_tokens, output_size)"""
        return self.head(self.backbone(features))


Projector = MLPProjector | MultiTaskProjector


def load_projector(
    adapter: Checkpoint, modality_name: str, encoder: ModalityEncoder, tasks_config: str | None
) -> Projector:
    """Infer the projector's type and sizes from its tensors, because no config records them."""
    all_weights = adapter.open_weight_files([PROJECTOR_FILE])
    all_weights = all_weights.with_renamed_keys(
        lambda name: name.removeprefix("base_model.model.model.")
    )
    weights = all_weights.with_prefix(f"{modality_name}_lmm_projector.")
    projector: Projector
    if encoder.num_output_patches:
        projector = MLPProjector(_load_mlps([weights], encoder), encoder.num_output_patches)
    elif encoder.num_output_layers:
        projector = MultiTaskProjector(weights, load_tasks_config(adapter, tasks_config), encoder)
    elif weights.with_prefix("layers.").get_names():
        projector = _load_simple_multi_task(all_weights.with_prefix(f"{modality_name}_"), encoder)
    else:
        projector = MLPProjector(
            _load_mlps(split_module_list(weights.with_prefix("mlps.")), encoder)
        )
    all_weights.check_all_loaded()
    if projector.output_size != adapter.config["hidden_size"]:
        raise CheckpointError(
            f"{PROJECTOR_FILE}: the projector's output size is {projector.output_size}, "
            f"but the decoder's hidden_size is {adapter.config['hidden_size']}"
        )
    return projector


def _load_mlps(sequentials: list[Weights], encoder: ModalityEncoder) -> StackedMLP:
    return StackedMLP.from_sequentials(
        sequentials, MLP_LINEAR_INDICES, encoder.output_size, encoder.device
    )


def _load_simple_multi_task(weights: Weights, encoder: ModalityEncoder) -> MLPProjector:
    """Load SonicVerse's mode 1: a backbone and one MLP per token. Other tasks are training-only."""
    # The tasks share the backbone, which is saved under the name of the first task.
    task_names = (name.partition(".")[0] for name in weights.get_names() if ".backbone." in name)
    backbone_weights = weights.with_prefix(f"{next(task_names, 'lmm_projector')}.backbone.layers.")
    linear_indices = range(0, get_max_module_index(backbone_weights) + 1, 2)
    backbone = StackedMLP.from_sequentials(
        [backbone_weights], linear_indices, encoder.output_size, encoder.device
    )
    head_weights = split_module_list(weights.with_prefix("lmm_projector.layers."))
    linear_indices = range(1, max(map(get_max_module_index, head_weights)) + 1, 2)
    head = StackedMLP.from_sequentials(
        head_weights, linear_indices, backbone.output_size, encoder.device
    )
    weights.ignore_tensors(r"^(?!lmm_projector\.layers\.)\w+\.(backbone\.)?layers\.")
    return MLPProjector(head, backbone=backbone)
