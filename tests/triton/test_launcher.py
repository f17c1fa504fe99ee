"""The launcher and the driver bindings, against a fake libcuda."""

import ctypes
import os
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from handlers.layers.backends.triton import driver, kernels
from handlers.layers.backends.triton.compiler import UnsupportedKernelError, extract_binary
from handlers.layers.backends.triton.driver import CudaDriverError
from tests.triton.fake_driver import (
    PRIMARY_CONTEXT,
    assert_parameters_match,
    get_constant,
    get_prototype,
    use_fake_driver,
)

SIZE = 1024
PTX = ".visible .entry kernel(\n.param .u64 .ptr .global .align 1 a,\n.param .u64 b\n)"
METADATA = {"name": "kernel", "num_warps": 4, "shared": 0, "num_ctas": 1, "global_scratch_size": 0}


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("triton_cache")


@pytest.fixture
def fake_driver(cache_directory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache_directory))
    with use_fake_driver(80) as fake:
        yield fake


def launch_silu(gate_up=None, output=None, num_rows=1):
    gate_up = torch.zeros(2 * SIZE) if gate_up is None else gate_up
    output = torch.zeros(SIZE) if output is None else output
    kernels.silu_and_mul.launch((num_rows, 1, 1), (gate_up, output), (), (SIZE, SIZE))
    return gate_up, output


def launch_merge(num_splits):
    tensors = tuple(torch.zeros(16) for _ in range(3))
    kernels.merge_attention_splits.launch((1, 1, 1), tensors, (num_splits,), (16, 32, 16))
    return tensors


def test_bindings_match_cuda_header():
    for symbol, argument_types in driver.ARGUMENT_TYPES.items():
        assert argument_types == get_prototype(symbol), symbol
    constants = {name: value for name, value in vars(driver).items() if name.startswith("CU_")}
    assert constants
    assert constants == {name: get_constant(name) for name in constants}


