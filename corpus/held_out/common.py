"""The pieces that the held-out kernels share."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from corpus.check_cases import BF16, F16, F32, Case, Function, Maker, case, wide

DTYPES = (F32, F16, BF16)


@dataclass(frozen=True)
class Problem:
    """A right kernel with its reference and inputs. The kernel's keyword arguments plant the bugs."""

    kernel: Function
    reference: Function
    inputs: Function
    inplace: tuple[int, ...] = ()

    def case(self, name: str, dtypes: tuple[torch.dtype, ...] = DTYPES, **bug: Any) -> Case:
        kernel = partial(self.kernel, **bug)
        return case(name, kernel, self.reference, self.inputs, dtypes, inplace=self.inplace)

    def on(self, **options: Any) -> "Problem":
        """Return the same problem, with `options` passed to the function that makes its inputs."""
        return Problem(self.kernel, self.reference, partial(self.inputs, **options), self.inplace)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Function, *args: Any) -> Any:
        out, ctx.gradients = kernel(*args)
        ctx.dtypes = [arg.dtype if isinstance(arg, Tensor) else None for arg in args]
        # The backward may hold the output, which would then hold itself through its grad_fn.
        return out.detach() if isinstance(out, Tensor) else tuple(t.detach() for t in out)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        found = ctx.gradients(*map(wide, upstream))
        stored = [grad.to(dtype) for grad, dtype in zip(found, ctx.dtypes, strict=False)]
        return None, *stored, *[None] * (len(ctx.dtypes) - len(stored))


def with_backward(kernel: Function) -> Function:
    """Join to autograd a kernel that returns its outputs and its backward function.

    The backward gets upstream gradients in float32 at least, and returns those of the leading arguments.
    Each is then rounded to its argument's dtype.
    """
    return lambda *args, **bug: _WithBackward.apply(partial(kernel, **bug), *args)


def stored(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` as it comes back from memory of this dtype."""
    return wide(x.to(dtype))


def blocks(length: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def single(make: Maker, values: Tensor) -> Tensor:
    """Return an input that stays in float32 when the activations are in half precision."""
    return values.to(make.device, torch.promote_types(make.dtype, F32))


def integers(make: Maker, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(limit, shape).to(make.device, dtype)
