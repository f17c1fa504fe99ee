"""Linear layers with weights quantized to 8 or 4 bits by bitsandbytes."""

from types import ModuleType

import torch
from torch import nn
from torch.nn import functional

from handlers.errors import CheckpointError
from handlers.layers.backends.device import DeviceConfig


class Int8Linear(nn.Module):
    """Weight-only int8, with one scale for each output channel.

    bitsandbytes' own layer also quantizes the input, except for the outlier columns of the whole
    batch. That makes a row's output depend on other rows, and its host read breaks CUDA graphs.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        codes, absmax, _ = _import_bitsandbytes().functional.int8_vectorwise_quant(weight.half())
        self.weight = nn.Buffer(codes)
        self.scale = nn.Buffer((absmax / 127).to(weight.dtype)[:, None])
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.linear(hidden, self.weight * self.scale, self.bias)


class Nf4Linear(nn.Module):
    """NF4 with double quantization, as in QLoRA."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        bitsandbytes = _import_bitsandbytes()
        codes, self.state = bitsandbytes.functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=True
        )
        self.weight = nn.Buffer(codes)
        self.bias = None if bias is None else nn.Buffer(bias)
        self._matmul = bitsandbytes.matmul_4bit

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._matmul(hidden, self.weight.t(), self.state, bias=self.bias)


def make_quantized_linear(
    weight: torch.Tensor, bias: torch.Tensor | None, device_config: DeviceConfig
) -> nn.Module:
    """A layer on `device_config.device`, in its `dtype`. It cannot be moved."""
    layer = {8: Int8Linear, 4: Nf4Linear}[device_config.load_bits]
    if bias is not None:
        bias = bias.detach().to(device_config.device, device_config.dtype)
    return layer(weight.detach().to(device_config.device, device_config.dtype).contiguous(), bias)


def _import_bitsandbytes() -> ModuleType:
    try:
        import bitsandbytes
    except ImportError as error:
        raise CheckpointError(
            "load_bits 8 and 4 need the bitsandbytes package; "
            "add it to requirements.txt, or set load_bits to 16"
        ) from error
    return bitsandbytes
