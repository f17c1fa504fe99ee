"""ctypes bindings for the part of the CUDA driver API that loads and launches a cubin."""

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

import torch

LIBRARY_NAME = "libcuda.so.1"
DEFAULT_SHARED_MEMORY_BYTES = 48 * 1024  # a kernel must opt in to more
WARP_SIZE = 32

# Names and values as in cuda.h.
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_FUNC_CACHE_PREFER_SHARED = 1

# Every function returns a CUresult. CUdevice and the enums are ints, other handles are pointers.
ARGUMENT_TYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_void_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuFuncSetCacheConfig": (c_void_p, c_int),
    # function, grid (3), block (3), shared memory bytes, stream, parameters, extra
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
# These keep the GIL: they take microseconds, and a thread that releases the GIL may wait a whole
# switch interval (5 ms) to get it back. They cannot deadlock, as the driver never calls Python.
NON_BLOCKING_FUNCTIONS = ("cuCtxGetCurrent", "cuLaunchKernel")


class CudaDriverError(RuntimeError):
    """A driver call returned an error, or a kernel exceeds a limit of the device."""


class CudaDevice:
    """A GPU and its primary context, which is the context that torch uses."""

    def __init__(self, index: int) -> None:
        self.index, self.functions = index, _bind_functions()
        self._handle, self.context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self._handle), index)
        # Never released: kernels stay loaded until exit, because CUDA graphs refer to them.
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), self._handle)
        major = self._get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.capability = 10 * major + minor
        self.max_shared_bytes = self._get_attribute(
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        )

    def call(self, function_name: str, *arguments: object) -> None:
        if status := self.functions[function_name](*arguments):
            raise self.make_error(function_name, status)

    def make_error(self, operation: str, status: int) -> CudaDriverError:
        name = c_char_p()
        is_unknown = self.functions["cuGetErrorName"](status, byref(name))
        error_name = "an unknown error" if is_unknown or not name.value else name.value.decode()
        return CudaDriverError(
            f"{operation} failed on cuda:{self.index} with {error_name} (code {status})"
        )

    @contextmanager
    def use_context(self) -> Iterator[None]:
        """Make the context current, then restore the previous one: torch's current device."""
        self.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _get_attribute(self, attribute: int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), attribute, self._handle)
        return value.value


class CudaFunction:
    """A kernel loaded on one device. `parameter_format` has a `struct` code for each parameter."""

    def __init__(
        self,
        device: CudaDevice,
        name: str,
        cubin: bytes,
        parameter_format: str,
        num_warps: int,
        shared_bytes: int,
    ) -> None:
        if shared_bytes > device.max_shared_bytes:
            raise CudaDriverError(
                f"kernel {name} needs {shared_bytes} bytes of shared memory and "
                f"cuda:{device.index} has {device.max_shared_bytes}"
            )
        self._device, self._name, self._cubin = device, name, cubin
        self._num_threads, self._shared_bytes = WARP_SIZE * num_warps, shared_bytes
        self._handle = self._load_cubin()
        self._get_context = device.functions["cuCtxGetCurrent"]
        self._launch_kernel = device.functions["cuLaunchKernel"]

        # cuLaunchKernel takes a pointer to each value and copies the values before it returns,
        # also during graph capture. One buffer, guarded by a lock, therefore serves all launches.
        self._lock, self._current_context = threading.Lock(), c_void_p()
        self._layout = struct.Struct(parameter_format)
        self._buffer = (ctypes.c_uint64 * len(parameter_format))()
        offsets = [
            struct.calcsize(parameter_format[: index + 1]) - struct.calcsize(code)
            for index, code in enumerate(parameter_format)
        ]
        address = ctypes.addressof(self._buffer)
        self._parameters = (c_void_p * len(offsets))(*[address + offset for offset in offsets])

    def launch(self, grid: tuple[int, int, int], values: Sequence[float]) -> None:
        """Enqueue the kernel on torch's current stream for the device. Thread-safe."""
        device = self._device
        stream = get_current_stream(device.index)
        with self._lock:
            self._layout.pack_into(self._buffer, 0, *values)
            if status := self._get_context(self._current_context):
                raise device.make_error("cuCtxGetCurrent", status)
            if self._current_context.value == device.context.value:
                self._enqueue(grid, stream)
            else:  # a new thread has no context, and another device may be current
                with device.use_context():
                    self._enqueue(grid, stream)

    def _enqueue(self, grid: tuple[int, int, int], stream: int) -> None:
        status = self._launch_kernel(
            self._handle,
            *grid,
            self._num_threads,
            1,
            1,
            self._shared_bytes,
            stream,
            self._parameters,
            None,
        )
        if status:
            raise self._device.make_error(f"cuLaunchKernel({self._name}, grid={grid})", status)

    def _load_cubin(self) -> c_void_p:
        device, module, handle = self._device, c_void_p(), c_void_p()
        with device.use_context():
            device.call("cuModuleLoadData", byref(module), self._cubin)
            device.call("cuModuleGetFunction", byref(handle), module, self._name.encode())
            if self._shared_bytes > DEFAULT_SHARED_MEMORY_BYTES:
                attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                device.call("cuFuncSetCacheConfig", handle, CU_FUNC_CACHE_PREFER_SHARED)
                device.call("cuFuncSetAttribute", handle, attribute, self._shared_bytes)
        return handle


@cache
def get_device(device: torch.device) -> CudaDevice:
    if device.type != "cuda":
        raise ValueError(f"Triton kernels need CUDA tensors, got device={device}")
    return CudaDevice(device.index)


def get_current_stream(device_index: int) -> int:
    """Return the CUstream without building a `torch.cuda.Stream`, which takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def open_library(*, release_gil: bool) -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY_NAME) if release_gil else ctypes.PyDLL(LIBRARY_NAME)


def _bind_functions() -> dict[str, Any]:
    functions = {}
    for name, argument_types in ARGUMENT_TYPES.items():
        function = open_library(release_gil=name not in NON_BLOCKING_FUNCTIONS)[name]
        function.argtypes, function.restype = argument_types, c_int
        functions[name] = function
    return functions
