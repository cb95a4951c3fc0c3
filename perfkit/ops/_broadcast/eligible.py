"""Decide whether a drop-in can run its kernels, or must fall back to torch's own op."""

import torch

from perfkit.kernel import emulating
from perfkit.plumbing.torch_internals import is_dispatch_mode_active, is_transforming

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def can_launch(x: object, *others: object) -> bool:
    """Say whether all of these are plain tensors, and the kernels support `x`."""
    return are_plain(x, *others) and isinstance(x, torch.Tensor) and is_supported(x)


def is_supported(x: torch.Tensor) -> bool:
    """Say whether `x` is a strided tensor of floats, on a GPU or in the emulator."""
    return x.dtype in _DTYPES and x.layout == torch.strided and (x.is_cuda or (x.is_cpu and emulating()))


def are_plain(*tensors: object) -> bool:
    """Say whether only autograd or torch.compile traces these tensors. Any other tracer would miss a launch."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return False
    if is_transforming():
        return False
    return torch.compiler.is_compiling() or not (torch.jit.is_tracing() or is_dispatch_mode_active())


def needs_autograd(*tensors: torch.Tensor | None) -> bool:
    """Say whether a call must go through its `autograd.Function`, which costs the host more than a launch."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # The Function refuses a transform, where a bare launch would drop its tangents.
    return is_transforming()
