"""torchvision's deformable convolution: the peer, and in float64 the reference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter


def torchvision_deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    mask: Tensor | None = None,
) -> Tensor:
    return _imported()(x, offset, weight, bias, stride, padding, dilation, mask)


@functools.cache
def _imported() -> Callable[..., Tensor]:
    """Return torchvision's function. It is imported late, to spare a user of the drop-in the seconds that takes."""
    from torchvision.ops import deform_conv2d

    # The limit counts the reference's matrix products, and torch cannot see inside these two ops.
    ops = torch.ops.torchvision
    formulas: dict[Any, Callable[..., int]] = {
        ops.deform_conv2d: lambda x, weight, offset, *_, **__: _flops(weight, offset),
        ops._deform_conv2d_backward: lambda grad, x, weight, offset, *_, **__: 2 * _flops(weight, offset),
    }
    for op, formula in formulas.items():
        # Imported by name, the registry would be part of the Op's code hash, which would change here.
        if op not in flop_counter.flop_registry:
            flop_counter.register_flop_formula(op)(formula)
    found: Callable[..., Tensor] = deform_conv2d
    return found


def _flops(weight: torch.Size, offset: torch.Size) -> int:
    return 2 * math.prod(weight) * offset[0] * offset[2] * offset[3]
