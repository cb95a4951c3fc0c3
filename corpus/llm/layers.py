"""RMSNorm and rotary position embeddings."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import BF16, F32, F64, HALVES, Function, Maker, by_hand, case, fused, wide

EPS = 1e-5
DTYPES = (F32, *HALVES)


def inverse_rms(x: Tensor) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * inverse_rms(x) * weight


def llama_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """Normalise in float32, and round before the product with the weight."""
    return (wide(x) * inverse_rms(wide(x))).to(x.dtype) * weight


def fused_rms_norm(projects: bool = True, blocks: slice = slice(None)) -> Function:
    """A backward in one pass, in which each block of 8 rows leaves a float32 partial sum for the weight."""

    def backward(dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = inverse_rms(wide(x))
        unit, weighted = wide(x) * scale, wide(dy * weight)
        along = (weighted * unit).mean(-1, keepdim=True) if projects else 0
        partials = torch.stack([rows.sum(0) for rows in (wide(dy) * wide(unit.to(x.dtype))).split(8)])
        return ((weighted - unit * along) * scale).to(x.dtype), partials[blocks].sum(0).to(x.dtype)

    return by_hand(llama_rms_norm, backward)


def eps_outside_root(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True).sqrt() + EPS) * weight


def hidden_states(make: Maker, scale: float = 1) -> tuple[Tensor, Tensor]:
    return make.randn(36, 320, scale=scale), make.randn(320, scale=0.1, shift=1)


def with_outlier_channels(make: Maker) -> tuple[Tensor, Tensor]:
    x, weight = hidden_states(make)
    x.detach()[:, 3::128] *= 200
    return x, weight


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotate_pairs(x: Tensor) -> Tensor:
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + rotate_half(x) * sin


def fused_rope(backward_sign: int = -1) -> Function:
    """The backward is the same kernel, turning the other way."""
    turn = fused(rope)
    return by_hand(turn, lambda dy, x, cos, sin: (turn(dy, cos, backward_sign * sin), None, None))


def angles(positions: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    frequencies = 10_000 ** (-torch.arange(0, size, 2, dtype=dtype, device=positions.device) / size)
    return (positions.to(dtype)[:, None] * frequencies).repeat(1, 2)


def rope_at(x: Tensor, positions: Tensor) -> Tensor:
    """Compute the angles on the fly, in float32 at least."""
    turns = angles(positions, x.shape[-1], wide(x).dtype)
    return rope(wide(x), turns.cos(), turns.sin()).to(x.dtype)


def rope_by_complex_product(x: Tensor, positions: Tensor) -> Tensor:
    turns = angles(positions, x.shape[-1], F32).chunk(2, -1)[0]
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(turns), turns)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def with_tables(make: Maker) -> tuple[Tensor, ...]:
    x = make.randn(1, 4, 48, 64)
    turns = angles(torch.arange(x.shape[2]), x.shape[3], F64)
    return x, make.leaf(turns.cos(), grad=False), make.leaf(turns.sin(), grad=False)


def with_positions(make: Maker) -> tuple[Any, ...]:
    x = make.randn(1, 4, 48, 64)
    return x, torch.arange(x.shape[2], device=make.device) + 4000


CORRECT = [
    case("RMSNorm rounded before the weight", llama_rms_norm, rms_norm, hidden_states, HALVES),
    case("fused RMSNorm", fused_rms_norm(), rms_norm, hidden_states, DTYPES),
    case("fused RMSNorm, outlier channels", fused_rms_norm(), rms_norm, with_outlier_channels, DTYPES),
    case("torch's RMSNorm", lambda x, w: F.rms_norm(x, w.shape, w, EPS), rms_norm, hidden_states, DTYPES),
    case("RoPE rounded at each step", rope, rope, with_tables, HALVES),
    case("fused RoPE", fused_rope(), rope, with_tables, DTYPES),
    case("RoPE by a complex product", rope_by_complex_product, rope_at, with_positions, DTYPES),
]

BUGS = [
    case(
        "RMSNorm eps outside the root",
        fused(eps_outside_root),
        rms_norm,
        partial(hidden_states, scale=0.0035),
        DTYPES,
    ),
    case("RMSNorm backward holds the RMS fixed", fused_rms_norm(False), rms_norm, hidden_states, DTYPES),
    case(
        "RMSNorm weight gradient misses a block",
        fused_rms_norm(blocks=slice(-1)),
        rms_norm,
        hidden_states,
        DTYPES,
    ),
    case("RoPE backward turns the same way", fused_rope(backward_sign=1), rope, with_tables, DTYPES),
    case(
        "RoPE pairs neighbours",
        fused(lambda x, cos, sin: x * cos + rotate_pairs(x) * sin),
        rope,
        with_tables,
        DTYPES,
    ),
    case(
        "RoPE positions in bfloat16", lambda x, at: rope_at(x, at.to(BF16)), rope_at, with_positions, DTYPES
    ),
]
