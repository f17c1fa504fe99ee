"""Our server on a CPU, with a timer in place of a GPU's forward pass.

Usage: python -m benchmarks.simulated_server MODEL PORT COUNTER_PATH

Everything on the host is real: HTTP, scheduling, input packing, grammar masks and the sampler.
"""

import sys
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
import torch

from handlers.families import EndpointHandler
from handlers.layers.backends import device
from handlers.server import serve
from handlers.worker.cuda_graphs import MAX_BLOCK_TABLE_SIZE, CudaGraphRunner, GraphShape
from handlers.worker.model_runner import ModelRunner
from handlers.worker.types import SchedulerOutput

# An estimate for an 8B model in bf16 on an H100.
STEP_OVERHEAD_S = 0.7e-3
WEIGHT_READ_S = 5.4e-3
COMPUTE_S_PER_TOKEN = 0.0215e-3
KV_READ_S_PER_TOKEN = 47e-9
SETTINGS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 400_000}


def estimate_step_duration(step: SchedulerOutput) -> float:
    num_tokens = sum(len(chunk.token_ids) for chunk in step.chunks)
    num_cached = sum(chunk.start for chunk in step.chunks if chunk.start >= chunk.prompt_length)
    matmul_s = max(WEIGHT_READ_S, COMPUTE_S_PER_TOKEN * num_tokens)
    return STEP_OVERHEAD_S + matmul_s + KV_READ_S_PER_TOKEN * num_cached


class SimulatedGraphRunner(CudaGraphRunner):
    """Takes the steps that CUDA graphs would, and copies their inputs, but captures nothing."""

    def __init__(self, get_hidden_states: Callable[[int], torch.Tensor]) -> None:
        self._pads_keys, self._get_hidden_states = False, get_hidden_states
        self._input_buffer = torch.zeros(2 * MAX_BLOCK_TABLE_SIZE, dtype=torch.long)

    def replay(self, shape: GraphShape) -> torch.Tensor:
        return self._get_hidden_states(shape.num_rows)


def simulate_device(runner, stop_token_ids: list[int], counters: np.ndarray) -> None:
    """Queue the steps of `runner` on a simulated device.

    `counters` gets the total duration of the steps, the start of the first and the end of the last.
    """
    execute_model, sample_tokens, idle_at = runner.execute_model, runner.sample_tokens, 0.0
    hidden_states, random = torch.randn(2**16, runner.hidden_size), np.random.default_rng(0)

    def get_hidden_states(num_rows):
        start = random.integers(len(hidden_states) - num_rows)
        return hidden_states[start : start + num_rows]

    def launch_step(step):
        nonlocal idle_at
        logits, duration_s = execute_model(step), estimate_step_duration(step)
        started_at = max(idle_at, time.perf_counter())
        idle_at = started_at + duration_s
        busy_s, first_started_at, _ = counters.tolist()
        counters[:] = busy_s + duration_s, first_started_at or started_at, idle_at
        logits.numpy()[:, stop_token_ids] = -1e4  # so that completions reach their full length
        return logits

    def launch_sampler(logits, rows):
        output, ready_at = sample_tokens(logits, rows), idle_at

        def wait_until_ready():
            if (remaining_s := ready_at - time.perf_counter()) > 0:
                time.sleep(remaining_s)

        output.wait_until_ready = wait_until_ready
        return output

    runner.model.forward = lambda embeddings, *_: get_hidden_states(len(embeddings))
    runner.graph_runner = SimulatedGraphRunner(get_hidden_states)
    runner.execute_model, runner.sample_tokens = launch_step, launch_sampler


def main() -> None:
    model, port, counter_path = sys.argv[1:]
    torch.set_num_threads(1)  # on a GPU, the host runs no parallel operators
    with (
        patch.object(device, "CPU_LIMITS", device.GPU_LIMITS),
        patch.object(ModelRunner, "is_asynchronous", True),
    ):
        handler = EndpointHandler(model, **SETTINGS)
    counters = np.asarray(np.memmap(counter_path, np.float64, "r+"))
    simulate_device(handler.engine.model_runner, sorted(handler.stop_token_ids), counters)
    serve(handler, port=int(port))


if __name__ == "__main__":
    main()
