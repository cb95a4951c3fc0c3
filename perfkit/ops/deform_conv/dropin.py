"""The last version as a drop-in for torchvision's, which works with eager autograd and with torch.compile."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkit.ops._broadcast.eligible import are_plain, is_supported
from perfkit.ops.deform_conv import scatter
from perfkit.ops.deform_conv.backward import backward, new_grads
from perfkit.ops.deform_conv.composite import composite
from perfkit.ops.deform_conv.forward import forward, new_output
from perfkit.ops.deform_conv.geometry import Geometry, Layer, Pair, geometry_of
from perfkit.plumbing.torch_internals import is_batched_gradient, is_transforming


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Compute `torchvision.ops.deform_conv2d`, with coordinates and sums in float32 or better.

    Under autocast the output has the autocast dtype, and `offset` and `mask` keep their own precision.
    The gradient of `input` is summed with atomics, so deterministic mode refuses it.
    """
    layer = Layer(input, offset, weight, bias, mask)
    g = check_arguments(layer, stride, padding, dilation)
    tensors = [tensor for tensor in layer if tensor is not None]
    launches = is_supported(input) and 0 not in g.size
    if are_plain(*tensors) and not torch.compiler.is_compiling():
        return DeformConv.apply(*layer, g, FASTEST if launches else _WITHOUT_KERNELS)
    # torch.compile, dispatch modes such as selective checkpointing, and most subclasses can follow a custom op.
    if launches and (are_plain(*tensors) or not _needs_torch_ops(tensors)):
        return _forward_op(*layer, [*g.stride, *g.padding, *g.dilation], g.dtype)
    return composite(g, layer)


def _needs_torch_ops(tensors: Sequence[Tensor]) -> bool:
    wrapped = any(type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in tensors)
    return wrapped or is_transforming() or torch.jit.is_tracing()


def check_arguments(layer: Layer, stride: Any, padding: Any, dilation: Any) -> Geometry:
    """Return the sizes and the working dtype, or raise an error that names the arguments that disagree."""
    x = layer.x
    for name, tensor in zip(("input", "offset", "weight", "bias", "mask"), layer, strict=True):
        if tensor is None and name in ("bias", "mask"):
            continue
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"deform_conv2d: {name} must be a floating-point tensor, not {found}.")
        if tensor.device != x.device:
            raise RuntimeError(f"deform_conv2d: input is on {x.device}, but {name} is on {tensor.device}.")

    casts = x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type)

    def working_dtype(tensor: Tensor) -> torch.dtype:
        if casts and tensor.dtype != torch.float64:
            return torch.get_autocast_dtype(x.device.type)
        return tensor.dtype

    for name, tensor in (("weight", layer.weight), ("bias", layer.bias)):
        if tensor is not None and working_dtype(tensor) != working_dtype(x):
            raise RuntimeError(
                f"deform_conv2d: input is {x.dtype}, but {name} is {tensor.dtype}. Cast one, or use autocast."
            )
    pairs = pair("stride", stride), pair("padding", padding), pair("dilation", dilation)
    return geometry_of(layer, *pairs, working_dtype(x))


def pair(name: str, value: Any) -> Pair:
    """Return a value for each axis, given one integer for both or a pair."""
    both: tuple[Any, ...] = tuple(value) if isinstance(value, Iterable) else (value, value)
    if len(both) != 2 or not all(hasattr(item, "__index__") for item in both):
        raise TypeError(f"deform_conv2d: {name} must be an integer or a pair of them, not {value!r}.")
    return operator.index(both[0]), operator.index(both[1])


class Passes(NamedTuple):
    forward: Callable[[Geometry, Layer], Tensor]
    backward: Callable[[Geometry, Layer, Tensor, Sequence[bool]], Sequence[Tensor | None]] | None


_backward = functools.partial(backward, scatter=scatter.by_cell)
FASTEST = Passes(forward, _backward)
_WITHOUT_KERNELS = Passes(lambda g, layer: new_output(g, layer).copy_(composite(g, layer)), None)


class DeformConv(torch.autograd.Function):
    """Serves eager calls, where a custom op would have several times the host overhead. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.g, ctx.passes = inputs
        ctx.save_for_backward(*tensors)
        return ctx.passes.forward(ctx.g, Layer(*tensors).for_kernels())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, wanted = Layer(*ctx.saved_tensors), ctx.needs_input_grad[:5]
        batched = is_transforming() or is_batched_gradient(grad)
        if ctx.passes.backward and not torch.is_grad_enabled() and not batched:
            return (*ctx.passes.backward(ctx.g, layer.for_kernels(), grad.resolve_neg(), wanted), None, None)
        # With no kernels, or for gradients that are batched or are to be differentiated, torch's ops make them.
        with torch.enable_grad():
            # Views, so that a tensor which is given twice, or made from another, gets only its own gradient.
            views: list[Any] = [tensor if tensor is None else tensor.view_as(tensor) for tensor in layer]
            out = composite(ctx.g, Layer(*views))
        leaves = [view for view, want in zip(views, wanted, strict=True) if want]
        grads = iter(torch.autograd.grad(out, leaves, grad, create_graph=torch.is_grad_enabled()))
        return (*(next(grads) if want else None for want in wanted), None, None)


def _unpack(tensors: Sequence[Any], steps: Sequence[int], dtype: torch.dtype) -> tuple[Geometry, Layer]:
    layer = Layer(*tensors)
    stride, padding, dilation = (steps[0], steps[1]), (steps[2], steps[3]), (steps[4], steps[5])
    return geometry_of(layer, stride, padding, dilation, dtype), layer


_LAYER = "Tensor x, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, int[] steps, ScalarType dtype"


@torch.library.custom_op("perfkit::deform_conv2d", mutates_args=(), schema=f"({_LAYER}) -> Tensor")
def _forward_op(*args: Any) -> Tensor:
    g, layer = _unpack(args[:5], *args[5:])
    return forward(g, layer.for_kernels())


@torch.library.custom_op(
    "perfkit::deform_conv2d_backward",
    mutates_args=(),
    schema=f"({_LAYER}, Tensor grad, bool[] wanted) -> Tensor[]",
)
def _backward_op(*args: Any) -> list[Tensor]:
    g, layer = _unpack(args[:5], *args[5:7])
    return [grad for grad in _backward(g, layer.for_kernels(), *args[7:]) if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:5])
    grads = iter(_backward_op(*ctx.saved_tensors, *ctx.settings, grad, wanted))
    return (*(next(grads) if want else None for want in wanted), None, None)


_forward_op.register_fake(lambda *args: new_output(*_unpack(args[:5], *args[5:])))
_backward_op.register_fake(
    lambda *args: [grad for grad in new_grads(Layer(*args[:5]), args[8]) if grad is not None]
)
_forward_op.register_autograd(_differentiate, setup_context=_save)
