"""The routing and the expert products of a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import Maker, wide
from corpus.held_out.common import Problem, single, stored, with_backward
from corpus.llm.attention import mma


def top(scores: Tensor, count: int) -> Tensor:
    """Return a mask of each row's best experts. The lower index wins a tie."""
    best = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)


def plain_router(logits: Tensor) -> Tensor:
    kept = logits.softmax(-1) * top(logits, 2)
    return kept / kept.sum(-1, True)


@with_backward
def router(logits: Tensor) -> Any:
    p = wide(logits).masked_fill(~top(logits, 2), -torch.inf).softmax(-1)
    return p.to(logits.dtype), lambda g: [p * (g - (g * p).sum(-1, True))]


def plain_biased_router(logits: Tensor, bias: Tensor) -> Tensor:
    scores = wide(logits).sigmoid()
    kept = scores * top(scores + bias, 6)
    return 2.5 * kept / kept.sum(-1, True)


@with_backward
def biased_router(logits: Tensor, bias: Tensor, weighs_by_bias: bool = False) -> Any:
    """The balancing bias chooses the experts, and must stay out of their float32 weights."""
    s = wide(logits).sigmoid()
    chosen = top(s + bias, 6)
    kept = (s + bias if weighs_by_bias else s) * chosen
    factor = 2.5 / kept.sum(-1, True)
    out = kept * factor
    return out, lambda g: [(g - (g * out).sum(-1, True) / 2.5) * factor * chosen * s * (1 - s)]


def plain_balance(logits: Tensor) -> Tensor:
    return logits.shape[1] * (top(logits, 2).to(logits.dtype).mean(0) * logits.softmax(-1).mean(0)).sum()


@with_backward
def balance(logits: Tensor) -> Any:
    p = wide(logits).softmax(-1)
    load = top(logits, 2).sum(0).to(p.dtype) * p.shape[1] / len(p) ** 2
    per_token = (p * load).sum(-1, True)
    return per_token.sum().to(logits.dtype), lambda g: [g * p * (load - per_token)]


def plain_experts(x: Tensor, w_in: Tensor, w_out: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    gate, up = (x @ w_in).chunk(2, -1)
    every = (F.silu(gate) * up) @ w_out
    return (every[ids, torch.arange(len(x), device=x.device)[:, None]] * weights[..., None]).sum(1)


@with_backward
def experts(
    x: Tensor, w_in: Tensor, w_out: Tensor, weights: Tensor, ids: Tensor, most: int | None = None
) -> Any:
    """Gather each expert's tokens for a grouped product. `most` is a grid too small for a busy expert."""
    dtype, out, saved = x.dtype, wide(torch.zeros_like(x)), []
    for expert in range(len(w_in)):
        rows, slots = (ids == expert).nonzero()[:most].T
        gate, up = stored(mma(x[rows], w_in[expert], dtype), dtype).chunk(2, -1)
        y = stored(mma(F.silu(gate) * up, w_out[expert], dtype), dtype)
        out.index_add_(0, rows, y * weights[rows, slots, None])
        saved.append((rows, slots, gate, up, y))

    def backward(dout: Tensor) -> tuple[Tensor, ...]:
        dx, dw_in, dw_out, dweights = (wide(torch.zeros_like(t)) for t in (x, w_in, w_out, weights))
        for expert, (rows, slots, gate, up, y) in enumerate(saved):
            dweights[rows, slots], dy = (dout[rows] * y).sum(-1), dout[rows] * weights[rows, slots, None]
            dh, s = stored(mma(dy, w_out[expert].T, dtype), dtype), gate.sigmoid()
            dz = torch.cat([dh * up * s * (1 + gate * (1 - s)), dh * gate * s], -1)
            dw_out[expert], dw_in[expert] = mma((gate * s * up).T, dy, dtype), mma(x[rows].T, dz, dtype)
            dx.index_add_(0, rows, stored(mma(dz, w_in[expert].T, dtype), dtype))
        return dx, dw_in, dw_out, dweights

    return out.to(dtype), backward


def routed(make: Maker, popularity: tuple[float, ...] = (1, 1, 1, 1)) -> tuple[Tensor, ...]:
    ids, count = torch.multinomial(torch.tensor(popularity).float().repeat(40, 1), 2), len(popularity)
    w_in, w_out = make.randn(count, 32, 80, scale=0.18), make.randn(count, 40, 32, scale=0.16)
    return make.randn(40, 32), w_in, w_out, make.leaf(torch.randn(40, 2).softmax(-1)), ids.to(make.device)


def router_logits(make: Maker) -> tuple[Tensor]:
    return (make.randn(96, 16),)


BIASED = Problem(
    biased_router,
    plain_biased_router,
    lambda make: (make.randn(48, 64), single(make, 0.02 * torch.randn(64))),
)
EXPERTS = Problem(experts, plain_experts, routed)
SKEWED = EXPERTS.on(popularity=(1, 60, 0, 2, 0.1))

CORRECT = [
    Problem(router, plain_router, router_logits).case("top-2 softmax router"),
    BIASED.case("sigmoid router with a balancing bias"),
    Problem(balance, plain_balance, router_logits).case("load-balancing loss"),
    EXPERTS.case("grouped experts"),
    SKEWED.case("grouped experts, one busy and one idle"),
]

BUGS = [
    BIASED.case("balancing bias leaks into the weights", weighs_by_bias=True),
    SKEWED.case("busy expert drops its last tokens", most=32),
]