def test_library_can_be_opened_without_releasing_gil(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY_NAME", "libc.so.6")
    assert type(driver.open_library(release_gil=False)) is ctypes.PyDLL
    assert type(driver.open_library(release_gil=True)) is ctypes.CDLL


def test_only_aligned_pointers_get_vectorized_loads(fake_driver):
    for offset in (0, 1, 2, 4):
        launch_silu(torch.zeros(2 * SIZE + offset)[offset:])
    is_vectorized = ["ld.global.v4" in launch.kernel.ptx for launch in fake_driver.launches]
    assert is_vectorized == [True, False, False, True]
    assert len(fake_driver.compiled) == 2


def test_each_dtype_compiles_its_own_variant(fake_driver):
    for dtype in (torch.float32, torch.float16, torch.float32):
        launch_silu(torch.zeros(2 * SIZE, dtype=dtype))
    first, second, third = (launch.kernel for launch in fake_driver.launches)
    assert first is third
    assert first.ptx != second.ptx


def test_scalar_values_do_not_recompile(fake_driver):
    for num_splits in (1, 16, 7):
        tensors = launch_merge(num_splits)
        assert_parameters_match(fake_driver.launches[-1], tensors, [num_splits])
    assert len(fake_driver.compiled) == 1


def test_integer_beyond_int32_is_rejected(fake_driver):
    with pytest.raises(struct.error):
        launch_merge(2**31)
    assert not fake_driver.launches


def test_empty_grid_launches_nothing(fake_driver):
    launch_silu(num_rows=0)
    assert not fake_driver.launches


@pytest.mark.parametrize("contexts", [[], [PRIMARY_CONTEXT], [PRIMARY_CONTEXT + 8]])
def test_launch_uses_primary_context_and_restores_previous_one(fake_driver, contexts):
    fake_driver.context_stack.extend(contexts)
    launch_silu()
    assert len(fake_driver.launches) == 1
    assert fake_driver.context_stack == contexts


def test_concurrent_launches_keep_their_own_arguments(fake_driver):
    fake_driver.before_launch = lambda: time.sleep(0.002)  # lets the other threads run
    with ThreadPoolExecutor(4) as executor:
        arguments = list(executor.map(lambda count: launch_silu(num_rows=count), range(1, 17)))
    assert (len(fake_driver.compiled), len(fake_driver.launches)) == (1, 16)
    for launch in fake_driver.launches:
        assert_parameters_match(launch, arguments[launch.grid[0] - 1], [])


@pytest.mark.parametrize("symbol", [name for name in driver.ARGUMENT_TYPES if "Error" not in name])
def test_driver_error_names_the_failed_call(fake_driver, symbol, monkeypatch):
    monkeypatch.setattr(driver, "DEFAULT_SHARED_MEMORY_BYTES", -1)  # reaches the opt-in calls
    fake_driver.injected_errors[symbol] = "CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(CudaDriverError, match=rf"{symbol}.* CUDA_ERROR_OUT_OF_MEMORY \(code 2\)"):
        launch_silu()
    assert not fake_driver.launches


def test_failed_launch_restores_context_and_releases_lock(fake_driver):
    fake_driver.injected_errors["cuLaunchKernel"] = "CUDA_ERROR_INVALID_VALUE"
    with pytest.raises(CudaDriverError, match=r"silu_and_mul, grid=\(1, 1, 1\)"):
        launch_silu()
    assert not fake_driver.context_stack
    fake_driver.injected_errors.clear()
    launch_silu()
    assert len(fake_driver.launches) == 1


def test_kernel_over_shared_memory_limit_is_rejected(fake_driver):
    with pytest.raises(CudaDriverError, match=r"needs 200000 bytes .* has 101376"):
        driver.CudaFunction(driver.CudaDevice(0), "kernel", b"", "Q", 4, 200_000)


@pytest.mark.parametrize(
    ("output", "error_type", "message"),
    [
        (torch.zeros(2 * SIZE)[::2], ValueError, "output must be contiguous"),
        (torch.zeros(SIZE, dtype=torch.float64), TypeError, "output has the unsupported type"),
    ],
)
def test_invalid_tensor_is_rejected_after_valid_launch(fake_driver, output, error_type, message):
    launch_silu()
    with pytest.raises(error_type, match=message):
        launch_silu(output=output)


def test_tensors_on_different_devices_are_rejected(fake_driver):
    with pytest.raises(ValueError, match="output is on meta, expected cpu"):
        launch_silu(output=torch.zeros(SIZE, device="meta"))


def test_cpu_tensors_are_rejected():
    with pytest.raises(ValueError, match="need CUDA tensors, got device=cpu"):
        launch_silu()


def test_wrong_argument_count_is_rejected(fake_driver):
    with pytest.raises(TypeError, match="takes 2 arguments and 2 constants, got 1 and 2"):
        kernels.silu_and_mul.launch((1, 1, 1), (torch.zeros(1),), (), (SIZE, SIZE))


@pytest.mark.parametrize(
    "field",
    [
        "global_scratch_size",
        "profile_scratch_size",
        "num_ctas",
        "launch_cooperative_grid",
        "launch_pdl",
    ],
)
def test_unsupported_launch_feature_is_rejected(field):
    with pytest.raises(UnsupportedKernelError, match=f"{field}=2"):
        extract_binary(METADATA | {field: 2}, {"ptx": PTX, "cubin": b""}, "Q")


@pytest.mark.parametrize("declared_format", ["", "i", "QQ"])
def test_unexpected_ptx_parameters_are_rejected(declared_format):
    assembly = {"ptx": PTX, "cubin": b""}
    assert extract_binary(METADATA, assembly, "Q").parameter_format == "QQ"
    with pytest.raises(UnsupportedKernelError, match=r"parameters of \[64, 64\] bits"):
        extract_binary(METADATA, assembly, declared_format)


def test_unwritable_cache_falls_back_to_temporary_directory(fake_driver, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can create a directory under a file
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    launch_silu()
    assert len(fake_driver.launches) == 1
    fallback_directory = Path(os.environ["TRITON_CACHE_DIR"])
    assert fallback_directory.parent == tmp_path
    assert list(fallback_directory.glob("*/silu_and_mul.cubin"))


@pytest.mark.gpu
def test_thread_without_cuda_context_can_launch():
    """The thread makes no CUDA call through torch, which would give it a context."""
    gate_up, output = torch.randn(2 * SIZE, device="cuda"), torch.zeros(SIZE, device="cuda")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(launch_silu, gate_up, output).result()
    expected = torch.nn.functional.silu(gate_up[:SIZE]) * gate_up[SIZE:]
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="output is on cpu, expected cuda:0"):
        launch_silu(gate_up, output.cpu())
