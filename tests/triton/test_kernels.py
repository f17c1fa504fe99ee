"""Each Triton operation against the torch backend, and its compilation without a C compiler."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton

from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.backends.triton.backend import TritonBackend
from handlers.layers.backends.triton.driver import get_device
from tests.triton.cases import CASES, assert_outputs_close, prepare_case


def run_kernel_check(argument, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    process = subprocess.run(
        [sys.executable, "-m", "tests.triton.kernel_checks", argument],
        cwd=Path(__file__).parents[2],
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    # The compiler logs a failed pass, and ctypes an exception in a callback; both then continue.
    assert "error:" not in process.stderr
    assert "Exception ignored" not in process.stderr


def test_interpreted_kernels_match_torch_backend():
    if triton.__version__.startswith("3.1.") and np.__version__ >= "2":
        pytest.skip("the interpreter of Triton 3.1 gives wrong results with numpy 2")
    run_kernel_check("interpret", TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", ["75", "80", "90"])
def test_kernels_compile_and_launch_without_c_compiler(capability, tmp_path):
    run_kernel_check(capability, PATH=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path / "cache"))


def run_in_cuda_graph(run_operation):
    run_operation()  # compiles the kernels and uploads the tiles and masks of the step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run_operation()
    for output in outputs:
        output.fill_(torch.nan)  # remains if a launch was not captured
    graph.replay()
    return [output.clone() for output in outputs]


def run_in_new_thread(run_operation):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_operation).result()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_torch_backend_on_gpu(name, dtype):
    """The three modes share one test so that parallel workers do not repeat a compilation."""
    device = get_device(torch.device("cuda", 0))
    if dtype == torch.bfloat16 and device.capability < 80:
        pytest.skip("bfloat16 needs compute capability 8.0")
    if name == "attention_latent" and device.max_shared_bytes < 40 * 1024 * dtype.itemsize:
        pytest.skip("the device has too little shared memory for latent attention in this dtype")
    expected = prepare_case(name, TorchBackend, "cuda", torch.float32)()
    run_operation = prepare_case(name, TritonBackend, "cuda", dtype)
    assert_outputs_close(run_operation(), expected, "eager")
    assert_outputs_close(run_in_cuda_graph(run_operation), expected, "CUDA graph")
    assert_outputs_close(run_in_new_thread(run_operation), expected, "new thread")
