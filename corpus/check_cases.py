"""Implementations that a checker must pass, and others with a planted bug that it must fail."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from perfkit.plumbing.torch_internals import pytree

Function = Callable[..., Any]
F64, F32, F16, BF16 = ALL = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
HALVES = (F16, BF16)


@dataclass(frozen=True)
class Maker:
    """Makes inputs. They are drawn on the CPU, so that every device sees the same values."""

    dtype: torch.dtype
    device: str
    small: bool = False  # cut down, for a checker that builds a dense Jacobian

    def leaf(self, values: Tensor, grad: bool = True) -> Tensor:
        return values.to(self.device, self.dtype).requires_grad_(grad)

    def randn(self, *shape: int, scale: float = 1, shift: float = 0, grad: bool = True) -> Tensor:
        return self.leaf(torch.randn(self.cut(shape), dtype=F64) * scale + shift, grad)

    def cut(self, shape: tuple[int, ...]) -> list[int]:
        return [min(size, 8) if self.small else size for size in shape]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Function]  # a new function each time, since some of them keep state
    reference: Function
    inputs: Callable[[Maker], tuple[Any, ...]]
    dtypes: tuple[torch.dtype, ...] = ALL
    says: str = ""  # what the failure must mention
    inplace: tuple[int, ...] = ()
    needs: Literal["", "gpu", "triton"] = ""


class Unsupported(Exception):
    """Raised by a case that this device cannot run, which then counts as neither right nor wrong."""


def case(name: str, fn: Function, *rest: Any, **options: Any) -> Case:
    return Case(name, lambda: fn, *rest, **options)


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, F32))


def fused(fn: Function) -> Function:
    """`fn` as a good kernel runs it: in float32 at least, rounded once at the end."""

    def run(*args: Any) -> Any:
        results = fn(*(wide(a) if isinstance(a, Tensor) else a for a in args))
        return pytree.tree_map(lambda x: x.to(args[0].dtype) if x.is_floating_point() else x, results)

    return run


def by_hand(forward: Function, backward: Function) -> Function:
    """A function whose backward is `backward(upstream, *inputs)`."""

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            return backward(*upstream, *ctx.saved_tensors)

    return ByHand.apply


# Sums along the last dimension.


def row_sum(x: Tensor) -> Tensor:
    return x.sum(-1)


def summing(total: Function) -> Function:
    return by_hand(
        lambda x: total(x).to(x.device, x.dtype), lambda g, x: g[..., None].expand(x.shape).clone()
    )


def serial(x: Tensor) -> Tensor:
    # torch's cumsum would add in float64.
    return torch.from_numpy(np.add.accumulate(wide(x).detach().cpu().numpy(), -1)[..., -1].copy())


def pairwise(x: Tensor) -> Tensor:
    x = wide(x)
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


def split(x: Tensor) -> Tensor:
    return serial(serial(x.unflatten(-1, (8, -1))))


def atomic(x: Tensor) -> Tensor:
    """Real atomics on a GPU. On a CPU, a serial sum in a shuffled order."""
    shuffled = wide(x)[:, torch.randperm(x.shape[1], device=x.device)].flatten()
    rows = torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])
    return shuffled.new_zeros(len(x)).index_add_(0, rows, shuffled)


def narrow_accumulator(x: Tensor) -> Tensor:
    """Eight partial sums in the dtype of x."""
    columns = x.cpu().unflatten(-1, (-1, 8)).unbind(-2)
    return wide(sum(columns[1:], columns[0])).sum(-1)


def cancelling(make: Maker) -> tuple[Tensor]:
    half = make.randn(16, 512, grad=False)
    return (make.leaf(torch.cat([half, -half], -1)[:, : 8 if make.small else None]),)


def rows(make: Maker) -> tuple[Tensor]:
    return (make.randn(8, 4096),)


# Element-wise functions.


def lerp(x: Tensor, y: Tensor, weight: float) -> Tensor:
    return torch.lerp(x, y, weight)


def lerp_inputs(make: Maker, scale: float = 1) -> tuple[Tensor, Tensor, float]:
    return make.randn(32, 65, scale=scale), make.randn(32, 65, scale=scale), 0.3


def tiny(make: Maker) -> tuple[Tensor, Tensor, float]:
    return lerp_inputs(make, {F64: 1e-200, F16: 1e-4}.get(make.dtype, 1e-30))


def huge(make: Maker) -> tuple[Tensor, Tensor, float]:
    return lerp_inputs(make, {F64: 1e200, F16: 5e3}.get(make.dtype, 1e30))


def special(make: Maker) -> tuple[Tensor]:
    x = make.randn(32, 65, grad=False)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return (x.requires_grad_(),)


def with_zeros(make: Maker) -> tuple[Tensor]:
    x = make.randn(32, 65, grad=False)
    x[:, ::4] = 0
    return (x.requires_grad_(),)


def one(make: Maker) -> tuple[Tensor]:
    return (make.randn(48, 48),)


def two(make: Maker) -> tuple[Tensor, Tensor]:
    return make.randn(48, 48), make.randn(48, 48)


def product(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def double(x: Tensor) -> Tensor:
    return 2 * x


def one_wrong(x: Tensor) -> Tensor:
    out = 2 * x
    out.view(-1)[out.numel() // 3] += 0.5
    return out


def ragged_tail(x: Tensor) -> Tensor:
    out = 2 * x
    out.view(-1)[-5:] = x.reshape(-1)[-5:]
    return out


def spanning_decades(make: Maker) -> tuple[Tensor]:
    x = make.randn(32, 65, grad=False)
    return (make.leaf(x * torch.logspace(0, -5, x.shape[1], device=x.device)),)


# Normalisation, matrix products and sampling.


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def base_two_softmax(x: Tensor) -> Tensor:
    powers = torch.exp2((x - x.amax(-1, keepdim=True).detach()) * 1.4426950408889634)
    return powers * powers.sum(-1, keepdim=True).reciprocal()


def naive_softmax(x: Tensor) -> Tensor:
    return x.exp() / x.exp().sum(-1, keepdim=True)


def layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def two_pass_norm(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def one_pass_norm(x: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x.square().mean(-1, keepdim=True) - mean.square()).abs() + 1e-5).rsqrt()


def far_from_zero(make: Maker) -> tuple[Tensor]:
    return (make.randn(16, 256, shift=1000),)


def constant_rows(make: Maker) -> tuple[Tensor]:
    return (make.leaf(torch.randn(make.cut((16, 1))).repeat(make.cut((1, 96)))),)


def mlp(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.tanh(x @ a) @ b


def mlp_with_buffer(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return fused(torch.mm)(fused(lambda x, a: torch.tanh(x @ a))(x, a), b)


def mlp_inputs(make: Maker) -> tuple[Tensor, ...]:
    return make.randn(24, 64), make.randn(64, 32, scale=0.1), make.randn(32, 16)


def matrices(make: Maker) -> tuple[Tensor, Tensor]:
    return make.randn(64, 256), make.randn(256, 64)


def split_k(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([p @ q for p, q in zip(a.chunk(4, 1), b.chunk(4, 0), strict=True)]).sum(0)


def tf32_product(a: Tensor, b: Tensor) -> Tensor:
    """Real tensor cores on a GPU. On a CPU, factors rounded to the same 10 bits."""
    if not a.is_cuda:
        return a.half().to(a.dtype) @ b.half().to(b.dtype)
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        return a @ b
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def resample(x: Tensor, offset: Tensor, coordinates: torch.dtype | None = None) -> Tensor:
    """Linear interpolation of each row at its own index plus an offset, as in deformable convolution."""
    width = x.shape[-1]
    place = torch.arange(width, device=x.device) + offset
    place = place.to(coordinates or place.dtype).to(place.dtype)
    left = place.detach().floor()
    low, high = (x.gather(-1, (left.long() + step) % width) for step in (0, 1))
    return torch.lerp(low, high, place - left)


def resample_inputs(make: Maker) -> tuple[Tensor, Tensor]:
    return make.randn(8, 272), make.randn(8, 272)


def blur(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1)


def shifted_blur(x: Tensor, mode: str = "constant") -> Tensor:
    padded, (high, width) = F.pad(x, (1, 1, 1, 1), mode), x.shape[-2:]
    return torch.stack([padded[..., i : i + high, j : j + width] for i in range(3) for j in range(3)]).mean(0)


def image(make: Maker) -> tuple[Tensor]:
    return (make.randn(1, 2, 24, 32),)


# Faults of convention.


def as_if_contiguous(x: Tensor) -> Tensor:
    """What a kernel sees when it is given a pointer and a shape."""
    strides = torch.empty(x.shape, device="meta").stride()
    if x.untyped_storage().nbytes() < (x.storage_offset() + x.numel()) * x.element_size():
        return torch.zeros_like(x)  # a kernel would read out of range
    return x.as_strided(x.shape, strides)


def doubling(forward: Function = double, backward: Function = double) -> Function:
    return by_hand(forward, lambda g, x: backward(g))


def refuses_strides(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    return 2 * as_if_contiguous(x)


def scribbles(x: Tensor) -> Tensor:
    out = 2 * x
    x.data[0] = 0
    return out


def cached_by_address() -> Function:
    cache: dict[int, Tensor] = {}
    return by_hand(lambda x, y: x * cache.setdefault(y.data_ptr(), y.clone()), lambda g, x, y: (g * y, g * x))


def dirty_workspace() -> Function:
    workspace: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        workspace.append(workspace.pop() + x if workspace else x.clone())
        return x + workspace[0]

    return doubling(forward)


def saved_in_a_global() -> Function:
    saved: list[Tensor] = []

    def forward(x: Tensor, y: Tensor) -> Tensor:
        saved[:] = x, y
        return x * y

    return by_hand(forward, lambda g, x, y: (g * saved[1], g * saved[0]))


def reused_buffer() -> Function:
    buffers: dict[torch.dtype, Tensor] = {}
    return doubling(lambda x: buffers.setdefault(x.dtype, torch.empty_like(x)).copy_(2 * x).data)


def skips_zeros(x: Tensor) -> Tensor:
    """Right whenever new memory happens to be zero."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    return torch.where(x > 0, x, out)


