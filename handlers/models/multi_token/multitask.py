"""SonicVerse's multi-task projector: content tokens, and tokens for each classifier's logits."""

from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import nn
from torch.nn import functional

from handlers.checkpoint import Checkpoint, Weights
from handlers.errors import CheckpointError
from handlers.models.multi_token.encoder import ModalityEncoder
from handlers.models.multi_token.mlp import StackedMLP

CONTENT_TASK = "lmm_projector"  # the only task head that is not a classifier


class TaskConfig(BaseModel):
    """Field names are the keys of `tasks.json`."""

    width: PositiveInt = 1  # the number of output tokens
    num_layers: PositiveInt = 3
    use_aggregator: bool = False
    use_time_average: bool = False
    use_transpose: bool = False
    use_sigmoid: bool = False
    use_backbone_output: bool = False


class TasksConfig(BaseModel):
    task_heads: dict[str, TaskConfig]
    task_projectors: dict[str, TaskConfig] = {}
    backbone: dict[str, Any] | None = None  # only its presence has an effect


_CLASSIFIERS = [f"{name}_detection" for name in ("instrument", "mood", "genre", "key", "vocals")]
DEFAULT_TASKS_CONFIG = TasksConfig(
    task_heads={CONTENT_TASK: TaskConfig(width=40, use_aggregator=True, use_time_average=True)}
    | dict.fromkeys(_CLASSIFIERS, TaskConfig()),
    task_projectors=dict.fromkeys(_CLASSIFIERS, TaskConfig(width=4)),
    backbone={},
)


def load_tasks_config(adapter: Checkpoint, tasks_config: str | None) -> TasksConfig:
    """`tasks_config` is a local path or a file name in `adapter`; the default is `tasks.json`."""
    path = adapter.find_file("tasks.json")
    if tasks_config:
        is_local_file = Path(tasks_config).is_file()
        path = Path(tasks_config) if is_local_file else adapter.require_file(tasks_config)
    try:
        return TasksConfig.model_validate_json(path.read_bytes()) if path else DEFAULT_TASKS_CONFIG
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"])) or "the file"
        raise CheckpointError(f"tasks_config: {field_path}: {first_error['msg']}") from error


class MultiTaskProjector(nn.Module):
    def __init__(self, weights: Weights, config: TasksConfig, encoder: ModalityEncoder) -> None:
        super().__init__()
        self._device = encoder.device
        self.backbone: StackedMLP | None = None
        self.classifiers = nn.ModuleList()
        self.token_mlps = nn.ModuleList()
        self._output_tasks: list[tuple[str, TaskConfig]] = []  # parallel to `token_mlps`
        try:
            self._load_tasks(weights, config, encoder)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}; set tasks_config to the task file that this adapter was trained with"
            ) from error

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """(batch, layers, frames, input_size) -> (batch, num_tokens, output_size)"""
        shared_features = features
        if self.backbone is not None:
            shared_features = self.backbone(features.flatten(1, 2)).relu()
            shared_features = shared_features.unflatten(1, features.shape[1:3])
        # SonicVerse intends a weighted sum over the layers here, but its code sums over the frames.
        pooled = shared_features.sum(dim=2).mean(dim=1, keepdim=True)
        classifiers, embeddings = iter(self.classifiers), []
        for (name, task), token_mlp in zip(self._output_tasks, self.token_mlps, strict=True):
            if name == CONTENT_TASK:
                frame_mean = (shared_features if task.use_backbone_output else features).mean(dim=2)
                hidden_states = (frame_mean * self.layer_weights).sum(dim=1, keepdim=True)
            else:
                hidden_states = next(classifiers)(pooled)
            output = token_mlp(functional.gelu(hidden_states))
            embeddings.append(output.sigmoid() if task.use_sigmoid else output)
        return torch.cat(embeddings, 1)

    def _load_tasks(self, weights: Weights, config: TasksConfig, encoder: ModalityEncoder) -> None:
        shared_size = encoder.output_size
        if config.backbone is not None:
            self.backbone = self._load_linear(weights, "backbone.hidden_layer_1", shared_size)
            shared_size = self.backbone.output_size
        token_mlps = []
        for name, task in config.task_heads.items():
            if name == CONTENT_TASK:
                aggregator = weights.get_tensor(f"{name}.aggregator", [encoder.num_output_layers])
                layer_weights = aggregator.to(self._device, torch.float32).softmax(0)[:, None]
                self.layer_weights = nn.Parameter(layer_weights, requires_grad=False)
                input_size = shared_size if task.use_backbone_output else encoder.output_size
                token_mlps.append(self._load_token_mlps(weights, name, task, input_size))
                self._output_tasks.append((name, task))
                continue
            weights.get_tensor(f"{name}.aggregator")  # unused: the softmax of a single value is 1
            hidden_layer = self._load_linear(weights, f"{name}.hidden_layer_1", shared_size)
            output_layer = self._load_linear(weights, f"{name}.output", hidden_layer.output_size)
            if projector_task := config.task_projectors.get(name):
                self.classifiers.append(nn.Sequential(hidden_layer, nn.ReLU(), output_layer))
                token_mlps.append(
                    self._load_token_mlps(
                        weights, f"{name}_projector", projector_task, output_layer.output_size
                    )
                )
                self._output_tasks.append((name, projector_task))
        weights.check_all_loaded()
        output_sizes = sorted({mlp.output_size for mlp in token_mlps})
        if len(output_sizes) != 1:
            raise CheckpointError(
                f"the task projectors must have exactly one output size, but have {output_sizes}"
            )
        [self.output_size] = output_sizes
        self.num_tokens = sum(mlp.num_mlps for mlp in token_mlps)
        self.token_mlps.extend(token_mlps)

    def _load_linear(self, weights: Weights, name: str, input_size: int) -> StackedMLP:
        return StackedMLP([[weights.with_prefix(f"{name}.")]], input_size, self._device)

    def _load_token_mlps(
        self, weights: Weights, name: str, task: TaskConfig, input_size: int
    ) -> StackedMLP:
        is_content = name == CONTENT_TASK
        required_options = {
            "use_aggregator": is_content,
            "use_time_average": is_content,
            "use_transpose": False,
        }
        for option, value in required_options.items():
            if getattr(task, option) != value:
                raise CheckpointError(
                    f"{name} is supported only with {option} {str(value).lower()}"
                )
        layer_weights = weights.with_prefix(f"{name}.layers.")
        sequentials = [layer_weights]
        if task.width > 1:
            sequentials = [layer_weights.with_prefix(f"{index}.") for index in range(task.width)]
        num_linears = task.num_layers if task.num_layers < 3 else task.num_layers - 1
        linear_indices = range(1, 2 * num_linears, 2)
        return StackedMLP.from_sequentials(sequentials, linear_indices, input_size, self._device)
