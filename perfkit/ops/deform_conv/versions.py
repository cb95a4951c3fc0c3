"""The versions of deform_conv. Each is a forward and a backward pass, behind the drop-in's signature."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from perfkit.kernel import Kernel
from perfkit.ops._broadcast.version_files import kernels_in, recipe_for
from perfkit.ops.deform_conv import channels_last, direct
from perfkit.ops.deform_conv.dropin import FASTEST, DeformConv, Passes, check_arguments
from perfkit.ops.deform_conv.geometry import Geometry, Layer, require_32_bits
from perfkit.plumbing.torch_internals import alert_not_deterministic

FOLDER = Path(__file__).parent


class _Recipe(NamedTuple):
    file: str
    forward: Callable[[Mapping[str, Kernel], Geometry, Layer], Tensor]
    backward: Callable[[Mapping[str, Kernel], Geometry, Layer, Tensor], Layer]


_RECIPES = {
    "v0 working precision": _Recipe(
        "v0_working_precision.cu", direct.forward, partial(direct.backward, widens=False)
    ),
    "v1 float32 inside": _Recipe("v1_float32_inside.cu", direct.forward, direct.backward),
    "v2 channels last": _Recipe("v2_channels_last.cu", channels_last.forward, channels_last.backward),
    "v3 fused backward": _Recipe("v3_fused_backward.cu", channels_last.forward, channels_last.backward),
    "v4 sorted scatter": _Recipe("v4_sorted_scatter.cu", channels_last.forward, channels_last.backward),
}


def build_version(name: str, **kernels: Kernel) -> Callable[..., Tensor]:
    """Return one of v0 to v4 as a function with the drop-in's signature, and with your kernels in place of its own.

    Each keyword names a `__global__` function in the version's file, as in `build_version(v1, im2col=im2col)`.
    Yours may come from a `%%cuda` cell. It is launched as the one that it replaces, so it takes the same parameters.
    """
    recipe = recipe_for(name, _RECIPES)
    kernels = kernels_in(FOLDER / recipe.file, kernels)

    def forward(g: Geometry, layer: Layer) -> Tensor:
        layer = _plain(g, layer)
        out = recipe.forward(kernels, g, layer)
        return out if layer.bias is None else out.add_(layer.bias.view(-1, 1, 1))

    def backward(g: Geometry, layer: Layer, grad: Tensor, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        if wanted[0]:
            alert_not_deterministic("perfkit's deform_conv2d (the gradient of its input)")
        grads = recipe.backward(kernels, g, _plain(g, layer), grad)
        grads = grads._replace(bias=grad.sum((0, 2, 3)) if wanted[3] else None)
        return [result if want else None for result, want in zip(grads, wanted, strict=True)]

    return _differentiable(Passes(forward, backward))


def _plain(g: Geometry, layer: Layer) -> Layer:
    """Return the tensors in one dtype, with contiguous offsets and mask, which is all that v0 to v4 can read."""
    require_32_bits(g)
    tensors: list[Any] = [None if tensor is None else tensor.resolve_neg().to(g.dtype) for tensor in layer]
    x, offset, weight, bias, mask = tensors
    return Layer(x, offset.contiguous(), weight, bias, None if mask is None else mask.contiguous())


def _differentiable(passes: Passes) -> Callable[..., Tensor]:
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


VERSIONS = {name: build_version(name) for name in _RECIPES} | {"v5 tensor cores": _differentiable(FASTEST)}
RUNGS = VERSIONS  # the released name
