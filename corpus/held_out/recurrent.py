"""Linear attention, state-space scans and the short convolution that precedes them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import Maker, wide
from corpus.held_out.common import Problem, blocks, single, with_backward
from corpus.llm.attention import mma


def decay_matrix(rates: tuple[float, ...], tokens: int, like: Tensor) -> Tensor:
    place = torch.arange(tokens, device=like.device)
    age = (place[:, None] - place).clamp_min(0)
    return (wide(like).new_tensor(rates)[:, None, None] ** age).tril().to(like.dtype)


def plain_retention(q: Tensor, k: Tensor, v: Tensor, rates: tuple[float, ...]) -> Tensor:
    return (q @ k.mT * decay_matrix(rates, q.shape[1], q)) @ v


@with_backward
def retention(q: Tensor, k: Tensor, v: Tensor, rates: tuple[float, ...], lag: int = 1) -> Any:
    """Run linear attention with a decay for each head: quadratic within a chunk, with a state between them."""
    dtype, rate = q.dtype, wide(q).new_tensor(rates)[:, None, None]

    def scan(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        state, outs = rate.new_zeros(len(a), b.shape[2], c.shape[2]), []
        for chunk in blocks(a.shape[1], 32):
            x, y, z, n = a[:, chunk], b[:, chunk], c[:, chunk], chunk.stop - chunk.start
            place = torch.arange(n, device=a.device)[:, None]
            within = mma(mma(x, y.mT, dtype) * decay_matrix(rates, n, rate), z, dtype)
            outs.append(within + mma(x, state, dtype) * rate ** (place + lag))
            state = state * rate**n + mma((y * rate ** (n - 1 - place)).mT, z, dtype)
        return torch.cat(outs, 1)

    def backward(do: Tensor) -> tuple[Tensor, ...]:
        rq, rk, rv, rdo = (t.flip(1) for t in (q, k, v, do))
        return scan(do, v, k), scan(rv, rdo, rq).flip(1), scan(rk, rq, rdo).flip(1)

    return scan(q, k, v).to(dtype), backward


def sequences(make: Maker, rates: tuple[float, ...] = (0.9, 0.97), tokens: int = 112) -> tuple[Any, ...]:
    return *(make.randn(len(rates), tokens, 32, scale=s) for s in (0.2, 1, 1)), rates


def plain_delta(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    k, v, gate, beta = (t.to(state.dtype) for t in (k, v, gate, beta))
    k = F.normalize(k, dim=-1)
    keep = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device) - beta * k.mT @ k
    state.copy_(gate.exp() * keep @ state + beta * k.mT @ v)
    return (q.to(state.dtype) @ state).to(q.dtype)


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    """Decode one token with the gated delta rule. The state stays in float32."""
    key = wide(k).mT * wide(k).square().sum(-1, True).rsqrt()
    faded = state * wide(gate).exp()
    state.copy_(faded + key * (wide(beta) * (v - (faded * key).sum(-2, True))))
    return (state * q.mT).sum(-2, True).to(q.dtype)


def delta_inputs(make: Maker) -> tuple[Tensor, ...]:
    vectors = [make.randn(6, 1, 48, grad=False) for _ in "qkv"]
    gate, beta = (make.leaf(sign * torch.rand(6, 1, 1), grad=False) for sign in (-1, 1))
    return single(make, torch.randn(6, 48, 48) * 0.3), *vectors, gate, beta


def plain_scan(x: Tensor, step: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Tensor:
    """`x` and `step` are [tokens, channels], `b` and `c` are [tokens, states], `a` is [channels, states]."""
    state, outs = torch.zeros_like(a), []
    for x_t, step_t, b_t, c_t in zip(x, F.softplus(step), b, c, strict=True):
        state = torch.exp(step_t[:, None] * a) * state + torch.outer(step_t * x_t, b_t)
        outs.append((state * c_t).sum(-1))
    return torch.stack(outs).to(x.dtype)


def parallel_scan(x: Tensor, step: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Tensor:
    """Run Mamba's selective scan by doubling the distance at which the partial results are joined."""
    dt = F.softplus(wide(step))[..., None]
    fade, state = torch.exp(dt * a), dt * x[..., None] * b[:, None]
    for distance in (1 << level for level in range((len(x) - 1).bit_length())):
        state[distance:] = state[distance:] + fade[distance:] * state[:-distance]
        fade[distance:] = fade[distance:] * fade[:-distance]
    return (state * c[:, None]).sum(-1).to(x.dtype)


def scan_inputs(make: Maker) -> tuple[Tensor, ...]:
    x, step = (make.randn(48, 24, shift=shift, grad=False) for shift in (0, -4))
    b, c = (make.randn(48, 8, grad=False) for _ in "bc")
    return x, step, b, c, single(make, -torch.arange(1.0, 9).repeat(24, 1))


def plain_conv(x: Tensor, w: Tensor) -> Tensor:
    return F.silu(F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=len(w)))


@with_backward
def short_conv(x: Tensor, w: Tensor, guards_start: bool = True) -> Any:
    """Convolve [batch, channels, tokens] with four taps. Unguarded, a row begins with the end of the last."""
    taps = F.pad(wide(x), (3, 0)).unfold(-1, 4, 1)
    if not guards_start:
        taps = F.pad(wide(x).flatten(), (3, 0)).unfold(0, 4, 1).reshape(taps.shape)
    z = (taps * w[:, None]).sum(-1)

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        dz = dy * z.sigmoid() * (1 + z * (1 - z.sigmoid()))
        dx = (F.pad(dz, (0, 3)).unfold(-1, 4, 1) * w.flip(1)[:, None]).sum(-1)
        return dx, (dz[..., None] * taps).sum((0, 2))

    return F.silu(z).to(x.dtype), backward


RETENTION = Problem(retention, plain_retention, sequences)
CONV = Problem(short_conv, plain_conv, lambda make: (make.randn(2, 24, 90), make.randn(24, 4, scale=0.5)))

CORRECT = [
    RETENTION.case("chunked retention"),
    RETENTION.on(rates=(1.0,), tokens=256).case("chunked linear attention"),
    Problem(delta_step, plain_delta, delta_inputs, inplace=(0,)).case("gated delta rule step"),
    Problem(parallel_scan, plain_scan, scan_inputs).case("selective scan"),
    CONV.case("short causal convolution"),
]

BUGS = [
    RETENTION.case("retention state decays one step too few", lag=0),
    CONV.case("convolution reads the row before", guards_start=False),
]
