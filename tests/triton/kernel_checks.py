"""Checks that test_kernels.py runs in subprocesses, because Triton selects its mode on import."""

import re
import shutil
import sys
from unittest import mock

import torch

from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.backends.triton import backend, kernels
from handlers.layers.backends.triton.backend import TritonBackend
from handlers.layers.backends.triton.launcher import KernelLauncher
from tests.triton.cases import CASES, assert_outputs_close, prepare_case
from tests.triton.fake_driver import LAUNCHERS, STREAM, assert_parameters_match, use_fake_driver

# A 16-byte load from global memory, into registers or asynchronously into shared memory.
VECTOR_LOAD = re.compile(r"ld\.global\.v4\.b32|cp\.async\.cg\.shared\.global")
# These cases differ from an earlier one only in values that change from step to step.
CASES_WITHOUT_COMPILATION = {"rope_qk_norm_decode", "attention_decode"}


def make_interpreter_range(*bounds):
    """Older interpreters call `int` on a 1-D array for a loop bound, which numpy 2.4 rejects."""
    return range(*(x.handle.data.item() if hasattr(x, "handle") else x for x in bounds))


def check_interpreter(dtype=torch.float32):
    """Compare each operation with the torch backend. The interpreter's bf16 `tl.dot` is wrong."""
    with (
        mock.patch.object(backend, "MAX_SPLITS", 2),  # the interpreter runs programs serially
        mock.patch.object(kernels, "range", make_interpreter_range, create=True),
    ):
        for name in CASES:
            outputs = prepare_case(name, TritonBackend, "cpu", dtype)()
            expected = prepare_case(name, TorchBackend, "cpu", torch.float32)()
            assert_outputs_close(outputs, expected, name)


def check_launches(capability):
    """Compile, load and launch each operation, and check what the driver receives."""
    assert not any(map(shutil.which, ["cc", "gcc", "clang"]))
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    launch_kernel = KernelLauncher.launch

    def launch_and_check(launcher, grid, tensors, scalars, constants, **options):
        fake.launches.clear()
        launch_kernel(launcher, grid, tensors, scalars, constants, **options)
        [launch] = fake.launches
        assert launch.kernel.name == launcher.function.__name__
        assert (launch.grid, launch.stream) == (grid, STREAM)
        assert launch.block == (32 * options.get("num_warps", 4), 1, 1)
        num_threads = re.search(r"\.(?:req|max)ntid (\d+)", launch.kernel.ptx)[1]
        assert launch.block[0] == int(num_threads)
        [compiled] = [kernel for kernel in fake.compiled if kernel.asm["ptx"] is launch.kernel.ptx]
        assert launch.shared_bytes == compiled.metadata.shared <= fake.max_shared_bytes
        assert f".target sm_{capability}" in launch.kernel.ptx
        assert_parameters_match(launch, tensors, scalars)

    with (
        use_fake_driver(capability) as fake,
        mock.patch.object(KernelLauncher, "launch", launch_and_check),
        mock.patch.object(backend, "_is_hopper", lambda _: capability == 90),
    ):
        for name in CASES:
            if capability < 80 and name == "attention_latent":
                continue  # no model with a latent cache fits in the memory of such a GPU
            num_compiled = len(fake.compiled)
            prepare_case(name, TritonBackend, "cpu", dtype)()
            assert (len(fake.compiled) == num_compiled) == (name in CASES_WITHOUT_COMPILATION), name

    vectorized = {kernel.name for kernel in fake.kernels.values() if VECTOR_LOAD.search(kernel.ptx)}
    assert vectorized == {launcher.function.__name__ for launcher in LAUNCHERS}, vectorized


if __name__ == "__main__":
    with torch.inference_mode():
        check_interpreter() if sys.argv[1] == "interpret" else check_launches(int(sys.argv[1]))
