"""Linear layers, in the fastest implementation that the device and `load_bits` allow."""

from torch import Tensor, nn

from handlers.layers.backends.device import DeviceConfig
from handlers.layers.backends.onednn import PrepackedLinear, can_prepack
from handlers.layers.module import InferenceModule
from handlers.layers.quantization import make_quantized_linear


class TorchLinear(InferenceModule):
    """The reference implementation."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


def make_linear(weight: Tensor, bias: Tensor | None, device_config: DeviceConfig) -> nn.Module:
    if device_config.load_bits != 16:
        return make_quantized_linear(weight, bias, device_config)
    weight = device_config.to_device(weight)
    bias = None if bias is None else device_config.to_device(bias)
    return (PrepackedLinear if can_prepack(weight) else TorchLinear)(weight, bias)


def linear_gelu(linear: nn.Module, x: Tensor) -> Tensor:
    """The tanh GELU of `linear(x)`, fused if the layer is prepacked."""
    if isinstance(linear, PrepackedLinear):
        return linear.forward_with_gelu(x)
    return nn.functional.gelu(linear(x), approximate="tanh")


def prepack_linears(module: nn.Module) -> None:
    """Replace each `nn.Linear` in `module` with a prepacked one, if the device supports it."""
    for name, child in module.named_children():
        if type(child) is nn.Linear and can_prepack(child.weight):
            bias = None if child.bias is None else child.bias.detach()
            setattr(module, name, PrepackedLinear(child.weight.detach(), bias))
        else:
            prepack_linears(child)
