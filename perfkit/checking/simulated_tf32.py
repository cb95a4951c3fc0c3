"""Simulate TF32 arithmetic on a device that has none."""

from typing import Any

import torch
from torch import Tensor

from perfkit.checking.primitives import round_off_bits
from perfkit.plumbing.torch_internals import TorchDispatchMode

# The positions of the arguments that are multiplied.
_FACTORS = {
    "aten::mm": (0, 1),
    "aten::bmm": (0, 1),
    "aten::addmm": (1, 2),
    "aten::baddbmm": (1, 2),
    "aten::convolution": (0, 1),
    "aten::convolution_backward": (0, 1, 2),
}


class SimulatedTF32(TorchDispatchMode):
    """Round what a tensor core would round, in the forward and in the backward."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors = _FACTORS.get(op.name(), ())
        rounded = [to_tf32(arg) if position in factors else arg for position, arg in enumerate(args)]
        return op(*rounded, **(kwargs or {}))


def to_tf32(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    return round_off_bits(tensor, 13).where(tensor.isfinite(), tensor)  # keeps 10 bits of 23
