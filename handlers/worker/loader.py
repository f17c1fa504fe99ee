"""Selects the model runner: native for the architectures that it implements, else transformers."""

from typing import Any

from handlers.checkpoint import Weights
from handlers.layers.backends.device import DeviceConfig
from handlers.models.config import ModelConfig
from handlers.worker.model_runner import ModelRunner
from handlers.worker.paged_runner import PagedModelRunner


def load_model_runner(
    config: dict[str, Any],
    weights: Weights,
    device_config: DeviceConfig,
    *,
    body_prefix: str = "model.",
    head_prefix: str = "lm_head.",
) -> ModelRunner:
    """Load the decoder from the tensors under `body_prefix` and `head_prefix`."""
    weights.ignore_tensors(r".*rotary_emb\.inv_freq")  # stored in bf16, which is too imprecise
    if model_config := ModelConfig.from_dict(config):
        return PagedModelRunner(
            model_config,
            weights.with_prefix(body_prefix),
            weights.with_prefix(head_prefix),
            device_config,
        )
    # Imported on demand, since importing transformers takes seconds.
    from handlers.models.transformers_model import load_transformers_model
    from handlers.worker.transformers_runner import TransformersModelRunner

    prefixes = {body_prefix: "model.", head_prefix: "lm_head."}
    model = load_transformers_model(config, weights, device_config, prefixes)
    return TransformersModelRunner(model, device_config)
