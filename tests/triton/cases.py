"""Inputs for each backend operation. Only `make_backend` depends on the layout of a batch."""

from dataclasses import dataclass
from functools import partial

import torch

from handlers.layers.backends.buckets import AttentionBucket, ChunkShape
from handlers.layers.backends.torch_backend import RMSNormWeights
from handlers.layers.forward_batch import ForwardBatch
from handlers.layers.kv_cache import BLOCK_SIZE

MAX_LENGTH = 144
# Each chunk is (number of queries, sequence length with them, parents of the token tree).
# Three decode rows, a draft, a prompt, a later chunk of a prompt, and two token trees. The row
# count is odd, so that every other column of the batch is not aligned to 16 bytes.
MIXED_STEP = [
    *[(1, 141, None), (1, 13, None), (1, 1, None)],
    *[(3, 15, None), (12, 12, None), (37, 90, None)],
    *[(3, 144, [-1, 0, 0]), (7, 52, [-1, 0, 1, 0])],
]
DECODE_STEP = [(1, 141, None), (1, 64, None), (1, 2, None), (1, 65, None)]
NUM_SLOTS = len(MIXED_STEP) * MAX_LENGTH


@dataclass(frozen=True)
class HeadConfig:
    num_heads: int
    num_cache_heads: int  # key heads and value heads, or 1 for a latent cache
    head_dim: int
    value_dim: int


GQA_HEADS = HeadConfig(8, 4, 128, 128)
PADDED_HEADS = HeadConfig(6, 4, 24, 24)  # neither the group size nor head_dim is a power of two
LATENT_HEADS = HeadConfig(16, 1, 576, 512)  # as in Kimi-VL


class TensorFactory:
    """Seeded random tensors whose values are exact in every dtype under test."""

    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def make_normal(self, *shape, scale=1.0):
        values = scale * torch.randn(shape, generator=self.generator)
        return values.bfloat16().half().to(self.device, self.dtype)

    def make_norm(self, size):
        return RMSNormWeights(self.make_normal(size, scale=0.5), 1e-2)


