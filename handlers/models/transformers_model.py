"""Loads any causal LM that the installed transformers has a class for."""

from typing import Any

import transformers
from torch import nn

from handlers.checkpoint import Weights
from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig, get_free_memory
from handlers.layers.linear import make_linear
from handlers.models.decoder import MAX_WEIGHT_FRACTION


def load_transformers_model(
    config: dict[str, Any], weights: Weights, device_config: DeviceConfig, prefixes: dict[str, str]
) -> Any:
    """`prefixes` maps the checkpoint's tensor name prefixes to those of the transformers class."""
    model_type, hf_config = config.get("model_type"), None
    if model_type in transformers.CONFIG_MAPPING:
        hf_config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(config))
    if type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(
            f"transformers {transformers.__version__} has no causal LM of type {model_type!r}, "
            "and code in a checkpoint is never run"
        )
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(hf_config)]
    # With the default prefixes, the whole checkpoint is the model, whatever its tensor names are.
    renames = {old: new for old, new in prefixes.items() if old != new} or {"": ""}
    state_dict = {
        new + name.removeprefix(old): weights.get_tensor(name)
        for old, new in renames.items()
        for name in weights.get_names()
        if name.startswith(old) and not name.endswith("rotary_emb.inv_freq")
    }
    num_bytes = sum(t.numel() for t in state_dict.values()) * device_config.dtype.itemsize
    is_meta = any(tensor.is_meta for tensor in state_dict.values())
    options: dict[str, Any] = {"device_map": {"": "meta"}} if is_meta else {}
    if hasattr(model_class, "set_use_kernels"):  # by default, it downloads code from the Hub
        options["use_kernels"] = False
    model, loading_info = model_class.from_pretrained(
        None,
        config=hf_config,
        state_dict=state_dict,
        torch_dtype=device_config.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that `loading_info` lists them
        **options,
    )
    for problem in ("missing", "unexpected", "mismatched"):
        keys = loading_info[f"{problem}_keys"]
        if names := sorted(key if isinstance(key, str) else key[0] for key in keys):
            raise CheckpointError(f"the checkpoint has {problem} tensors: {', '.join(names[:5])}")
    if is_meta:  # no values to quantize or move
        return model
    if device_config.load_bits != 16:
        _quantize_linears(model.base_model, device_config)
    elif device_config.pipeline_devices and (
        num_bytes > MAX_WEIGHT_FRACTION * get_free_memory(device_config.device)
    ):
        return _dispatch_across_devices(model)
    return model.to(device_config.device)


def _dispatch_across_devices(model: Any) -> Any:
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    options = {"no_split_module_classes": list(model._no_split_modules or ())}
    max_memory = get_balanced_memory(model, **options)
    return dispatch_model(model, infer_auto_device_map(model, max_memory, **options))


def _quantize_linears(module: Any, device_config: DeviceConfig) -> None:
    for name, child in module.named_children():
        if type(child) in (nn.Linear, transformers.pytorch_utils.Conv1D):
            weight = child.weight if type(child) is nn.Linear else child.weight.T.contiguous()
            setattr(module, name, make_linear(weight, child.bias, device_config))
        else:
            _quantize_linears(child, device_config)
