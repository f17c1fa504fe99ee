"""Merges a PEFT LoRA adapter into the base model's tensors as they are loaded."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from handlers.checkpoint.files import Checkpoint
from handlers.checkpoint.weights import Weights
from handlers.errors import CheckpointError

if TYPE_CHECKING:  # family detection calls `is_adapter` and must not import torch
    import torch

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
LM_HEAD_WEIGHT = "lm_head.weight"
CONV1D_MODELS = ("gpt2", "openai-gpt")
EMBEDDING_PATTERN = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
LORA_FACTOR_PATTERN = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?"
)

# Allowlist of adapter options, because PEFT keeps adding variants. Each of these is implemented
# here, can be inferred from the tensors, or has no effect at inference time.
SUPPORTED_OPTIONS = re.compile(
    "peft_type|lora_alpha|alpha_pattern|use_rslora|fan_in_fan_out|init_lora_weights"
    "|r|rank_pattern|bias|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)"
    "|ensure_weight_tying|base_model_name_or_path|revision|task_type|auto_mapping|peft_version"
    "|inference_mode|lora_dropout|eva_config|megatron_core|qalora_group_size"
)
# Other initializations (PiSSA, OLoRA, LoftQ) also modify the base weights, and the adapter does not
# store that modification.
SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class _LoraDelta:
    lora_a: torch.Tensor  # (rank, in)
    lora_b: torch.Tensor  # (out, rank)
    scale: float
    is_transposed: bool  # the weight is stored as (in, out)

    def add_to(self, weight: torch.Tensor) -> torch.Tensor:
        left, right = (
            (self.lora_a.T, self.lora_b.T) if self.is_transposed else (self.lora_b, self.lora_a)
        )
        return weight.float().addmm(left.float(), right.float(), alpha=self.scale)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.find_file(CONFIG_FILE) is not None


def resolve_base_checkpoint(
    adapter: Checkpoint, override: str | None, default: str | None = None
) -> Checkpoint:
    """Open the base model: `override` if set, else the one in the adapter's config or `default`."""
    if override:
        return adapter.open_dependency(override)
    options = adapter.read_json(CONFIG_FILE)
    name = options.get("base_model_name_or_path") or default
    if not name:
        raise CheckpointError(f"{CONFIG_FILE} has no base_model_name_or_path; set base_model")
    return adapter.open_dependency(name, options.get("revision"))


def merge_adapter(
    adapter: Checkpoint, base: Weights, config: dict[str, Any]
) -> tuple[Weights, dict[str, Any]]:
    """Return the weights and config of the merged model. Merged tensors are float32."""
    adapter_weights = adapter.open_weight_files([_find_lora_file_name(adapter)])
    options = _read_adapter_config(adapter)
    # PEFT clears this flag if `lm_head` is a target module.
    if config.get("model_type") in CONV1D_MODELS:
        options["fan_in_fan_out"] = True
    # `original_module` is the frozen copy of a module in `modules_to_save`.
    names = [name for name in adapter_weights.get_names() if ".original_module." not in name]
    tensors = {_normalize_name(name, base): adapter_weights.get_tensor(name) for name in names}
    if not tensors:
        raise CheckpointError(f"{adapter.name}: the adapter's weight file contains no tensors")
    base, config = _untie_embeddings(base, config, tensors)

    replacements: dict[str, torch.Tensor] = {}
    factors: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if (target := _get_target_name(name)) not in base:
            raise CheckpointError(
                f"adapter tensor {name} matches no tensor in the base model; set base_model to the "
                "model that the adapter was trained on"
            )
        if match := LORA_FACTOR_PATTERN.fullmatch(name):
            factors[target][(match["embedding"] or "") + match["side"]] = tensor
        else:
            replacements[target] = tensor
            if EMBEDDING_PATTERN.search(target) and len(tensor) != base.get_shape(target)[0]:
                config = config | {"vocab_size": len(tensor)}

    deltas = {}
    for name, pair in factors.items():
        shape = replacements[name].shape if name in replacements else base.get_shape(name)
        deltas[name] = _build_delta(name, pair, tuple(shape), options)

    def merge_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = replacements.get(name, tensor)
        return deltas[name].add_to(tensor) if name in deltas else tensor

    return base.with_transform(merge_tensor), config


def validate_adapter(adapter: Checkpoint) -> None:
    """Run the checks of `merge_adapter` that need no base model, before that is downloaded."""
    _find_lora_file_name(adapter)
    _read_adapter_config(adapter)


