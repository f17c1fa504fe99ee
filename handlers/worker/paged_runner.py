"""The model runner of the native decoders: all chunks in one pass over a paged KV cache."""

from array import array
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from handlers.checkpoint import Weights
from handlers.layers.backends.buckets import AttentionBucket, ChunkShape, bucket_chunks
from handlers.layers.backends.cpu import CpuBfloat16Backend, CpuFloat32Backend
from handlers.layers.backends.device import DeviceConfig, copy_to_device, has_slow_attention
from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.forward_batch import ForwardBatch
from handlers.layers.kv_cache import BLOCK_SIZE, count_required_blocks
from handlers.models.config import ModelConfig
from handlers.models.decoder import BackendFactory, CausalLM
from handlers.settings import Settings
from handlers.worker.cuda_graphs import CudaGraphRunner
from handlers.worker.input_batch import prepare_inputs, reorder_batch
from handlers.worker.model_runner import ModelRunner, are_logits_close, warn_about_slow_path
from handlers.worker.sampler import select_rows
from handlers.worker.types import ScheduledChunk, SchedulerOutput

SELF_TEST_LENGTHS = (200, 21, 3)  # long enough to compile every kernel variant before serving
SELF_TEST_BLOCKS = len(SELF_TEST_LENGTHS) * count_required_blocks(max(SELF_TEST_LENGTHS) + 2)
MAX_PROFILE_LENGTH = 16_384
# A smaller eager step avoids host reads in the experts, at the cost of some extra arithmetic.
MAX_STATIC_ROWS = 256


