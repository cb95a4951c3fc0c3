"""The versions of deform_conv. Each is a forward and a backward pass, behind the drop-in's signature."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from perfkit.ops.deform_conv.direct import Direct
from perfkit.ops.deform_conv.dropin import FASTEST, DeformConv, Passes, check_arguments, planned
from perfkit.ops.deform_conv.forward import through_columns
from perfkit.ops.deform_conv.geometry import Layer
from perfkit.ops.deform_conv.scatter import after_cublas, by_cell, fused, in_three_kernels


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
        return DeformConv.apply(*layer, (check_arguments(layer, stride, padding, dilation), passes))

    return run


def _direct(filename: str, widens: bool) -> Passes:
    kernels = Direct(filename, widens)
    return Passes(kernels.forward, kernels.backward)


PASSES = {
    "v0 working precision": _direct("v0_working_precision.cu", widens=False),
    "v1 float32 inside": _direct("v1_float32_inside.cu", widens=True),
    "v2 channels last": planned(through_columns, after_cublas(in_three_kernels)),
    "v3 fused backward": planned(through_columns, after_cublas(fused)),
    "v4 sorted scatter": planned(through_columns, after_cublas(by_cell)),
    "v5 tensor cores": FASTEST,
}
VERSIONS = {name: _version(passes) for name, passes in PASSES.items()}
RUNGS = VERSIONS  # the released name
