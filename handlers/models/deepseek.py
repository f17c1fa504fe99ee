"""DeepSeek-V3's multi-head latent attention (MLA) and mixture of experts."""

import torch
from torch import Tensor

from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.linear import make_linear
from handlers.layers.module import InferenceModule
from handlers.models.config import DeepSeekConfig, ModelConfig
from handlers.models.llama import LlamaMLP
from handlers.models.weight_loader import WeightLoader

LATENT_NORM_EPS = 1e-6  # the reference implementation ignores `rms_norm_eps` for this norm


class MLAAttention(InferenceModule):
    """Caches only the latent. `kv_b_proj` is absorbed into the queries and the output."""

    def __init__(self, config: ModelConfig, sizes: DeepSeekConfig, loader: WeightLoader) -> None:
        super().__init__()
        num_heads, hidden_size, rank = config.num_heads, config.hidden_size, sizes.kv_lora_rank
        nope_dim, rope_dim, v_dim = sizes.qk_nope_head_dim, sizes.qk_rope_head_dim, sizes.v_head_dim

        def load_weight(name: str, output_size: int, input_size: int) -> Tensor:
            return loader.load_stacked({name: output_size}, ".weight", input_size)

        q_weight = load_weight("q_proj", num_heads * (nope_dim + rope_dim), hidden_size)
        q_weight = _deinterleave_rope(q_weight.view(num_heads, -1, hidden_size), rope_dim)
        kv_a_weight = load_weight("kv_a_proj_with_mqa", rank + rope_dim, hidden_size)
        weight = torch.cat([q_weight.flatten(0, 1), _deinterleave_rope(kv_a_weight, rope_dim)])
        self.q_kv_a_proj = make_linear(weight, None, loader.device_config)
        self.kv_a_layernorm = loader.load_norm("kv_a_layernorm", rank, LATENT_NORM_EPS)
        kv_b_weight = load_weight("kv_b_proj", num_heads * (nope_dim + v_dim), rank)
        key_weight, value_weight = kv_b_weight.view(num_heads, -1, rank).split([nope_dim, v_dim], 1)
        self.key_weight = key_weight.contiguous()  # (heads, nope_dim, rank)
        self.value_weight = value_weight.mT.contiguous()  # (heads, rank, v_dim)
        self.o_proj = loader.load_linear(num_heads * v_dim, {"o_proj": hidden_size})
        self.scale, self.rope_dim = (nope_dim + rope_dim) ** -0.5, rope_dim

    def forward(self, x: Tensor, cache: Tensor, backend: TorchBackend) -> Tensor:
        num_heads, nope_dim, rank = self.key_weight.shape
        projected = self.q_kv_a_proj(x)
        queries = projected[:, : -rank - self.rope_dim].unflatten(1, (num_heads, -1))
        latent, key_rope = projected[:, -rank - self.rope_dim :].split([rank, self.rope_dim], 1)
        rotated = torch.cat([queries[..., nope_dim:], key_rope[:, None]], 1)
        backend.apply_rope(rotated)
        latent = backend.rms_norm(latent, self.kv_a_layernorm)
        backend.write_kv_cache(torch.cat([latent, rotated[:, -1]], 1)[:, None], cache)
        absorbed = (queries[..., :nope_dim].transpose(0, 1) @ self.key_weight).transpose(0, 1)
        queries = torch.cat([absorbed, rotated[:, :-1]], 2)
        output = backend.compute_paged_attention(queries, cache, self.scale, None, rank)
        values = output.transpose(0, 1) @ self.value_weight
        return self.o_proj(values.transpose(0, 1).flatten(1))


def _deinterleave_rope(weight: Tensor, rope_dim: int) -> Tensor:
    """Reorder the last `rope_dim` rows from adjacent pairs to Llama's two halves."""
    nope, rope = weight[..., :-rope_dim, :], weight[..., -rope_dim:, :]
    return torch.cat([nope, rope[..., 0::2, :], rope[..., 1::2, :]], -2)


class DeepseekMoE(InferenceModule):
    def __init__(self, config: ModelConfig, sizes: DeepSeekConfig, loader: WeightLoader) -> None:
        super().__init__()
        hidden_size, size = config.hidden_size, sizes.moe_intermediate_size
        num_experts = sizes.n_routed_experts

        def load_float32(name: str, *shape: int) -> Tensor:
            tensor = loader.weights.get_tensor(name, shape)
            return tensor.to(loader.device_config.device, torch.float32)

        def load_experts(names: list[str], output_size: int, input_size: int) -> Tensor:
            paths = (f"experts.{expert}.{name}" for expert in range(num_experts) for name in names)
            stacked = loader.load_stacked(dict.fromkeys(paths, output_size), ".weight", input_size)
            return stacked.view(num_experts, -1, input_size)

        self.router_weight = load_float32("gate.weight", num_experts, hidden_size)
        self.router_bias = load_float32("gate.e_score_correction_bias", num_experts)
        self.gate_up_weight = load_experts(["gate_proj", "up_proj"], size, hidden_size)
        self.down_weight = load_experts(["down_proj"], hidden_size, size)
        shared_loader = loader.with_prefix("shared_experts.")
        self.shared_experts = LlamaMLP(config, shared_loader, size * sizes.n_shared_experts)
        self.top_k, self.scale = sizes.num_experts_per_tok, sizes.routed_scaling_factor

    def forward(self, x: Tensor, backend: TorchBackend) -> Tensor:
        scores = (x.float() @ self.router_weight.T).sigmoid_()
        expert_ids = (scores + self.router_bias).topk(self.top_k, sorted=False).indices
        weights = scores.gather(1, expert_ids)
        weights *= self.scale / (weights.sum(-1, keepdim=True) + 1e-20)
        outputs = backend.run_experts(x, expert_ids, self.gate_up_weight, self.down_weight)
        routed = (outputs * weights[..., None]).sum(1).to(x.dtype)
        return routed.add_(self.shared_experts(x, backend))
