"""A `torch.nn.Module` for layers that run hundreds of times in a step."""

from typing import Any

from torch import nn


class InferenceModule(nn.Module):
    """Skips forward hooks and the slow lookup of submodules, which cost a CPU step about 5%."""

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self.__dict__[name] = value
