"""Norms, rotary embeddings, gated activations and embeddings. Activations are [tokens, width]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import Maker, wide
from corpus.held_out.common import Problem, integers, single, stored, with_backward
from corpus.llm.attention import mma

EPS = 1e-5


def unit_rms(x: Tensor, centred: bool = False, centres_gradient: bool = True) -> Any:
    """Return the normalized rows, and a function from their gradient to that of `x`."""
    x = x - x.mean(-1, True) if centred else x
    inverse = (x.square().mean(-1, True) + EPS).rsqrt()
    unit = x * inverse

    def backward(g: Tensor) -> Tensor:
        mean = g.mean(-1, True) if centred and centres_gradient else 0
        return (g - unit * (g * unit).mean(-1, True) - mean) * inverse

    return unit, backward


def plain_add_rms(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return F.rms_norm(x + residual, w.shape, 1 + w, EPS), x + residual


@with_backward
def add_rms(x: Tensor, residual: Tensor, w: Tensor, joins_residual: bool = True) -> Any:
    """Normalize the sum as it is stored, and scale it by one plus the weight, as Gemma does."""
    total = x + residual
    unit, through_norm = unit_rms(wide(total))

    def backward(dy: Tensor, dtotal: Tensor) -> tuple[Tensor, ...]:
        dx = through_norm(dy * (1 + wide(w))) + (dtotal if joins_residual else 0)
        return dx, dx.clone(), (dy * unit).sum(0)

    return ((unit * (1 + wide(w))).to(x.dtype), total), backward


def stream(make: Maker, tokens: int = 20, width: int = 640, massive: float = 0) -> tuple[Tensor, ...]:
    residual = torch.randn(tokens, width) * 3
    residual[0, [17, 300]] += massive
    return make.randn(tokens, width), make.leaf(residual), make.randn(width, scale=0.2)


def plain_add_layer_norm(x: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x + residual, w.shape, w, b, EPS)


@with_backward
def add_layer_norm(x: Tensor, residual: Tensor, w: Tensor, b: Tensor, centres_gradient: bool = True) -> Any:
    """The forward normalizes the sum in registers, and the backward reads the sum that was stored."""

    def backward(dy: Tensor) -> tuple[Tensor, ...]:
        unit, through_norm = unit_rms(wide(x + residual), True, centres_gradient)
        dx = through_norm(dy * w)
        return dx, dx.clone(), (dy * unit).sum(0), dy.sum(0)

    return (unit_rms(wide(x) + residual, True)[0] * w + b).to(x.dtype), backward


def affine_stream(make: Maker, tokens: int = 16, width: int = 768, shift: float = 0) -> tuple[Tensor, ...]:
    x, residual = make.randn(tokens, width), make.randn(tokens, width, shift=shift)
    return x, residual, make.randn(width, scale=0.2, shift=1), make.randn(width, scale=0.1)


def plain_qk_norm(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = F.rms_norm(x, w.shape, w, EPS).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@with_backward
def qk_norm_rope(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Any:
    unit, through_norm = unit_rms(wide(x))
    both, signed = cos.repeat(1, 2), torch.cat([-sin, sin], -1)

    def turn(t: Tensor, direction: int) -> Tensor:
        return t * both + direction * t.roll(len(w) // 2, -1) * signed

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        return through_norm(turn(dy, -1) * w), (turn(dy, -1) * unit).sum((0, 1))

    return turn(unit * w, 1).to(x.dtype), backward


def heads_and_tables(make: Maker) -> tuple[Tensor, ...]:
    angles = torch.arange(30.0)[:, None] * 1e6 ** -torch.linspace(0, 1, 49)[:-1]
    tables = [make.leaf(table, grad=False) for table in (angles.cos(), angles.sin())]
    return make.randn(3, 30, 96, scale=4), make.randn(96, scale=0.3, shift=1), *tables


def plain_partial_rope(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    angles, n = positions[:, None] * frequencies, 2 * len(frequencies)
    cos, sin, even, odd = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :n:2], x[..., 1:n:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([turned.flatten(-2), x[..., n:]], -1)


@with_backward
def partial_rope(x: Tensor, positions: Tensor, frequencies: Tensor, copies_rest: bool = True) -> Any:
    """Turn neighbouring pairs of the first channels, by angles that the kernel computes in float32."""
    angles, n = positions[:, None] * frequencies, 2 * len(frequencies)

    def turn(t: Tensor, by: Tensor) -> Tensor:
        out = t.clone() if copies_rest else torch.zeros_like(t)
        out[..., :n:2] = t[..., :n:2] * by.cos() - t[..., 1:n:2] * by.sin()
        out[..., 1:n:2] = t[..., :n:2] * by.sin() + t[..., 1:n:2] * by.cos()
        return out

    return turn(x, angles), lambda dy: [turn(dy, -angles)]


def heads_and_positions(make: Maker, context: int = 512) -> tuple[Tensor, ...]:
    frequencies = single(make, 1e4 ** (-torch.arange(24) / 24))
    return make.randn(3, 36, 64), integers(make, context, 36), frequencies


def plain_geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


@with_backward
def geglu(gate: Tensor, up: Tensor, cubic_slope: float = 3) -> Any:
    g, root = wide(gate), (2 / torch.pi) ** 0.5
    tanh = torch.tanh(root * g * (1 + 0.044715 * g * g))
    active = stored(0.5 * g * (1 + tanh), gate.dtype)
    slope = 0.5 * (1 + tanh) + 0.5 * g * (1 - tanh * tanh) * root * (1 + cubic_slope * 0.044715 * g * g)
    return (active * up).to(gate.dtype), lambda dy: (dy * up * slope, dy * active)


def plain_clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@with_backward
def clamped_swiglu(gate: Tensor, up: Tensor, stops_at_clamp: bool = True) -> Any:
    g, u = wide(gate).clamp(max=7), wide(up).clamp(-7, 7) + 1
    s = 1 / (1 + torch.exp(-1.702 * g))
    gate_open, up_open = (gate <= 7, up.abs() <= 7) if stops_at_clamp else (1, 1)

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        return dy * u * s * (1 + 1.702 * g * (1 - s)) * gate_open, dy * g * s * up_open

    return (g * s * u).to(gate.dtype), backward


def gates(make: Maker, scale: float = 1.5) -> tuple[Tensor, Tensor]:
    """No value lies on a clamp, where either gradient would be right."""
    gate, up = (torch.randn(2, 14, 600) * scale).unbind()
    return make.leaf(gate.where((gate - 7).abs() > 0.1, 6)), make.leaf(
        up.where((up.abs() - 7).abs() > 0.1, 6)
    )


def plain_mlp(x: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    return F.relu(x @ w_in).square() @ w_out


@with_backward
def squared_relu_mlp(x: Tensor, w_in: Tensor, w_out: Tensor) -> Any:
    """Only the rectified product is kept, and its square is computed again in the backward."""
    hidden = stored(mma(x, w_in, x.dtype).relu(), x.dtype)

    def backward(dy: Tensor) -> tuple[Tensor, ...]:
        dh = 2 * hidden * mma(dy, w_out.T, x.dtype)
        return mma(dh, w_in.T, x.dtype), mma(x.T, dh, x.dtype), mma(hidden.square().T, dy, x.dtype)

    return mma(hidden.square(), w_out, x.dtype).to(x.dtype), backward


def mlp_inputs(make: Maker) -> tuple[Tensor, ...]:
    return make.randn(40, 64), make.randn(64, 192, scale=0.125), make.randn(192, 64, scale=0.07)


@with_backward
def embed(table: Tensor, ids: Tensor, adds: bool = True) -> Any:
    def backward(dy: Tensor) -> list[Tensor]:
        # Without atomic adds, the last token to write a row wins.
        kept = adds | ~(ids[:, None] == ids).triu(1).any(1)
        return [dy.new_zeros(table.shape).index_add_(0, ids[kept], dy[kept] * 48**0.5)]

    return table[ids] * 48**0.5, backward


def zipf_tokens(make: Maker) -> tuple[Tensor, Tensor]:
    ids = torch.multinomial(1 / torch.arange(1.0, 201), 300, replacement=True)
    return make.randn(200, 48, scale=0.02), torch.randperm(200)[ids].to(make.device)


ADD_RMS = Problem(add_rms, plain_add_rms, stream)
LAYER_NORM = Problem(add_layer_norm, plain_add_layer_norm, affine_stream)
ROPE = Problem(partial_rope, plain_partial_rope, heads_and_positions)
GEGLU, CLAMPED = Problem(geglu, plain_geglu, gates), Problem(clamped_swiglu, plain_clamped, gates).on(scale=3)
EMBED = Problem(embed, lambda table, ids: F.embedding(ids, table) * 48**0.5, zipf_tokens)

CORRECT = [
    ADD_RMS.case("residual RMSNorm"),
    ADD_RMS.on(tokens=4, width=4096, massive=2000).case("residual RMSNorm, massive activations"),
    LAYER_NORM.case("residual LayerNorm"),
    LAYER_NORM.on(tokens=200, width=72, shift=20).case("residual LayerNorm, large mean"),
    Problem(qk_norm_rope, plain_qk_norm, heads_and_tables).case("QK norm fused with RoPE"),
    ROPE.case("partial interleaved RoPE"),
    ROPE.on(context=131072).case("partial interleaved RoPE, long context"),
    GEGLU.case("GeGLU"),
    GEGLU.on(scale=12).case("GeGLU, saturated"),
    CLAMPED.case("clamped SwiGLU"),
    Problem(squared_relu_mlp, plain_mlp, mlp_inputs).case("squared-ReLU MLP"),
    EMBED.case("scaled embedding"),
]

BUGS = [
    ADD_RMS.case("residual's gradient left out", joins_residual=False),
    LAYER_NORM.case("LayerNorm backward holds the mean fixed", centres_gradient=False),
    ROPE.case("partial RoPE does not copy the other channels", copies_rest=False),
    GEGLU.case("GeGLU backward forgets the 3 of the cube", cubic_slope=1),
    CLAMPED.case("gradient passes through the clamp", stops_at_clamp=False),
    EMBED.case("embedding gradient stored without atomics", adds=False),
]
