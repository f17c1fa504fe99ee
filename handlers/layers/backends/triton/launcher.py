"""A replacement for `kernel[grid](...)`, whose launcher Triton builds with a C compiler."""

import threading
from operator import attrgetter

import triton
from torch import Tensor

from handlers.layers.backends.triton import driver
from handlers.layers.backends.triton.compiler import POINTER_ALIGNMENT, compile_kernel

_COMPILE_LOCK = threading.Lock()  # Triton's compiler has process-wide state
_get_dtype = attrgetter("dtype")


class KernelLauncher:
    """Compiles a `triton.jit` function on first use and launches it through the CUDA driver API.

    A variant is compiled for each combination of constants, options, argument types and 16-byte
    alignment of the tensors outside `do_not_specialize`. Unlike Triton's JIT, it never specializes
    on the value of a scalar, so values that change between steps cause no recompilation.
    """

    def __init__(self, function: triton.JITFunction) -> None:
        self.function = function
        self._is_interpreted = not isinstance(function, triton.JITFunction)  # TRITON_INTERPRET=1
        # A pointer counts as aligned if `address & mask` is 0. A mask of 0 ignores the address.
        self._alignment_masks = [
            0 if parameter.do_not_specialize else POINTER_ALIGNMENT - 1
            for parameter in (() if self._is_interpreted else function.params)
        ]
        # The loaded function and its null scratch pointers, by specialization key.
        self._variants: dict[tuple, tuple[driver.CudaFunction, tuple[int, ...]]] = {}

    def launch(
        self,
        grid: tuple[int, int, int],
        tensors: tuple[Tensor, ...],
        scalars: tuple[float, ...],
        constants: tuple[int, ...],
        num_warps: int = 4,
        num_stages: int = 3,
    ) -> None:
        """Enqueue the kernel on torch's current stream for the device of `tensors`.

        The kernel's parameters are `tensors`, `scalars` (int32 or float32) and `constants`.
        """
        if 0 in grid:
            return
        if self._is_interpreted:
            self.function[grid](*tensors, *scalars, *constants)
            return
        addresses = [*map(Tensor.data_ptr, tensors)]
        # The key has devices and contiguity so that invalid tensors always reach `_load_variant`.
        key = (
            constants,
            num_warps,
            num_stages,
            *map(_get_dtype, tensors),
            *map(Tensor.get_device, tensors),
            *map(Tensor.is_contiguous, tensors),
            *map(bool, map(int.__and__, addresses, self._alignment_masks)),
            *map(type, scalars),
        )
        if (variant := self._variants.get(key)) is None:
            with _COMPILE_LOCK:
                if key not in self._variants:
                    options = {"num_warps": num_warps, "num_stages": num_stages}
                    self._variants[key] = self._load_variant(tensors, scalars, constants, options)
            variant = self._variants[key]
        function, scratch_pointers = variant
        function.launch(grid, (*addresses, *scalars, *scratch_pointers))

    def _load_variant(
        self,
        tensors: tuple[Tensor, ...],
        scalars: tuple[float, ...],
        constants: tuple[int, ...],
        options: dict[str, int],
    ) -> tuple[driver.CudaFunction, tuple[int, ...]]:
        self._validate_tensors(tensors)
        device = driver.get_device(tensors[0].device)
        argument_types = [*map(_get_dtype, tensors), *map(type, scalars)]
        aligned_indices = [
            index
            for index, (tensor, mask) in enumerate(
                zip(tensors, self._alignment_masks, strict=False)
            )
            if mask and not tensor.data_ptr() & mask
        ]
        binary = compile_kernel(
            self.function, argument_types, aligned_indices, constants, options, device.capability
        )
        function = driver.CudaFunction(
            device,
            binary.name,
            binary.cubin,
            binary.parameter_format,
            binary.num_warps,
            binary.shared_bytes,
        )
        return function, (0,) * binary.num_scratch_pointers

    def _validate_tensors(self, tensors: tuple[Tensor, ...]) -> None:
        """Reject what the kernel would misread. An illegal address would corrupt the context."""
        for name, tensor in zip(self.function.arg_names, tensors, strict=False):
            if tensor.device != tensors[0].device:
                raise ValueError(
                    f"kernel {self.function.__name__}: {name} is on {tensor.device}, "
                    f"expected {tensors[0].device}"
                )
            if not tensor.is_contiguous():
                raise ValueError(
                    f"kernel {self.function.__name__}: {name} must be contiguous, got "
                    f"shape={tuple(tensor.shape)} and stride={tensor.stride()}"
                )
