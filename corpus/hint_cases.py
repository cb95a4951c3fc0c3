"""Planted bugs that test the hints: each has a pattern that deserves a hint, or looks like one that it is not."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus import check_cases as basic
from corpus.check_cases import BF16, F16, F32, F64, HALVES, Maker, case, fused
from corpus.llm import attention, layers

DTYPES = (F32, *HALVES)


def racing_softmax(x: Tensor) -> Tensor:
    """With a barrier missing, the total is read before some of the eight warps have added their sums."""
    powers = (x - x.amax(-1, keepdim=True)).exp()
    arrived = torch.rand(len(x), 8, generator=torch.Generator().manual_seed(0)) < 0.8
    return powers / (powers.unflatten(-1, (8, -1)).sum(-1) * arrived.to(x.device)).sum(-1, keepdim=True)


def lost_updates(x: Tensor) -> Tensor:
    """A plain += where an atomic is needed loses one update in eight."""
    kept = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 7 / 8
    return (x * kept.to(x.device)).sum(-1)


def norm_with_eps_outside_root(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, correction=0, keepdim=True) + 1e-5)


def rows_of_many_sizes(make: Maker) -> tuple[Tensor]:
    x = make.randn(16, 256, grad=False)
    return (make.leaf(x * torch.logspace(-3, -2, len(x), device=x.device)[:, None]),)


def sampled_product(
    x: Tensor, offset: Tensor, weight: Tensor, coordinates: torch.dtype | None = None
) -> Tensor:
    """Sample, then sum over the channels, as a deformable convolution does."""
    return weight @ basic.resample(x, offset, coordinates)


def sampled_inputs(make: Maker) -> tuple[Tensor, ...]:
    return make.randn(320, 136), make.randn(320, 136, grad=False), make.randn(16, 320, scale=0.05)


def bias_then_batch_norm(x: Tensor, bias: Tensor) -> Tensor:
    """The mean takes the bias out again, so the bias has a gradient of zero."""
    return F.batch_norm(x + bias, None, None, training=True)


def bias_gradient_of_upstream(x: Tensor, bias: Tensor) -> Tensor:
    return fused(bias_then_batch_norm)(x, bias.detach()) + (bias - bias.detach())


def narrow_product(a: Tensor, b: Tensor) -> Tensor:
    """Tensor cores with an accumulator in the dtype of the factors, 8 terms at a time."""
    tiles = [fused(torch.mm)(p, q) for p, q in zip(a.split(8, 1), b.split(8, 0), strict=True)]
    return sum(tiles[1:], tiles[0])


def long_matrices(make: Maker) -> tuple[Tensor, Tensor]:
    return make.randn(24, 2048, grad=False), make.randn(2048, 24, grad=False)


def truncated_product(a: Tensor, b: Tensor) -> Tensor:
    """Triton's tl.dot in float32, which cuts its factors down to TF32 without rounding."""
    a, b = ((t.contiguous().view(torch.int32) & -(1 << 13)).view(F32) for t in (a, b))
    return a @ b


def grid_rounded_down(x: Tensor) -> Tensor:
    out = 2 * x
    out[len(x) // 256 * 256 :] = 0
    return out


def second_half_negated(x: Tensor) -> Tensor:
    first, second = (2 * x).chunk(2, -1)
    return torch.cat([first, -second], -1)


def flat(make: Maker) -> tuple[Tensor]:
    return (make.randn(1000, grad=False),)


def divided_by_zero(x: Tensor) -> Tensor:
    return x / (torch.arange(len(x), device=x.device) % 100 > 0).to(x.dtype) * 2


BUGS = [
    case("missing barrier", fused(racing_softmax), basic.softmax, lambda m: (m.randn(16, 1024),), DTYPES),
    case("lost updates", basic.summing(fused(lost_updates)), basic.row_sum, basic.rows, DTYPES),
    case(
        "eps outside the root",
        fused(norm_with_eps_outside_root),
        basic.layer_norm,
        rows_of_many_sizes,
        DTYPES,
    ),
    case(
        "eps ten times too small",
        fused(lambda x, w: F.rms_norm(x, w.shape, w, layers.EPS / 10)),
        layers.rms_norm,
        partial(layers.hidden_states, scale=0.1),
        (F32,),
    ),
    case(
        "float16 coordinates before a long sum",
        fused(partial(sampled_product, coordinates=F16)),
        sampled_product,
        sampled_inputs,
        (F32, F16),
    ),
    case(
        "gradient where the truth is zero",
        bias_gradient_of_upstream,
        bias_then_batch_norm,
        lambda m: (m.randn(64, 16), m.randn(16)),
    ),
    case(
        "attention scale 2% low",
        attention.Flash(scale_factor=0.98),
        attention.attention,
        attention.qkv,
        HALVES,
    ),
    case("product with a narrow accumulator", narrow_product, torch.mm, long_matrices, HALVES),
    case("product drops a term", fused(lambda a, b: a[:, 1:] @ b[1:]), torch.mm, long_matrices, DTYPES),
    case("factors cut to TF32", truncated_product, torch.mm, long_matrices, (F32,)),
    case("GELU by tanh", partial(F.gelu, approximate="tanh"), F.gelu, basic.one, (F64, F32)),
    case(
        "GELU by tanh before a product",
        lambda a, b: F.gelu(a, approximate="tanh") @ b,
        lambda a, b: F.gelu(a) @ b,
        long_matrices,
        (F32,),
    ),
    case("result kept in bfloat16", lambda x: (2 * x).to(BF16).to(x.dtype), basic.double, flat, (F64, F32)),
    case("grid rounded down", grid_rounded_down, basic.double, flat),
    case("second half negated", second_half_negated, basic.double, basic.one),
    case("negative values zeroed", lambda x: 2 * x.relu(), basic.double, flat),
    case("elements shifted by one", lambda x: 2 * x.roll(1), basic.double, flat),
    case("one added", fused(lambda x: 2 * x + 1), basic.double, flat),
    case("division by zero", divided_by_zero, basic.double, flat),
    case(
        "sum stored before the division",
        lambda x: x.sum(-1) / x.shape[-1],
        lambda x: x.mean(-1),
        lambda m: (m.randn(8, 1024, shift=100, grad=False),),
        (F16,),
    ),
]
