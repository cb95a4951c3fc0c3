"""When a drop-in runs its kernels, and when it must be torch's own op."""

import torch
from torch.autograd import forward_ad

from perfkit.kernel import emulating

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def has_kernels(x: object, *others: object) -> bool:
    """Whether these are plain tensors, and `x` is of floats on a GPU or in the emulator."""
    return are_plain(x, *others) and isinstance(x, torch.Tensor) and kernels_take(x)


def kernels_take(x: torch.Tensor) -> bool:
    return x.dtype in _DTYPES and x.layout == torch.strided and (x.is_cuda or (x.is_cpu and emulating()))


def are_plain(*tensors: object) -> bool:
    """Whether nothing follows torch's ops on them but autograd or torch.compile. Others would miss a launch."""
    if any(type(each) not in (torch.Tensor, torch.nn.Parameter) for each in tensors) or transforming():
        return False
    return torch.compiler.is_compiling() or not (
        torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack()
    )


def transforming() -> bool:
    """Under vmap and its kin, or forward-mode derivatives, which a custom op does not serve either."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
