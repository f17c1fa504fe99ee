"""The attention and MLP of Llama, Mistral, Qwen2 and Qwen3, with fused projections."""

from torch import Tensor

from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.module import InferenceModule
from handlers.models.config import ModelConfig
from handlers.models.weight_loader import WeightLoader


class LlamaAttention(InferenceModule):
    def __init__(self, config: ModelConfig, loader: WeightLoader, window: int | None) -> None:
        super().__init__()
        head_dim, hidden_size = config.head_dim, config.hidden_size
        q_size, kv_size = config.num_heads * head_dim, config.num_kv_heads * head_dim
        qkv_sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = loader.load_linear(hidden_size, qkv_sizes, bias=config.qkv_bias)
        self.o_proj = loader.load_linear(q_size, {"o_proj": hidden_size}, bias=config.output_bias)
        self.qk_norms = None
        if config.qk_norm:
            self.qk_norms = (
                loader.load_norm("q_norm", head_dim, config.rms_norm_eps),
                loader.load_norm("k_norm", head_dim, config.rms_norm_eps),
            )
        self.head_dim, self.scale, self.window = head_dim, head_dim**-0.5, window

    def forward(self, x: Tensor, cache: Tensor, backend: TorchBackend) -> Tensor:
        qkv = self.qkv_proj(x).view(x.shape[0], -1, self.head_dim)
        queries = backend.apply_rope_and_cache(qkv, cache, self.qk_norms)
        output = backend.compute_paged_attention(
            queries, cache, self.scale, self.window, self.head_dim
        )
        return self.o_proj(output.flatten(1))


class LlamaMLP(InferenceModule):
    def __init__(self, config: ModelConfig, loader: WeightLoader, intermediate_size: int) -> None:
        super().__init__()
        hidden_size, bias = config.hidden_size, config.mlp_bias
        gate_up_sizes = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        self.gate_up_proj = loader.load_linear(hidden_size, gate_up_sizes, bias=bias)
        self.down_proj = loader.load_linear(
            intermediate_size, {"down_proj": hidden_size}, bias=bias
        )

    def forward(self, x: Tensor, backend: TorchBackend) -> Tensor:
        return self.down_proj(backend.silu_and_mul(self.gate_up_proj(x)))