CORRECT = [
    case("serial sum", summing(serial), row_sum, rows),
    case("pairwise sum", summing(pairwise), row_sum, rows),
    case("split sum", summing(split), row_sum, rows),
    case("atomic sum", summing(atomic), row_sum, rows),
    case("serial sum of positive terms", summing(serial), row_sum, lambda m: (m.randn(8, 4096, shift=3),)),
    case("serial sum to one number", summing(serial), row_sum, lambda m: (m.randn(1, 16384),)),
    case("sum that cancels", summing(serial), row_sum, cancelling),
    case("lerp by difference", fused(lambda x, y, w: x + w * (y - x)), lerp, lerp_inputs),
    case("lerp by two products", fused(lambda x, y, w: (1 - w) * x + w * y), lerp, lerp_inputs),
    case("lerp rounded at each step", lambda x, y, w: (1 - w) * x + w * y, lerp, lerp_inputs),
    case("tiny magnitudes", fused(lambda x, y, w: (1 - w) * x + w * y), lerp, tiny),
    case("huge magnitudes", fused(lambda x, y, w: (1 - w) * x + w * y), lerp, huge),
    case("rounded intermediate buffer", mlp_with_buffer, mlp, mlp_inputs),
    case("split-K product", fused(split_k), torch.mm, matrices),
    case("softmax in base two", fused(base_two_softmax), softmax, lambda m: (m.randn(16, 200, scale=4),)),
    case("two-pass variance", fused(two_pass_norm), layer_norm, lambda m: (m.randn(16, 256),)),
    case("two-pass variance far from zero", fused(two_pass_norm), layer_norm, far_from_zero, (F64, F32)),
    case("constant rows", fused(two_pass_norm), layer_norm, constant_rows),
    case("NaN and inf kept", lambda x: x + x, double, special),
    case("other gradient at a kink", by_hand(torch.relu, lambda g, x: g * (x >= 0)), torch.relu, with_zeros),
    case("float32 coordinates", fused(resample), resample, resample_inputs),
    case("blur by shifts", fused(shifted_blur), blur, image),
    case("refuses strides", doubling(refuses_strides), double, one),
]

