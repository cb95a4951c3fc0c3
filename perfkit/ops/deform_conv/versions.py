"""The versions of deform_conv. Each is a forward and a backward pass, behind the drop-in's signature."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from perfkit.ops.deform_conv import scatter
from perfkit.ops.deform_conv.backward import Scatter, backward
from perfkit.ops.deform_conv.direct import Direct
from perfkit.ops.deform_conv.dropin import FASTEST, DeformConv, Passes, check_arguments
from perfkit.ops.deform_conv.forward import forward, through_columns
from perfkit.ops.deform_conv.geometry import Layer


def _version(passes: Passes) -> Callable[..., Tensor]:
    """Return a function that runs `passes` with no fallback. CPU tensors are an error outside the emulator."""

    def run(
        x: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        mask: Tensor | None = None,
    ) -> Tensor:
        layer = Layer(x, offset, weight, bias, mask)
        return DeformConv.apply(*layer, check_arguments(layer, stride, padding, dilation), passes)

    return run


def _direct(filename: str, widens: bool) -> Passes:
    kernels = Direct(filename, widens)
    return Passes(kernels.forward, kernels.backward)


def _channels_last(kernels: Callable[[Scatter], None]) -> Passes:
    return Passes(
        functools.partial(forward, fill=through_columns), functools.partial(backward, scatter=kernels)
    )


PASSES = {
    "v0 working precision": _direct("v0_working_precision.cu", widens=False),
    "v1 float32 inside": _direct("v1_float32_inside.cu", widens=True),
    "v2 channels last": _channels_last(scatter.in_three_kernels),
    "v3 fused backward": _channels_last(scatter.fused),
    "v4 sorted scatter": _channels_last(scatter.by_cell),
    "v5 tensor cores": FASTEST,
}
VERSIONS = {name: _version(passes) for name, passes in PASSES.items()}
RUNGS = VERSIONS  # the released name
