"""KV cache sizing and the slow-path warning, with a CPU that reports itself as a CUDA device."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig, resolve_device_config
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.settings import Settings
from handlers.worker import model_runner
from tests.worker.steps import make_model_runner

MIB = 2**20
PEAK_BYTES = 50 * MIB


@pytest.fixture
def runner(monkeypatch):
    runner = make_model_runner("llama", "cpu", torch.float32)
    monkeypatch.setattr(DeviceConfig, "is_cuda", True)
    monkeypatch.setattr(DeviceConfig, "use_device", lambda _: nullcontext())
    monkeypatch.setattr(model_runner, "GPU_MARGIN_BYTES", 10 * MIB)

    def measure_peak_memory(function, devices):
        function()
        return dict.fromkeys(devices, PEAK_BYTES)

    monkeypatch.setattr(model_runner, "measure_peak_memory", measure_peak_memory)
    return runner


@pytest.mark.parametrize(("free_mib", "expected_mib"), [(200, 120), (90, 30)])
def test_kv_cache_takes_the_memory_that_profiling_leaves(
    runner, monkeypatch, free_mib, expected_mib
):
    execute_model, steps = runner.execute_model, []
    monkeypatch.setattr(runner, "execute_model", lambda s: steps.append(s) or execute_model(s))
    monkeypatch.setattr(model_runner, "get_free_memory", lambda _: free_mib * MIB)
    num_blocks = runner.initialize_kv_cache(
        Settings(triton=False, cuda_graphs=False), 600, 20 * MIB
    )
    assert [len(chunk.token_ids) for step in steps for chunk in step.chunks] == [600]
    block_bytes = BLOCK_SIZE * runner.model.stages[0].kv_bytes_per_token
    assert num_blocks == expected_mib * MIB // block_bytes


def test_kv_cache_without_room_for_a_block_is_an_error(runner, monkeypatch):
    monkeypatch.setattr(model_runner, "get_free_memory", lambda _: 300)
    with pytest.raises(CheckpointError, match="100 bytes are available and one block needs"):
        runner.initialize_kv_cache(Settings(triton=False), 16, 0)


def test_slow_path_logs_one_warning_with_every_cause(runner, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "handlers.layers.backends.triton.backend", None)
    caplog.clear()
    runner.initialize_kv_cache(Settings(kv_cache_tokens=64, cuda_graphs=False), 16, 0)
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert "no Triton kernels, because of ModuleNotFoundError" in record.message
    assert "no CUDA graphs, because the `cuda_graphs` setting is false" in record.message


def test_cpu_kv_cache_fits_the_memory_of_the_container(monkeypatch):
    runner = make_model_runner("llama", "cpu", torch.float32)
    monkeypatch.setattr("handlers.layers.backends.device.get_available_memory", lambda: MIB)
    block_bytes = BLOCK_SIZE * runner.model.stages[0].kv_bytes_per_token
    assert runner.initialize_kv_cache(Settings(), 16, 0) == MIB // 2 // block_bytes


@pytest.mark.parametrize(("variable", "expected"), [(None, [3]), ("8", [])])
def test_thread_count_follows_the_cpu_quota_unless_it_is_set(monkeypatch, variable, expected):
    calls = []
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr("handlers.layers.backends.device.get_cpu_limit", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    resolve_device_config("cpu", "float32", 16)
    assert calls == expected


@pytest.mark.gpu
def test_tuned_path_serves_an_image_without_a_c_compiler(tiny_checkpoint, tmp_path):
    code = (
        "import pathlib, shutil, sys; from handler import EndpointHandler\n"
        "assert not any(map(shutil.which, ['cc', 'gcc', 'clang']))\n"
        "handler = EndpointHandler(sys.argv[1], max_running_sequences=4)\n"
        "image = pathlib.Path('examples/house.png').read_bytes()\n"
        "handler({'inputs': {'image': image, 'question': 'What?'}, 'max_new_tokens': 8})\n"
        "print(handler.engine.backend_name)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code, tiny_checkpoint("smolvlm")[0]],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "cuda graphs, triton", result.stderr
