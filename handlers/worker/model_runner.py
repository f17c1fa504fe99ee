"""The base class of model runners, which execute the scheduler's steps on a device."""

import logging
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig, get_free_memory, measure_peak_memory
from handlers.layers.kv_cache import BLOCK_SIZE, count_required_blocks
from handlers.settings import Settings
from handlers.worker.encoder_runner import EncoderRunner
from handlers.worker.sampler import AsyncModelRunnerOutput, Sampler
from handlers.worker.types import (
    MAX_STEP_LOGITS,
    Row,
    SamplingParams,
    SamplingRow,
    ScheduledChunk,
    SchedulerOutput,
)

logger = logging.getLogger(__name__)

# cuDNN attention is excluded: it builds a plan for each new sequence length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
GPU_MARGIN_BYTES = 2**30  # for CUDA graphs and allocator fragmentation, which profiling misses
MIN_CPU_CACHE_TOKENS = 16_384
CPU_SPARE_TOKENS = 2048  # room for small requests beside one that fills the context
# The sampling parameters that need the most memory.
PROFILE_PARAMS = SamplingParams(
    temperature=1.0, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1, logit_bias={0: 1.0}
)


class ModelRunner:
    """A step is `update_states`, `execute_model`, then `sample_tokens`. None waits for a GPU."""

    name: ClassVar[str]  # the `decoder` label of the `handlers_engine_info` metric
    supports_prefix_caching: ClassVar[bool] = False
    # Whether a chunk may start before the previous one's end. Speculative decoding and overlapped
    # steps both need this, to discard tokens.
    supports_spec_decode: ClassVar[bool] = False

    def __init__(
        self, device_config: DeviceConfig, vocab_size: int, hidden_size: int, context_length: int
    ) -> None:
        self.device_config = device_config
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.context_length = context_length
        self.sampler = Sampler(vocab_size, device_config.device)
        self.encoder_runner = EncoderRunner(device_config)

    @property
    def backend_name(self) -> str:
        """The optimizations in use: the `path` label of the `handlers_engine_info` metric."""
        return "torch"

    @property
    def is_asynchronous(self) -> bool:
        """Whether `execute_model` returns before the device has finished."""
        return self.device_config.is_cuda

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        """The context in which all other methods must be called."""
        device_context = self.device_config.use_device()
        with torch.inference_mode(), device_context, sdpa_kernel(ATTENTION_BACKENDS):
            yield

    def initialize_kv_cache(
        self, settings: Settings, max_step_tokens: int, encoder_bytes: int
    ) -> int:
        """Prepare to serve, leaving `encoder_bytes` free. Returns the number of KV blocks."""
        raise NotImplementedError

    def update_states(self, step: SchedulerOutput) -> None:
        """Apply the state changes of `step`. Called even if it has no chunks."""
        for sequence_id in step.freed_sequence_ids:
            self.sampler.state.free_sequence(sequence_id)
        self.encoder_runner.update_states(step)

    def execute_model(self, step: SchedulerOutput) -> Tensor:
        """Run the forward pass. Returns the chunks' logits in order: (num_logits, vocab_size)."""
        raise NotImplementedError

    def sample_tokens(self, logits: Tensor, rows: list[Row]) -> AsyncModelRunnerOutput:
        return self.sampler.sample_tokens(logits, rows)

    def get_prefix_salt(self, prompt_length: int) -> bytes:
        """Sequences share cached blocks only if their salts are equal."""
        return b""

    def close(self) -> None:
        """Free the weights and the caches."""
        self.encoder_runner.close()
        self.sampler = Sampler(self.vocab_size, torch.device("cpu"))

    def create_profile_chunk(self, num_tokens: int, num_logits: int) -> ScheduledChunk:
        """A dummy prefill that the runner can execute before its KV cache is sized."""
        return ScheduledChunk(-1, array("q"), 0, [0] * num_tokens, num_tokens, num_logits)

    def determine_num_blocks(
        self,
        settings: Settings,
        max_step_tokens: int,
        encoder_bytes: int,
        kv_bytes_per_token: dict[torch.device, int],
    ) -> int:
        """The size of the KV cache. On a GPU, it takes what a profiling run leaves free."""
        if settings.kv_cache_tokens:
            return count_required_blocks(settings.kv_cache_tokens)
        limits = [self.context_length * settings.max_running_sequences]
        if self.device_config.is_cuda:
            peak_bytes = measure_peak_memory(
                lambda: self._run_profile(settings, max_step_tokens), kv_bytes_per_token
            )
            peak_bytes[self.device_config.device] += encoder_bytes
        else:
            limits.append(max(self.context_length + CPU_SPARE_TOKENS, MIN_CPU_CACHE_TOKENS))
        for device, token_bytes in kv_bytes_per_token.items():
            free_bytes = get_free_memory(device)
            if self.device_config.is_cuda:
                # On a small GPU, a usable cache matters more than the largest image, which may
                # then fail with an out-of-memory error.
                cache_bytes = max(
                    free_bytes - peak_bytes[device] - GPU_MARGIN_BYTES, free_bytes // 3
                )
            else:
                cache_bytes = free_bytes // 2
            if cache_bytes < BLOCK_SIZE * token_bytes:
                raise CheckpointError(
                    f"cannot allocate the KV cache on {device}: {cache_bytes} bytes are available "
                    f"and one block needs {BLOCK_SIZE * token_bytes}; use a device with more "
                    "memory or set load_bits to 8 or 4"
                )
            limits.append(cache_bytes // token_bytes)
        return min(limits) // BLOCK_SIZE

    def _run_profile(self, settings: Settings, max_step_tokens: int) -> None:
        """Run the largest step, and sample a full batch with the most expensive parameters."""
        num_tokens = min(max_step_tokens, self.context_length)
        chunk = self.create_profile_chunk(num_tokens, min(num_tokens, MAX_STEP_LOGITS))
        num_rows = min(settings.max_running_sequences, chunk.num_logits)
        rows: list[Row] = [
            SamplingRow(index, 1, index, PROFILE_PARAMS, array("q", [0]), 1)
            for index in range(num_rows)
        ]
        try:
            logits = self.execute_model(SchedulerOutput([chunk]))
            # A temporary sampler, so that its state tables are freed and count toward the peak.
            Sampler(self.vocab_size, logits.device).sample_tokens(logits, rows).get_output()
        except torch.OutOfMemoryError:
            logger.warning(
                "The profiling run is out of memory at max_step_tokens=%d and "
                "max_running_sequences=%d; lower them if large steps fail",
                max_step_tokens,
                settings.max_running_sequences,
            )
        self.update_states(SchedulerOutput(freed_sequence_ids=[chunk.sequence_id]))


def warn_about_slow_path(causes: list[str]) -> None:
    if causes:
        logger.warning("Serving on a GPU without the tuned path: %s", "; ".join(causes))


def are_logits_close(logits: Tensor, reference: Tensor) -> bool:
    """Whether each row differs from `reference` by no more than 16-bit rounding explains."""
    error = (logits.float() - reference.float()).norm(dim=-1)
    return bool((error <= 0.1 * reference.float().norm(dim=-1)).all())
