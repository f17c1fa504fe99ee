"""The config of the architectures that the native decoder implements, read from config.json."""

import math
from dataclasses import dataclass
from typing import Any, Self

_COMMON_DEFAULTS: dict[str, Any] = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "hidden_act": "silu",
}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# transformers' defaults for absent keys, by `model_type`.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "deepseek_v3": {"max_position_embeddings": 4096, "q_lora_rank": 1536, "n_group": 8},
}
_REQUIRED_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# The supported DeepSeek-V3 variant, which Kimi-VL uses.
_SUPPORTED_DEEPSEEK = {
    "q_lora_rank": None,
    "n_group": 1,
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "norm_topk_prob": True,
    "rope_interleave": True,
    "attention_bias": False,
}


@dataclass(frozen=True)
class DeepSeekConfig:
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    first_k_dense_replace: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    routed_scaling_factor: float


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # one for each layer
    context_length: int
    rms_norm_eps: float
    rope_parameters: dict[str, Any]
    tie_word_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    deepseek: DeepSeekConfig | None

    @property
    def rotary_dim(self) -> int:
        return self.deepseek.qk_rope_head_dim if self.deepseek else self.head_dim

    @property
    def max_short_rope_length(self) -> float:
        """A longer sequence uses longrope's `long_factor`."""
        is_longrope = self.rope_parameters["rope_type"] == "longrope"
        return self.rope_parameters["original_max_position_embeddings"] if is_longrope else math.inf

    @property
    def cache_shape(self) -> tuple[int, int]:
        """(cache_heads, dim) of one token in one layer: key then value heads, or one MLA latent."""
        if self.deepseek:
            return 1, self.deepseek.kv_lora_rank + self.deepseek.qk_rope_head_dim
        return 2 * self.num_kv_heads, self.head_dim

    @classmethod
    def from_dict(cls, raw_config: dict[str, Any]) -> Self | None:
        """None if `raw_config` needs a feature that the native decoder lacks."""
        model_type = raw_config.get("model_type")
        if model_type not in DEFAULTS:
            return None
        config = _COMMON_DEFAULTS | DEFAULTS[model_type] | raw_config
        rope = _get_rope_parameters(config)
        if (
            any(key not in config for key in _REQUIRED_KEYS)
            or config["hidden_act"] != "silu"
            or rope["rope_type"] not in ("default", "llama3", "longrope")
            or rope["partial_rotary_factor"] != 1
            or not set(config.get("layer_types") or ()) <= {"full_attention", "sliding_attention"}
        ):
            return None
        deepseek = None
        if model_type == "deepseek_v3":
            names = DeepSeekConfig.__annotations__
            if (
                any(config.get(key, value) != value for key, value in _SUPPORTED_DEEPSEEK.items())
                or not all(config.get(name) is not None for name in names)
                or rope["rope_type"] != "default"
            ):
                return None
            deepseek = DeepSeekConfig(**{name: config[name] for name in names})
        num_heads = config["num_attention_heads"]
        attention_bias = model_type in ("llama", "qwen3") and bool(config.get("attention_bias"))
        return cls(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // num_heads,
            sliding_windows=tuple(
                _get_sliding_window(config, layer) for layer in range(config["num_hidden_layers"])
            ),
            context_length=config["max_position_embeddings"],
            rms_norm_eps=config["rms_norm_eps"],
            rope_parameters=rope,
            tie_word_embeddings=bool(config.get("tie_word_embeddings")),
            qkv_bias=attention_bias or model_type == "qwen2",
            output_bias=attention_bias,
            mlp_bias=model_type == "llama" and bool(config.get("mlp_bias")),
            qk_norm=model_type == "qwen3",
            deepseek=deepseek,
        )


def _get_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 saves `rope_parameters`; version 4 saves the same values in several keys."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    original = "original_max_position_embeddings"
    return {
        "rope_type": scaling.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        **scaling,
        original: config.get(original)
        or scaling.get(original)
        or config["max_position_embeddings"],
    }


def _get_sliding_window(config: dict[str, Any], layer: int) -> int | None:
    if config["model_type"] == "mistral":
        return config["sliding_window"]
    if config["model_type"] not in ("qwen2", "qwen3") or not config.get("use_sliding_window"):
        return None
    if config.get("layer_types"):
        is_sliding = config["layer_types"][layer] == "sliding_attention"
    else:
        is_sliding = layer >= config["max_window_layers"]
    return config["sliding_window"] if is_sliding else None
