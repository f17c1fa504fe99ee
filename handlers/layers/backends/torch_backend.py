"""The operations of a decoder layer other than its linear layers: the torch reference."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from handlers.layers.backends.attention import TorchPagedAttention
from handlers.layers.backends.buckets import AttentionBucket
from handlers.layers.forward_batch import ForwardBatch


@dataclass(frozen=True)
class RMSNormWeights:
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


class TorchBackend:
    """One instance serves one step on one device.

    With `static`, no operation reads a value on the host, as CUDA graph capture requires.
    """

    name = "torch"

    def __init__(
        self,
        batch: ForwardBatch,
        buckets: list[AttentionBucket],
        cos: Tensor,
        sin: Tensor,
        cache_heads: int,
        *,
        static: bool,
    ) -> None:
        self.batch, self.buckets, self.cache_heads = batch, buckets, cache_heads
        self.cos, self.sin = cos, sin  # (rows, 1, rotary_dim); the sines' first half is negated
        self.static = static

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        upcast = x.float()
        inverse_rms = upcast.square().mean(-1, True).add_(norm.eps).rsqrt_()
        return (upcast * inverse_rms).to(x.dtype).mul_(norm.weight)

    def fused_add_rms_norm(self, residual: Tensor, update: Tensor, norm: RMSNormWeights) -> Tensor:
        """Add `update` to `residual` in place, and return the normalized sum."""
        return self.rms_norm(residual.add_(update), norm)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return silu(gate).mul_(up)

    def apply_rope(self, x: Tensor) -> None:
        """In place, on (rows, heads, rotary_dim). Channel i pairs with i + rotary_dim / 2."""
        swapped = x.roll(x.shape[-1] // 2, -1)
        x.mul_(self.cos).addcmul_(swapped, self.sin)

    def write_kv_cache(self, entries: Tensor, cache: Tensor) -> None:
        cache.index_copy_(0, self.batch.slot_mapping, entries)

    def apply_rope_and_cache(
        self, qkv: Tensor, cache: Tensor, norms: tuple[RMSNormWeights, RMSNormWeights] | None
    ) -> Tensor:
        """Cache the keys and values of `qkv` (rows, all heads, dim), and return the queries."""
        num_kv_heads = cache.shape[1] // 2
        num_heads = qkv.shape[1] - 2 * num_kv_heads
        queries = qkv[:, :num_heads]
        if norms:
            for heads, norm in zip((queries, qkv[:, num_heads:-num_kv_heads]), norms, strict=True):
                heads.copy_(self.rms_norm(heads, norm))
        self.apply_rope(qkv[:, :-num_kv_heads])
        self.write_kv_cache(qkv[:, num_heads:], cache)
        return queries

    def compute_paged_attention(
        self, queries: Tensor, cache: Tensor, scale: float, window: int | None, value_dim: int
    ) -> Tensor:
        """(rows, heads, dim) -> (rows, heads, value_dim). MLA values are a latent's prefix."""
        attentions = self._attentions
        if attentions[0].rows.stop == queries.shape[0]:
            output = attentions[0](queries, cache, scale, window)
        else:
            outputs = [attend(queries[attend.rows], cache, scale, window) for attend in attentions]
            padding = queries[attentions[-1].rows.stop :]  # these rows' outputs are never read
            output = torch.cat([*outputs, padding])
        return output if value_dim == cache.shape[2] else output[..., :value_dim]

    def run_experts(self, x: Tensor, expert_ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """Apply each row's experts: (rows, hidden_size) -> (rows, top_k, hidden_size)."""
        num_experts, flat_ids = len(gate_up), expert_ids.flatten()
        if self.static and 3 * len(flat_ids) <= num_experts:  # a gather reads less than all experts
            rows = x.repeat_interleave(expert_ids.shape[1], 0)[:, None]
            output = self.silu_and_mul(rows @ gate_up[flat_ids].mT) @ down[flat_ids].mT
            return output.view(*expert_ids.shape, -1)
        if self.static:
            output = self.silu_and_mul(x.expand(num_experts, -1, -1) @ gate_up.mT) @ down.mT
            return output[expert_ids, torch.arange(len(x), device=x.device)[:, None]]
        order = flat_ids.argsort()
        rows_by_expert = x[order // expert_ids.shape[1]].split(flat_ids.bincount().tolist())
        outputs = [
            linear(self.silu_and_mul(linear(rows, gate_up[expert])), down[expert])
            for expert, rows in enumerate(rows_by_expert)
            if len(rows)
        ]
        return torch.cat(outputs)[order.argsort()].view(*expert_ids.shape, -1)

    @cached_property
    def _attentions(self) -> list[TorchPagedAttention]:
        return [TorchPagedAttention(b, self.batch, self.cache_heads) for b in self.buckets]
