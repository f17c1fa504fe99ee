"""Linear layers for a CPU, with weights prepacked for oneDNN."""

import torch
from torch import Tensor

from handlers.layers.module import InferenceModule


class PrepackedLinear(InferenceModule):
    """Reorders the weight once; oneDNN would otherwise reorder it on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight)
        self.bias = bias
        self._linear = torch.ops.mkldnn._linear_pointwise.default._op  # without the Python wrapper

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x, self.packed_weight, self.bias, "none", [], "")

    def forward_with_gelu(self, x: Tensor) -> Tensor:
        return self._linear(x, self.packed_weight, self.bias, "gelu", [], "tanh")


def can_prepack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32
