"""Losses for pretraining, distillation and preference training, each with a fused gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import F32, Maker, wide
from corpus.held_out.common import Problem, blocks, integers, single, stored, with_backward
from corpus.llm.attention import mma

SMOOTHING, Z_WEIGHT, TEMPERATURE, CAP = 0.1, 1e-4, 2.0, 30.0


def plain_smoothed(logits: Tensor, target: Tensor) -> Tensor:
    z_loss = Z_WEIGHT * logits.logsumexp(-1).square().mean()
    return F.cross_entropy(logits, target, label_smoothing=SMOOTHING) + z_loss


@with_backward
def smoothed(logits: Tensor, target: Tensor, z_slope: float = 2) -> Any:
    """The forward stores the gradient in the working dtype, and the backward only scales it."""
    x, (tokens, vocabulary) = wide(logits), logits.shape
    lse = x.logsumexp(-1, True)
    wanted = torch.zeros_like(x).scatter_(1, target[:, None], 1 - SMOOTHING) + SMOOTHING / vocabulary
    loss = lse - (wanted * x).sum(-1, True) + Z_WEIGHT * lse * lse
    grad = stored((torch.exp(x - lse) * (1 + z_slope * Z_WEIGHT * lse) - wanted) / tokens, logits.dtype)
    return loss.mean().to(logits.dtype), lambda g: [g * grad]


def plain_token_losses(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target, reduction="none")


@with_backward
def sharded(logits: Tensor, target: Tensor, first_owned: int = 0) -> Any:
    """Each of four devices holds a part of the vocabulary, and only numbers for whole rows are exchanged."""
    shards = wide(logits).unflatten(1, (4, -1))
    shards = shards - shards.amax((1, 2), True)
    local = target[:, None] - shards.shape[2] * torch.arange(4, device=target.device)
    columns = torch.arange(shards.shape[2], device=target.device)
    hit, mass = (local[..., None] == columns) & (columns >= first_owned), shards.exp().sum(2).sum(1)
    loss, p = mass.log() - (shards * hit).sum((1, 2)), shards.exp() / mass[:, None, None]
    return loss.to(logits.dtype), lambda g: [(p - hit.to(p.dtype)).flatten(1) * g[:, None]]


def labelled(
    make: Maker, tokens: int = 18, vocabulary: int = 1300, shift: float = 0
) -> tuple[Tensor, Tensor]:
    target = integers(make, vocabulary, tokens)
    target[5] = vocabulary // 2  # the first word of a shard
    return make.randn(tokens, vocabulary, scale=2.5, shift=shift), target


def plain_log_probs(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return -plain_token_losses(CAP * torch.tanh(x @ w.T / CAP), target)


@with_backward
def streamed_log_probs(x: Tensor, w: Tensor, target: Tensor) -> Any:
    """Walk the vocabulary in blocks, so that the soft-capped logits never reach memory."""
    parts = blocks(len(w), 256)

    def tile(part: slice) -> tuple[Tensor, Tensor]:
        hit = target[:, None] == torch.arange(part.start, part.stop, device=x.device)
        return CAP * torch.tanh(mma(x, w[part].T, x.dtype) / CAP), hit

    sums = [(z.logsumexp(-1), (z * hit).sum(-1)) for z, hit in map(tile, parts)]
    lse = torch.stack([part_lse for part_lse, _ in sums]).logsumexp(0)

    def backward(g: Tensor) -> tuple[Tensor, Tensor]:
        dx, dw = wide(torch.zeros_like(x)), torch.empty_like(w)
        for part in parts:
            z, hit = tile(part)
            dz = g[:, None] * (hit.to(z.dtype) - torch.exp(z - lse[:, None])) * (1 - (z / CAP) ** 2)
            dx += mma(dz, w[part], x.dtype)
            dw[part] = mma(dz.T, x, x.dtype)
        return dx, dw

    return (sum(picked for _, picked in sums) - lse).to(x.dtype), backward


def head_inputs(make: Maker) -> tuple[Tensor, ...]:
    return make.randn(28, 48), make.randn(700, 48, scale=0.6), integers(make, 700, 28)


def plain_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = ((t / TEMPERATURE).log_softmax(-1) for t in (student, teacher))
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True) * TEMPERATURE**2


@with_backward
def distillation(student: Tensor, teacher: Tensor, chain: float = 1 / TEMPERATURE) -> Any:
    log_q, log_p = (z - z.logsumexp(-1, True) for z in (wide(t) / TEMPERATURE for t in (student, teacher)))
    weight = TEMPERATURE**2 / len(student)
    loss = (log_p.exp() * (log_p - log_q)).sum(-1).sum() * weight
    return loss.to(student.dtype), lambda g: [(log_q.exp() - log_p.exp()) * (g * weight * chain)]


def pupils(make: Maker, gap: float = 2) -> tuple[Tensor, Tensor]:
    teacher = torch.randn(12, 1000) * 4
    return make.leaf(teacher + gap * torch.randn_like(teacher)), make.leaf(teacher, grad=False)


def plain_dpo(policy: Tensor, frozen: Tensor, mask: Tensor) -> Tensor:
    chosen, rejected = ((policy - frozen) * mask).sum(-1)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


@with_backward
def dpo(policy: Tensor, frozen: Tensor, mask: Tensor) -> Any:
    """The inputs are the log-probabilities of tokens, [chosen or rejected, pairs, tokens]."""
    rewards = 0.1 * ((wide(policy) * mask).sum(-1) - (wide(frozen) * mask).sum(-1))
    margin = rewards[0] - rewards[1]
    slope = (0.1 * torch.sigmoid(-margin) / len(margin))[:, None]
    return F.softplus(-margin).mean().to(policy.dtype), lambda g: [g * torch.stack([-slope, slope]) * mask]


def rollouts(make: Maker, shape: tuple[int, ...] = (2, 6)) -> tuple[Tensor, ...]:
    old, lengths = -torch.empty(*shape, 160).exponential_(0.5) - 0.01, torch.randint(100, 161, (*shape, 1))
    new = (old + 0.15 * torch.randn_like(old)).clamp(max=-0.001)
    return make.leaf(new), make.leaf(old, grad=False), (torch.arange(160) < lengths).to(make.device)


def plain_grpo(new: Tensor, old: Tensor, mask: Tensor, advantage: Tensor) -> Tensor:
    ratio = torch.exp(wide(new) - wide(old))
    return -(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage) * mask).sum() / mask.sum()


@with_backward
def grpo(new: Tensor, old: Tensor, mask: Tensor, advantage: Tensor, clips_both_sides: bool = False) -> Any:
    """The loss is in float32. A ratio is clipped only on the side where moving it further would pay."""
    ratio = torch.exp(wide(new) - wide(old))
    clipped = (ratio > 1.28) & (clips_both_sides | (advantage > 0))
    clipped |= (ratio < 0.8) & (clips_both_sides | (advantage < 0))
    terms = -torch.where(clipped, ratio.clamp(0.8, 1.28), ratio) * advantage * mask / mask.sum()
    return terms.sum(-1).sum(), lambda g: [g * terms * ~clipped]


SMOOTHED, SHARDED = (
    Problem(smoothed, plain_smoothed, labelled),
    Problem(sharded, plain_token_losses, labelled),
)
DISTILLATION = Problem(distillation, plain_distillation, pupils)
GRPO = Problem(grpo, plain_grpo, lambda make: (*rollouts(make, (8,)), single(make, torch.randn(8, 1))))

CORRECT = [
    SMOOTHED.case("cross-entropy with smoothing and z-loss"),
    SHARDED.case("vocabulary-parallel cross-entropy"),
    SHARDED.on(tokens=6, vocabulary=8000, shift=-90).case("vocabulary-parallel cross-entropy, low logits"),
    Problem(streamed_log_probs, plain_log_probs, head_inputs).case("streamed soft-capped log-probabilities"),
    DISTILLATION.case("distillation loss"),
    DISTILLATION.on(gap=0.1).case("distillation loss, nearly converged"),
    Problem(dpo, plain_dpo, rollouts).case("DPO loss"),
    GRPO.case("GRPO loss"),
]

BUGS = [
    # This changes the gradient by a thousandth, which half precision can hardly hold.
    SMOOTHED.case("z-loss gradient lacks its 2", (F32,), z_slope=1),
    SHARDED.case("no shard owns its first word", first_owned=1),
    DISTILLATION.case("distillation gradient ignores the temperature", chain=1),
    GRPO.case("GRPO clips on both sides", clips_both_sides=True),
]
