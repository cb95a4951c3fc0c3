"""Decide whether a drop-in can run its kernels, or must fall back to torch's own op."""

from typing import Any

import torch
from torch import is_grad_enabled, strided
from torch.compiler import is_compiling

from perfkit.kernel import emulating
from perfkit.plumbing.torch_internals import is_recording_ops, is_transforming

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def can_launch(*tensors: Any) -> bool:
    """Say whether all of these are plain tensors, and the kernels support the first."""
    return are_plain(*tensors) and is_supported(tensors[0])


def is_supported(x: torch.Tensor) -> bool:
    """Say whether `x` is a strided tensor of floats, on a GPU or in the emulator."""
    return x.dtype in _DTYPES and x.layout == strided and (x.is_cuda or (x.is_cpu and emulating()))


def are_plain(*tensors: object) -> bool:
    """Say whether only autograd or torch.compile traces these tensors. Any other tracer would miss a launch."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return False
    return not is_transforming() and (is_compiling() or not is_recording_ops())


def needs_autograd(*tensors: torch.Tensor | None) -> bool:
    """Say whether a call must go through its `autograd.Function`, which costs the host more than a launch."""
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # The Function refuses a transform, where a bare launch would drop its tangents.
    return is_transforming()
