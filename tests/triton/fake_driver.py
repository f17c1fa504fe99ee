"""An in-process libcuda. It is called through C function pointers typed from Triton's cuda.h."""

import ctypes
import re
import struct
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import triton

from handlers.layers.backends.triton import driver, kernels
from handlers.layers.backends.triton.launcher import KernelLauncher

SHARED_MEMORY_KIB = {75: 64, 80: 99, 90: 227}  # 99 is the limit of an A10G or an L4
# Handles above 2**32 expose a pointer that is truncated to a C int.
PRIMARY_CONTEXT, STREAM, FIRST_HANDLE = 0x7F00_0000_1000, 0x7F00_0000_2000, 0x7F00_0000_3000
DEVICE_HANDLE = 5
C_TYPES = {
    "unsigned int": ctypes.c_uint,
    "const char *": ctypes.c_char_p,
    **dict.fromkeys(["int", "CUresult", "CUdevice", "CUdevice_attribute"], ctypes.c_int),
    **dict.fromkeys(["CUfunction_attribute", "CUfunc_cache"], ctypes.c_int),
    **dict.fromkeys(["void *", "const void *", "CUcontext", "CUstream"], ctypes.c_void_p),
    **dict.fromkeys(["CUmodule", "CUfunction"], ctypes.c_void_p),
}
LAUNCHERS = [value for value in vars(kernels).values() if isinstance(value, KernelLauncher)]


