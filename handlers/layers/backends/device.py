"""Device and dtype selection, per-device batch limits, and memory queries."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handlers.errors import CheckpointError
from handlers.resources import get_available_memory, get_cpu_limit


@dataclass(frozen=True)
class BatchLimits:
    """Batch sizes for one device type, so that other modules need not branch on it."""

    max_step_tokens: int  # the default token budget of a decoder step
    step_overhead_rows: int  # the fixed cost of a decoder step, in rows of the batch
    encoder_batch_tokens: int  # placeholder tokens of the media in one `encode_media` call
    encoder_batch_patches: int  # patches in one encoder forward pass; a larger image runs alone
    encoder_chunk_rows: int  # patches that an encoder layer processes between two yields


# A CPU gains little from batching: small batches stay in its cache and delay decode steps less.
CPU_LIMITS = BatchLimits(512, 16, 256, 1024, 1024)
GPU_LIMITS = BatchLimits(4096, 32, 4096, 32_768, 8192)


def get_batch_limits(device: torch.device) -> BatchLimits:
    return CPU_LIMITS if device.type == "cpu" else GPU_LIMITS


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device  # holds the encoders, the embedding table and the first layers
    dtype: torch.dtype
    load_bits: int = 16
    pipeline_devices: tuple[torch.device, ...] = ()  # hold the layers that `device` cannot

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def use_device(self) -> AbstractContextManager[Any]:
        """Make `device` the thread's current GPU, which kernels and CUDA graphs launch on."""
        return torch.cuda.device(self.device) if self.is_cuda else nullcontext()


def resolve_device_config(device: str, dtype: str, load_bits: int) -> DeviceConfig:
    if load_bits not in (4, 8, 16):
        raise CheckpointError(f"load_bits is {load_bits}; use 16, 8 or 4")
    limit_cpu_threads()
    if device == "auto":
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        first, *others = gpus or [torch.device("cpu")]
    else:
        first, others = _parse_device(device), []
    resolved_dtype = _get_native_dtype(first) if dtype == "auto" else getattr(torch, dtype)
    return DeviceConfig(first, resolved_dtype, load_bits, tuple(others))


def limit_cpu_threads() -> None:
    """torch starts a thread for each core of the machine, even in a container with a CPU quota."""
    if "OMP_NUM_THREADS" not in os.environ and (limit := get_cpu_limit()) < torch.get_num_threads():
        torch.set_num_threads(limit)


def get_free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return get_available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def measure_peak_memory(
    function: Callable[[], object], devices: Iterable[torch.device]
) -> dict[torch.device, int]:
    """The most bytes that `function` holds on each CUDA device, beyond those that it keeps."""
    devices = list(devices)
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    function()
    return {
        device: torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        for device in devices
    }


def has_slow_attention(tensor: Tensor) -> bool:
    """Without AMX, a CPU's bf16 SDPA runs at under half the speed of explicit matmuls."""
    is_bf16 = tensor.dtype == torch.bfloat16
    return tensor.is_cpu and is_bf16 and not torch.cpu._is_amx_tile_supported()


def stage_on_host(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """`values` as a host tensor from which `device` can copy without blocking the host.

    torch's pinned-memory allocator reuses a buffer only after the copies from it have completed,
    so each step in flight has its own buffers.
    """
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def copy_to_device(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Copy host values to `device`, without waiting for the work that is queued on it."""
    return stage_on_host(values, device, dtype).to(device, non_blocking=True)


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """An event that completes with the work queued so far. None on a synchronous device."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_fatal_error(error: Exception) -> bool:
    """Any CUDA error other than out-of-memory leaves the CUDA context unusable."""
    return "CUDA error" in str(error) and "out of memory" not in str(error)


def _parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise CheckpointError(f"device {name!r} is not available; use auto, cpu or cuda") from error


def _get_native_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        # `is_bf16_supported` also counts emulation, so it returns True on a T4.
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