class PagedModelRunner(ModelRunner):
    name = "packed"
    supports_prefix_caching = supports_spec_decode = True

    def __init__(
        self, config: ModelConfig, body: Weights, head: Weights, device_config: DeviceConfig
    ) -> None:
        super().__init__(
            device_config, config.vocab_size, config.hidden_size, config.context_length
        )
        self.config = config
        self.model = CausalLM(config, body, head, device_config)
        self.backend = TorchBackend
        self.graph_runner: CudaGraphRunner | None = None

    @property
    def backend_name(self) -> str:
        return "cuda graphs, " * bool(self.graph_runner) + self.backend.name

    def initialize_kv_cache(
        self, settings: Settings, max_step_tokens: int, encoder_bytes: int
    ) -> int:
        causes: list[str] = []
        self._allocate_kv_cache(0)  # a minimal cache for the self-test and the profiling run
        if self.device_config.is_cuda:
            causes += self.enable_triton(settings)
        elif self.model.embed_tokens.is_cpu and self.device_config.dtype == torch.float32:
            self.backend = CpuFloat32Backend
        elif has_slow_attention(self.model.embed_tokens) and not self.config.qkv_bias:
            self.backend = CpuBfloat16Backend  # Qwen2's key bias makes scores too large for bf16
        kv_bytes = {s.device_config.device: s.kv_bytes_per_token for s in self.model.stages}
        num_blocks = self.determine_num_blocks(settings, max_step_tokens, encoder_bytes, kv_bytes)
        self._allocate_kv_cache(num_blocks)
        if self.device_config.is_cuda:  # graphs hold the cache's address, so they come last
            causes += self.enable_cuda_graphs(settings)
        warn_about_slow_path(causes)
        return num_blocks

    def enable_triton(self, settings: Settings) -> list[str]:
        """Switch to Triton kernels if they pass the self-test. Otherwise return the cause."""
        if not settings.triton:
            return ["no Triton kernels, because the `triton` setting is false"]
        reference = self._run_self_test()
        try:
            from handlers.layers.backends.triton.backend import TritonBackend

            self.backend = TritonBackend
            self._check_self_test(reference)
        except Exception as error:
            self.backend = TorchBackend
            return [f"no Triton kernels, because of {error!r}"]
        return []

    def enable_cuda_graphs(self, settings: Settings) -> list[str]:
        """Capture CUDA graphs, and keep them if they pass the self-test. Otherwise say why not."""
        if not settings.cuda_graphs:
            return ["no CUDA graphs, because the `cuda_graphs` setting is false"]
        if len(self.model.stages) > 1:
            return [f"no CUDA graphs, because the model spans {len(self.model.stages)} devices"]
        if self.device_config.load_bits != 16:
            return [f"no CUDA graphs, because load_bits is {self.device_config.load_bits}"]
        reference = self._run_self_test()
        try:
            self.graph_runner = CudaGraphRunner(
                self.forward_static, self.model.embed_tokens, pads_keys=self.backend is TorchBackend
            )
            self.graph_runner.capture_common_graphs(partial(self.prepare_inputs, []))
            self._check_self_test(reference)
        except Exception as error:
            self.graph_runner = None
            return [f"no CUDA graphs, because of {error!r}"]
        return []

    def execute_model(self, step: SchedulerOutput) -> Tensor:
        if step.block_copies:
            self._copy_blocks(step.block_copies)
        chunks = reorder_batch(step.chunks)
        if self.graph_runner and (shape := self.graph_runner.find_shape(chunks)):
            buffer = self.graph_runner.load_inputs(self.prepare_inputs(chunks, shape.num_rows))
            self._fill_pending_tokens(buffer, chunks)
            hidden_states = self.graph_runner.replay(shape)
        else:
            hidden_states = self._forward_eager(chunks)
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        end_rows = {chunk.sequence_id: end for chunk, end in zip(chunks, ends, strict=True)}
        logits_indices: list[int] = []
        for chunk in step.chunks:
            end = end_rows[chunk.sequence_id]
            logits_indices += range(end - chunk.num_logits, end)
        return self.model.lm_head(select_rows(hidden_states, logits_indices))

    def prepare_inputs(self, chunks: list[ScheduledChunk], num_rows: int) -> np.ndarray:
        return prepare_inputs(chunks, num_rows, self.config.max_short_rope_length, self.null_block)

    def forward_static(self, batch: ForwardBatch, key_length: int) -> Tensor:
        """The pass that a graph captures. Each row attends alone, to `key_length` keys at most."""
        # A row is only known to have one key, so the attention builds a mask for the rest.
        bucket = AttentionBucket(0, [ChunkShape(1, 1)] * len(batch.token_ids), key_length, 1)
        embeddings = self.model.embed_tokens[batch.token_ids]
        return self.model(embeddings, [batch], self._bind_backend([bucket], static=True))

    def get_prefix_salt(self, prompt_length: int) -> bytes:
        return b"long" if prompt_length > self.config.max_short_rope_length else b""

    def create_profile_chunk(self, num_tokens: int, num_logits: int) -> ScheduledChunk:
        """The end of a long prompt, with the null block as every block."""
        length = max(min(self.context_length, MAX_PROFILE_LENGTH), num_tokens)
        block_table = array("q", [self.null_block]) * count_required_blocks(length)
        start = length - num_tokens
        return ScheduledChunk(-1, block_table, start, [0] * num_tokens, length, num_logits)

    def close(self) -> None:
        super().close()
        del self.model
        self.graph_runner = None

    def _allocate_kv_cache(self, num_blocks: int) -> None:
        self.null_block = max(num_blocks, SELF_TEST_BLOCKS)
        for stage in self.model.stages:
            stage.allocate_kv_cache((self.null_block + 1) * BLOCK_SIZE)
            stage.kv_cache[:, -BLOCK_SIZE:] = 0

    def _copy_blocks(self, block_copies: list[tuple[int, int]]) -> None:
        for stage in self.model.stages:
            sources, targets = copy_to_device(block_copies, stage.kv_cache.device).T
            blocks = stage.kv_cache.unflatten(1, (-1, BLOCK_SIZE))
            blocks.index_copy_(1, targets, blocks.index_select(1, sources))

    def _fill_pending_tokens(self, token_ids: Tensor, chunks: list[ScheduledChunk]) -> None:
        """Copy the previous step's sampled ids on the device. Their chunks are the first rows."""
        if sequence_ids := [chunk.sequence_id for chunk in chunks if chunk.has_pending_token]:
            token_ids[: len(sequence_ids)] = self.sampler.get_pending_token_ids(sequence_ids)

    def _forward_eager(self, chunks: list[ScheduledChunk]) -> Tensor:
        is_cpu = self.model.embed_tokens.is_cpu
        num_rows = sum(len(chunk.token_ids) for chunk in chunks)
        if is_cpu and self.backend.name == "torch":
            # oneDNN builds and keeps a kernel of about 1 MB for each row count, so use few counts.
            alignment = 1 << max(num_rows.bit_length() - 4, 0)
            num_rows = -(-num_rows // alignment) * alignment
        inputs = self.prepare_inputs(chunks, num_rows)
        batches = [
            ForwardBatch.view(copy_to_device(inputs, stage.device_config.device), num_rows)
            for stage in self.model.stages
        ]
        token_ids = batches[0].token_ids.to(self.device_config.device)
        self._fill_pending_tokens(token_ids, chunks)
        embeddings = self.model.embed_tokens[token_ids]
        self.encoder_runner.merge_multimodal_embeddings(embeddings, chunks)
        buckets = bucket_chunks(ChunkShape(len(c.token_ids), c.end, c.parents) for c in chunks)
        static = not is_cpu and num_rows <= MAX_STATIC_ROWS
        return self.model(embeddings, batches, self._bind_backend(buckets, static=static))

    def _bind_backend(self, buckets: list[AttentionBucket], *, static: bool) -> BackendFactory:
        cache_heads, _ = self.config.cache_shape
        return lambda batch, cos, sin: self.backend(
            batch, buckets, cos, sin, cache_heads, static=static
        )

    def _run_self_test(self) -> Tensor:
        """The logits of a prefill and two decode steps, on non-contiguous blocks."""
        steps = [SchedulerOutput() for _ in range(3)]
        for index, length in enumerate(SELF_TEST_LENGTHS):
            block_table = array("q", range(index, SELF_TEST_BLOCKS, len(SELF_TEST_LENGTHS)))
            token_ids = [(131 * n + 7 * index) % self.vocab_size for n in range(length + 2)]
            bounds = pairwise([0, length, length + 1, length + 2])
            for step, (start, end) in zip(steps, bounds, strict=True):
                num_logits = min(end - start, 3)
                step.chunks.append(
                    ScheduledChunk(
                        index, block_table, start, token_ids[start:end], length, num_logits
                    )
                )
        for stage in self.model.stages:  # otherwise a backend that cached nothing would pass
            stage.kv_cache[:, : SELF_TEST_BLOCKS * BLOCK_SIZE] = 0
        return torch.cat([self.execute_model(step) for step in steps])

    def _check_self_test(self, reference: Tensor) -> None:
        if not are_logits_close(self._run_self_test(), reference):
            raise ArithmeticError("the self-test's logits differ from the reference path's")