def make_backend(backend_type, factory, chunks=DECODE_STEP, heads=GQA_HEADS):
    """Return a backend for one step of `chunks`, and the cache slots that their sequences use."""
    rows, block_table, buckets, used_slots = [], [], [], []
    for sequence, (num_queries, length, parents) in enumerate(chunks):
        blocks = list(range(sequence, NUM_SLOTS // BLOCK_SIZE, len(MIXED_STEP)))[::-1]
        slots = [blocks[i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE for i in range(length)]
        root = length - len(parents or ())
        positions = list(range(root))
        for parent in parents or ():
            positions.append(positions[root + parent] + 1 if parent >= 0 else root)
        shape = ChunkShape(num_queries, length, parents)
        buckets.append(AttentionBucket(len(rows), [shape], length, num_queries))
        rows += [
            (0, positions[index], 0, index, slots[index], len(block_table))
            for index in range(length - num_queries, length)
        ]
        block_table += blocks
        used_slots += slots
    if chunks is DECODE_STEP:  # as in a CUDA graph, where the host does not know the lengths
        buckets = [AttentionBucket(0, [ChunkShape(1, 1)] * len(rows), MAX_LENGTH, 1)]

    columns = torch.tensor(rows).T.contiguous().to(factory.device)
    batch = ForwardBatch(
        token_ids=columns[0],
        positions=columns[1],
        uses_long_rope=columns[2],
        cache_indices=columns[3],
        slot_mapping=columns[4],
        table_offsets=columns[5],
        block_table=torch.tensor(block_table, device=factory.device),
    )
    cos, sin = (factory.make_normal(len(rows), 1, heads.head_dim, scale=0.5) for _ in range(2))
    backend = backend_type(batch, buckets, cos, sin, heads.num_cache_heads, static=False)
    return backend, used_slots


def prepare_add_rms_norm(backend_type, factory):
    backend, _ = make_backend(backend_type, factory)
    residual, update = (factory.make_normal(5, 3584) for _ in range(2))
    norm = factory.make_norm(3584)

    def run_operation():
        updated = residual.clone()
        return backend.fused_add_rms_norm(updated, update, norm), updated

    return run_operation


def prepare_silu_and_mul(backend_type, factory):
    backend, _ = make_backend(backend_type, factory)
    gate_up = factory.make_normal(3, 2 * 1408)
    return lambda: (backend.silu_and_mul(gate_up),)


def prepare_rope(backend_type, factory, *, heads, use_qk_norm, chunks=MIXED_STEP):
    backend, _ = make_backend(backend_type, factory, chunks, heads)
    num_qkv_heads = heads.num_heads + heads.num_cache_heads
    qkv = factory.make_normal(len(backend.cos), num_qkv_heads, heads.head_dim)
    cache = factory.make_normal(NUM_SLOTS, heads.num_cache_heads, heads.head_dim)
    norms = tuple(factory.make_norm(heads.head_dim) for _ in range(2)) if use_qk_norm else None

    def run_operation():
        updated = cache.clone()
        return backend.apply_rope_and_cache(qkv.clone(), updated, norms), updated

    return run_operation


def prepare_attention(backend_type, factory, *, heads, chunks=MIXED_STEP, window=None):
    backend, used_slots = make_backend(backend_type, factory, chunks, heads)
    queries = factory.make_normal(len(backend.cos), heads.num_heads, heads.head_dim)
    entry_shape = (heads.num_cache_heads, heads.head_dim)
    cache = queries.new_full((NUM_SLOTS, *entry_shape), torch.nan)  # exposes a read of a free slot
    cache[used_slots] = factory.make_normal(len(used_slots), *entry_shape)
    scale = heads.head_dim**-0.5
    return lambda: (
        backend.compute_paged_attention(queries, cache, scale, window, heads.value_dim),
    )


def prepare_experts(backend_type, factory, *, num_rows):
    backend, _ = make_backend(backend_type, factory)
    num_experts, hidden_size, intermediate_size = 4, 272, 144
    x = factory.make_normal(num_rows, hidden_size)
    gate_up = factory.make_normal(num_experts, 2 * intermediate_size, hidden_size, scale=1 / 16)
    down = factory.make_normal(num_experts, hidden_size, intermediate_size, scale=1 / 16)
    # Expert 3 gets every row and expert 1 gets none.
    expert_ids = [(3, 0) if row % 3 else (2, 3) for row in range(num_rows)]
    expert_ids = torch.tensor(expert_ids, device=factory.device)
    return lambda: (backend.run_experts(x, expert_ids, gate_up, down),)


CASES = {
    "add_rms_norm": prepare_add_rms_norm,
    "silu_and_mul": prepare_silu_and_mul,
    "rope": partial(prepare_rope, heads=PADDED_HEADS, use_qk_norm=False, chunks=DECODE_STEP),
    "rope_qk_norm": partial(prepare_rope, heads=GQA_HEADS, use_qk_norm=True),
    "rope_qk_norm_decode": partial(
        prepare_rope, heads=GQA_HEADS, use_qk_norm=True, chunks=DECODE_STEP
    ),
    "attention": partial(prepare_attention, heads=GQA_HEADS),
    "attention_decode": partial(prepare_attention, heads=GQA_HEADS, chunks=DECODE_STEP, window=80),
    "attention_window": partial(prepare_attention, heads=PADDED_HEADS, window=10),
    "attention_latent": partial(prepare_attention, heads=LATENT_HEADS),
    "experts_decode": partial(prepare_experts, num_rows=3),
    "experts_prefill": partial(prepare_experts, num_rows=70),
}


def prepare_case(name, backend_type, device, dtype):
    """Return a repeatable function that runs the operation and returns every tensor it writes."""
    return CASES[name](backend_type, TensorFactory(device, dtype))


def assert_outputs_close(outputs, expected_outputs, name):
    """Compare with float32 outputs. 16-bit kernels also round their intermediate values."""
    for output, expected in zip(outputs, expected_outputs, strict=True):
        tolerance = max(1e-4, 4 * torch.finfo(output.dtype).eps)
        torch.testing.assert_close(
            output.float(),
            expected,
            atol=tolerance,
            rtol=tolerance,
            msg=lambda message: f"{name}: {message}",
        )
