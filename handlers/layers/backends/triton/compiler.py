"""Compilation of a Triton kernel to a cubin, on Triton 3.1 and later, without a C compiler.

Nothing here may touch `triton.runtime.driver.active`, which builds a C extension on first use.
"""

import atexit
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from handlers.layers.backends.triton.driver import WARP_SIZE

logger = logging.getLogger(__name__)

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
POINTER_ALIGNMENT = 16  # loads and stores are vectorized only for pointers with this alignment
POINTER_FORMAT = "Q"
# The Triton type and the `struct` code of a tensor by its dtype, and of a scalar by its type.
PARAMETER_TYPES: dict[torch.dtype | type, tuple[str, str]] = {
    torch.float32: ("*fp32", POINTER_FORMAT),
    torch.bfloat16: ("*bf16", POINTER_FORMAT),
    torch.float16: ("*fp16", POINTER_FORMAT),
    torch.int64: ("*i64", POINTER_FORMAT),
    torch.int32: ("*i32", POINTER_FORMAT),
    int: ("i32", "i"),
    float: ("fp32", "f"),
}


class UnsupportedKernelError(RuntimeError):
    """The compiled kernel needs a launch feature or parameters that the launcher lacks."""


@dataclass(frozen=True)
class KernelBinary:
    name: str
    cubin: bytes
    parameter_format: str  # a `struct` code for each parameter, the scratch pointers included
    num_scratch_pointers: int  # appended by Triton to the declared parameters; always null here
    num_warps: int
    shared_bytes: int


def compile_kernel(
    function: triton.JITFunction,
    argument_types: Sequence[torch.dtype | type],
    aligned_indices: Sequence[int],
    constants: Sequence[int],
    options: dict[str, int],
    capability: int,
) -> KernelBinary:
    """Compile `function`, whose parameters are `argument_types` followed by `constants`.

    `aligned_indices` are the pointer parameters that are multiples of `POINTER_ALIGNMENT`.
    """
    names, num_arguments = function.arg_names, len(argument_types)
    num_constants = len(function.constexprs)
    if (num_arguments, len(constants)) != (len(names) - num_constants, num_constants):
        raise TypeError(
            f"kernel {function.__name__} takes {len(names) - num_constants} arguments and "
            f"{num_constants} constants, got {num_arguments} and {len(constants)}"
        )
    signature: dict[str, str] = {}
    parameter_format = ""
    for name, argument_type in zip(names, argument_types, strict=False):
        if argument_type not in PARAMETER_TYPES:
            raise TypeError(
                f"kernel {function.__name__}: {name} has the unsupported type {argument_type}"
            )
        signature[name], code = PARAMETER_TYPES[argument_type]
        parameter_format += code
    named_constants = dict(zip(names[num_arguments:], constants, strict=True))

    _ensure_writable_cache()
    source = _build_source(function, signature, named_constants, aligned_indices)
    options = options | {"enable_fp_fusion": True}  # Triton 3.9 warns that this default will change
    kernel = triton.compile(source, GPUTarget("cuda", capability, WARP_SIZE), options)
    return extract_binary(kernel.metadata._asdict(), kernel.asm, parameter_format)


def extract_binary(
    metadata: dict[str, Any], assembly: dict[str, Any], declared_format: str
) -> KernelBinary:
    """Check that a plain `cuLaunchKernel` with null scratch pointers can run the kernel."""
    name = metadata["name"]
    # Triton 3.1 and 3.2 have no scratch buffers. Later versions have a global and a profile one.
    scratch_fields = [field for field in metadata if field.endswith("_scratch_size")]
    required_values = dict.fromkeys(scratch_fields, 0) | {
        "num_ctas": 1,
        "launch_cooperative_grid": False,
        "launch_pdl": False,
    }
    for field, required in required_values.items():
        if (value := metadata.get(field)) not in (None, required):
            raise UnsupportedKernelError(
                f"kernel {name} has {field}={value}; the launcher supports only {required}"
            )

    # The driver cannot detect a wrong parameter list: it would read past the pointer array.
    parameter_format = declared_format + POINTER_FORMAT * len(scratch_fields)
    expected_bits = [64 if code == POINTER_FORMAT else 32 for code in parameter_format]
    if (actual_bits := _parse_parameter_bits(assembly.get("ptx", ""), name)) != expected_bits:
        raise UnsupportedKernelError(
            f"the PTX of kernel {name} from Triton {triton.__version__} has parameters of "
            f"{actual_bits} bits, expected {expected_bits}"
        )
    return KernelBinary(
        name,
        assembly["cubin"],
        parameter_format,
        len(scratch_fields),
        metadata["num_warps"],
        metadata["shared"],
    )


def _parse_parameter_bits(ptx: str, name: str) -> list[int]:
    """Return the width of each parameter of the entry `name`, or 0 for one that is no scalar."""
    entry = re.search(rf"\.entry\s+{name}\s*\(([^)]*)\)", ptx)
    widths = re.findall(r"\.param\s+(?:\.[bfsu](\d+))?", entry[1]) if entry else []
    return [int(width or 0) for width in widths]


def _build_source(
    function: triton.JITFunction,
    signature: dict[str, str],
    constants: dict[str, int],
    aligned_indices: Sequence[int],
) -> ASTSource:
    if TRITON_VERSION < (3, 2):
        attributes = triton.compiler.AttrsDescriptor(divisible_by_16=set(aligned_indices))
    elif TRITON_VERSION < (3, 3):
        hints = dict.fromkeys(aligned_indices, POINTER_ALIGNMENT)
        attributes = triton.backends.compiler.AttrsDescriptor.from_hints(hints)
    else:
        signature = signature | dict.fromkeys(constants, "constexpr")
        attributes = {
            (index,): [["tt.divisibility", POINTER_ALIGNMENT]] for index in aligned_indices
        }
    return ASTSource(function, signature, constants, attributes)


def _ensure_writable_cache() -> None:
    """Fall back to a temporary directory: Triton returns its output only through its cache."""
    try:
        get_cache_manager("00").put(b"", "write_test")
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home directory
        cache_directory = tempfile.mkdtemp(prefix="triton-cache-")
        atexit.register(shutil.rmtree, cache_directory, ignore_errors=True)
        os.environ["TRITON_CACHE_DIR"] = cache_directory
        logger.info("Triton's cache is not writable (%s); using %s", error, cache_directory)
