"""When a drop-in runs its kernels, and when it must be torch's own op."""

import torch
from torch.autograd import forward_ad

from perfkit.kernel import emulating

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def has_kernels(x: object, *others: object) -> bool:
    """Whether these are plain tensors, and `x` is of floats on a GPU or in the emulator."""
    if any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in (x, *others)):
        return False
    assert isinstance(x, torch.Tensor)
    if x.dtype not in _DTYPES or x.layout != torch.strided or not (x.is_cuda or (x.is_cpu and emulating())):
        return False
    # vmap, forward-mode derivatives and tracers follow torch's ops, and would miss a launch without an error.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return torch.compiler.is_compiling() or not (
        torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack()
    )