NUMERIC_BUGS = [
    case("narrow accumulator", summing(narrow_accumulator), row_sum, rows, HALVES, "accumulation"),
    case("dropped term", summing(lambda x: wide(x)[:, :-1].sum(-1)), row_sum, lambda m: (m.randn(32, 4096),)),
    case(
        "one wrong element", one_wrong, double, lambda m: (m.randn(1000, 1000, grad=False),), says="Only 1 of"
    ),
    case("wrong tail", ragged_tail, double, one, says="tail"),
    case("zeros for tiny values", lambda x, y, w: 0 * (x + y), lerp, tiny, says="all zeros"),
    case(
        "small values flushed", lambda x: 2 * x * (x.abs() > 1e-4), double, spanning_decades, says="flushed"
    ),
    case("NaN made", fused(naive_softmax), softmax, lambda m: (m.randn(16, 64, shift=800),), says="NaN"),
    case("NaN swallowed", lambda x: torch.where(x > 0, x, 0), torch.relu, special, says="swallows"),
    case("transposed result", lambda x: 2 * x.T, double, one, says="transposed"),
    case("gradient 1% large", doubling(backward=lambda g: g * 2.02), double, one, says="constant factor"),
    case("gradients swapped", by_hand(product, lambda g, x, y: (g * x, g * y)), product, two, says="swapped"),
    case("upstream ignored", by_hand(product, lambda g, x, y: (y + 0, x + 0)), product, two, says="ignores"),
    case(
        "gradient missing", by_hand(product, lambda g, x, y: (g * y, None)), product, two, says="No gradient"
    ),
    case(
        "float16 coordinates",
        fused(partial(resample, coordinates=F16)),
        resample,
        resample_inputs,
        (F64, F32, F16),
    ),
    case(
        "bfloat16 coordinates", fused(partial(resample, coordinates=BF16)), resample, resample_inputs, (BF16,)
    ),
    case("border off by one", fused(lambda x: shifted_blur(x, "replicate")), blur, image, says="border"),
    case("TF32 as float32", tf32_product, torch.mm, matrices, (F32,), "TF32"),
    case("float32 as float64", lambda x: x.float().tanh().to(x.dtype), torch.tanh, one, (F64,), "float32"),
    case("one-pass variance", fused(one_pass_norm), layer_norm, far_from_zero, (F64, F32)),
]

CONVENTION_BUGS = [
    case("raw gradient in float32", doubling(backward=lambda g: 2 * wide(g)), double, one, HALVES, "float32"),
    case("output in float32", lambda x: 2 * wide(x), double, one, HALVES, "dtype"),
    case(
        "input strides ignored", doubling(lambda x: 2 * as_if_contiguous(x)), double, one, says="x is strided"
    ),
    case(
        "upstream strides ignored",
        doubling(backward=lambda g: 2 * as_if_contiguous(g)),
        double,
        one,
        says="upstream",
    ),
    case("input mutated", doubling(scribbles), double, one, says="mutates"),
    case("upstream mutated", doubling(backward=lambda g: g.data.mul_(2)), double, one, says="mutates"),
    Case("cached by address", cached_by_address, product, two, says="same tensors"),
    Case("workspace not reset", dirty_workspace, double, one, says="call before"),
    Case("saved in a global", saved_in_a_global, product, two, says="other calls"),
    Case("output buffer reused", reused_buffer, double, one, says="overwrote"),
    case(
        "output left unwritten",
        by_hand(skips_zeros, lambda g, x: g * (x > 0)),
        torch.relu,
        one,
        says="unset memory",
    ),
]