@cache
def read_header():
    return (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()


@cache
def get_constant(name):
    return int(re.search(rf"\n +{name} += (\w+)", read_header())[1], 0)


@cache
def get_prototype(symbol):
    """Return the argument types that cuda.h declares for an exported symbol."""
    name = symbol.removesuffix("_v2")
    versioned = re.search(rf"#define {name} +({name}_v\d)", read_header())
    assert symbol == (versioned[1] if versioned else name)
    parameters = re.search(rf"\nCUresult CUDAAPI {name}\(([^)]*)\)", read_header())[1]
    type_names = [re.sub(r"\w+$", "", text).strip() for text in parameters.split(",")]
    return tuple(
        C_TYPES.get(text) or ctypes.POINTER(C_TYPES[text.removesuffix("*").strip()])
        for text in type_names
    )


@dataclass
class LoadedKernel:
    name: str
    ptx: str
    parameter_types: list[str]  # of the PTX entry, such as "u64"
    max_shared_bytes: int = 48 * 1024


@dataclass
class Launch:
    kernel: LoadedKernel
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    parameters: list[bytes]  # read with the sizes that the PTX entry declares


class FakeDriver:
    """Records launches, and returns the real driver's error codes for invalid calls."""

    def __init__(self, capability):
        self.capability, self.max_shared_bytes = capability, 1024 * SHARED_MEMORY_KIB[capability]
        self.compiled, self.kernels, self.launches = [], {}, []
        self.injected_errors = {}  # the name of the error to return, by symbol
        self.before_launch = lambda: None
        self._thread_state, self._callbacks, self._modules = threading.local(), [], {}

    @property
    def context_stack(self):
        return vars(self._thread_state).setdefault("contexts", [])

    def __getitem__(self, symbol):
        def dispatch(*arguments):
            error = self.injected_errors.get(symbol) or getattr(self, symbol)(*arguments)
            return get_constant(error) if error else 0

        callback = ctypes.CFUNCTYPE(ctypes.c_int, *get_prototype(symbol))(dispatch)
        self._callbacks.append(callback)
        return ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))  # untyped, as from dlsym

    def cuInit(self, flags):
        return "CUDA_ERROR_INVALID_VALUE" if flags else None

    def cuGetErrorName(self, status, output):
        name = re.search(rf"(CUDA_ERROR_\w+) += {status},", read_header())[1]
        self._error_name = output[0] = name.encode()

    def cuDeviceGet(self, output, ordinal):
        output[0] = DEVICE_HANDLE
        return "CUDA_ERROR_INVALID_DEVICE" if ordinal else None

    def cuDeviceGetAttribute(self, output, attribute, device):
        values = {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.max_shared_bytes,
        }
        for name, value in values.items():
            if (attribute, device) == (get_constant(f"CU_DEVICE_ATTRIBUTE_{name}"), DEVICE_HANDLE):
                output[0] = value
                return None
        return "CUDA_ERROR_INVALID_VALUE"

    def cuDevicePrimaryCtxRetain(self, output, device):
        output[0] = PRIMARY_CONTEXT
        return None if device == DEVICE_HANDLE else "CUDA_ERROR_INVALID_DEVICE"

    def cuCtxGetCurrent(self, output):
        output[0] = self.context_stack[-1] if self.context_stack else None

    def cuCtxPushCurrent_v2(self, context):
        self.context_stack.append(context)

    def cuCtxPopCurrent_v2(self, output):
        output[0] = self.context_stack.pop()

    def cuModuleLoadData(self, output, image):
        if self.context_stack[-1:] != [PRIMARY_CONTEXT]:
            return "CUDA_ERROR_INVALID_CONTEXT"
        assembly = self.compiled[-1].asm
        if ctypes.string_at(image, len(assembly["cubin"])) != assembly["cubin"]:
            return "CUDA_ERROR_INVALID_IMAGE"
        output[0] = handle = FIRST_HANDLE + len(self._modules) + len(self.kernels)
        self._modules[handle] = assembly["ptx"]
        return None

    def cuModuleGetFunction(self, output, module, name):
        ptx, name = self._modules[module], name.decode()
        if f".entry {name}(" not in ptx:
            return "CUDA_ERROR_NOT_FOUND"
        declarations = ptx.split(f".entry {name}(")[1].split(")")[0].split(",")
        output[0] = handle = FIRST_HANDLE + len(self._modules) + len(self.kernels)
        types = [declaration.split()[1].lstrip(".") for declaration in declarations]
        self.kernels[handle] = LoadedKernel(name, ptx, types)
        return None

    def cuFuncSetCacheConfig(self, function, config):
        return None if function in self.kernels else "CUDA_ERROR_INVALID_HANDLE"

    def cuFuncSetAttribute(self, function, attribute, value):
        expected = get_constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")
        if attribute != expected or value > self.max_shared_bytes:
            return "CUDA_ERROR_INVALID_VALUE"
        self.kernels[function].max_shared_bytes = value
        return None

    def cuLaunchKernel(self, function, *arguments):
        *dimensions, shared_bytes, stream, pointers, extra = arguments
        if self.context_stack[-1:] != [PRIMARY_CONTEXT]:
            return "CUDA_ERROR_INVALID_CONTEXT"
        kernel = self.kernels[function]
        if extra or 0 in dimensions or shared_bytes > kernel.max_shared_bytes:
            return "CUDA_ERROR_INVALID_VALUE"
        self.before_launch()
        parameters = [
            ctypes.string_at(pointers[index], int(parameter_type[1:]) // 8)
            for index, parameter_type in enumerate(kernel.parameter_types)
        ]
        grid, block = tuple(dimensions[:3]), tuple(dimensions[3:])
        self.launches.append(Launch(kernel, grid, block, shared_bytes, stream, parameters))
        return None


@contextmanager
def use_fake_driver(capability):
    """Send launches on CPU tensors to a `FakeDriver`, starting with no kernel loaded."""
    fake, compile_source = FakeDriver(capability), triton.compile

    def record_compilation(*arguments):
        fake.compiled.append(compile_source(*arguments))
        return fake.compiled[-1]

    patches = [
        mock.patch.object(triton, "compile", record_compilation),
        mock.patch.object(driver, "open_library", lambda release_gil: fake),
        mock.patch.object(driver, "get_device", cache(lambda _: driver.CudaDevice(0))),
        mock.patch.object(driver, "get_current_stream", lambda _: STREAM),
        *(mock.patch.object(launcher, "_variants", {}) for launcher in LAUNCHERS),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield fake


def assert_parameters_match(launch, tensors, scalars):
    """Compare what the driver read with the arguments. Further parameters must be null pointers."""
    # Newer LLVM versions declare every PTX parameter as untyped bits.
    pointer_types = {"u64", "b64"}
    expected = [(pointer_types, struct.pack("Q", tensor.data_ptr())) for tensor in tensors]
    for scalar in scalars:
        ptx_type, code = ("f32", "f") if isinstance(scalar, float) else ("u32", "i")
        expected.append(({ptx_type, "b32"}, struct.pack(code, scalar)))
    num_scratch_pointers = len(launch.parameters) - len(expected)
    assert num_scratch_pointers in ((0,) if triton.__version__[:4] in ("3.1.", "3.2.") else (1, 2))
    expected += [(pointer_types, bytes(8))] * num_scratch_pointers
    assert launch.parameters == [value for _, value in expected], launch.kernel.name
    for ptx_type, (allowed_types, _) in zip(launch.kernel.parameter_types, expected, strict=True):
        assert ptx_type in allowed_types, launch.kernel.name