def _find_lora_file_name(adapter: Checkpoint) -> str:
    for name in WEIGHT_FILES:
        if adapter.has_file(name):
            return name
    raise CheckpointError(
        f"{adapter.name} has no LoRA weights ({' or '.join(WEIGHT_FILES)}); the base model alone "
        "would generate incorrect output"
    )


def _read_adapter_config(adapter: Checkpoint) -> dict[str, Any]:
    adapter.require_file(CONFIG_FILE)
    options = adapter.read_json(CONFIG_FILE)
    unsupported = [
        name for name in options if options[name] and not SUPPORTED_OPTIONS.fullmatch(name)
    ]
    if options.get("peft_type", "LORA") != "LORA":
        unsupported = [f"peft_type {options['peft_type']}"]
    elif options.get("init_lora_weights", True) not in SUPPORTED_INITS:
        unsupported.append(f"init_lora_weights {options['init_lora_weights']}")
    if unsupported:
        raise CheckpointError(
            f"{CONFIG_FILE} sets {', '.join(unsupported)}, but only standard LoRA is supported; "
            "merge the adapter with PEFT's `merge_and_unload` and serve the merged model"
        )
    return options


def _get_target_name(name: str) -> str:
    """Return the name of the base tensor that the adapter tensor `name` modifies."""
    match = LORA_FACTOR_PATTERN.fullmatch(name)
    return f"{match['module']}.weight" if match else name.replace(".base_layer.", ".")


def _normalize_name(name: str, base: Weights) -> str:
    name = name.removeprefix("base_model.model.").replace(".modules_to_save.", ".")
    # A base model saved without its LM head, such as GPT-2, has no model prefix.
    unprefixed_name = name.partition(".")[2]
    return (
        unprefixed_name
        if _get_target_name(name) not in base and _get_target_name(unprefixed_name) in base
        else name
    )


def _untie_embeddings(
    base: Weights, config: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[Weights, dict[str, Any]]:
    """Untie `lm_head` from the embeddings if either is adapted: PEFT adapts them separately."""
    embedding = next(filter(EMBEDDING_PATTERN.search, base.get_names()), None)
    if embedding is None or not {LM_HEAD_WEIGHT, embedding} & set(map(_get_target_name, tensors)):
        return base, config
    if LM_HEAD_WEIGHT not in base or config.get("tie_word_embeddings"):
        base = base if LM_HEAD_WEIGHT in base else base.with_alias(LM_HEAD_WEIGHT, embedding)
        # Frozen tied embeddings are saved once for both modules, and may have been resized.
        tied_weight = tensors.get(embedding.replace(".weight", ".base_layer.weight"))
        if tied_weight is not None and not {LM_HEAD_WEIGHT, "lm_head.base_layer.weight"} & set(
            tensors
        ):
            tensors[LM_HEAD_WEIGHT] = tied_weight
    return base, config | {"tie_word_embeddings": False}


def _build_delta(
    name: str, pair: dict[str, torch.Tensor], shape: tuple[int, ...], options: dict[str, Any]
) -> _LoraDelta:
    prefix = "embedding_" if "embedding_A" in pair else ""
    if set(pair) != {f"{prefix}A", f"{prefix}B"}:
        raise CheckpointError(
            f"the adapter has only one of the two LoRA factors for {name}: {sorted(pair)}"
        )
    lora_a, lora_b = pair[f"{prefix}A"], pair[f"{prefix}B"]
    delta_shape = (len(lora_b), *lora_a.shape[1:])
    # `fan_in_fan_out` is set for the whole adapter, but GPT-2's `lm_head` is not transposed.
    is_transposed = bool(prefix or (options.get("fan_in_fan_out") and name != LM_HEAD_WEIGHT))
    expected_shape = delta_shape[::-1] if is_transposed else delta_shape
    if lora_b.shape[1:] != lora_a.shape[:1] or shape != expected_shape:
        raise CheckpointError(
            f"LoRA factor shapes {tuple(lora_a.shape)} and {tuple(lora_b.shape)} do not match "
            f"{name} with shape {shape}; set base_model to the model that the adapter was trained "
            "on"
        )
    rank = len(lora_a)
    alpha = _get_alpha(name.removesuffix(".weight"), options)
    scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
    return _LoraDelta(lora_a, lora_b, scale, is_transposed)


def _get_alpha(module: str, options: dict[str, Any]) -> float:
    for pattern, alpha in (options.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    return options.get("lora_alpha", 8)
