"""`Backend`, a model together with the settings that it runs under."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from perfkit.checking.tensors import replica
from perfkit.device.tf32 import float32_as
from perfkit.models.nested import copied
from perfkit.models.runtime import CPU_PROVIDER

Model = nn.Module | str | os.PathLike[str]


@dataclass(frozen=True)
class Backend:
    """Pairs a module or an ONNX file with the settings that it does not hold itself.

    Args:
        autocast: for a module, the dtype of `torch.autocast`. By default, the caller's autocast.
        tf32: for a module on a GPU, whether float32 products may use TF32. By default, as torch is set.
        provider: for an ONNX file, the provider of ONNX Runtime. By default, the CPU's.
    """

    model: Model
    autocast: torch.dtype | None = None
    tf32: bool | None = None
    provider: str = CPU_PROVIDER

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module | str | os.PathLike):
            raise TypeError(
                f"A model is a torch.nn.Module or the path of an ONNX file, not a {type(self.model).__name__}. "
                "For autocast or TF32, pass perfkit.models.Backend(module, autocast=..., tf32=...)."
            )
        if self.autocast not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"autocast is torch.float16, torch.bfloat16 or None, not {self.autocast!r}.")
        if isinstance(self.model, nn.Module):
            if self.provider != CPU_PROVIDER:
                raise ValueError("provider is for an ONNX file. Move a module with .to(device).")
        elif self.autocast is not None or self.tf32 is not None:
            raise ValueError("autocast and tf32 are for a torch module, not for an ONNX file.")

    def products(self, device: torch.device) -> AbstractContextManager[None]:
        """Return a context manager that sets TF32 for matrix products and convolutions, in every thread."""
        if self.tf32 is None or device.type != "cuda":
            return nullcontext()
        return float32_as("tf32" if self.tf32 else "ieee")

    def casting(self, device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
        """Return a factory of autocast blocks with this thread's settings. Autocast is set for each thread."""
        dtype = self.autocast or autocast_dtype(device)
        return lambda: torch.autocast(device.type, dtype, enabled=dtype is not None)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def weights(model: Model, recurse: bool = True) -> list[Tensor]:
    if not isinstance(model, nn.Module):
        return []
    return list(chain(model.parameters(recurse), model.buffers(recurse)))


def inputs_for(args: Sequence[Any], model: Model) -> tuple[Any, ...]:
    """Copy `args` to the device of the model's first floating-point weight, and floating ones to its dtype."""
    first = next((weight for weight in weights(model) if weight.is_floating_point()), None)

    def place(tensor: Tensor) -> Tensor:
        like = tensor if first is None else first
        return replica(tensor).to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)

    return tuple(copied(list(args), place))
