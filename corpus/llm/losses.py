"""Cross-entropy kernels that compute the gradient in the forward pass, so that no probabilities are kept."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corpus.check_cases import F32, HALVES, Maker, case, wide
from corpus.llm.attention import mma

IGNORED = -100
BLOCK = 256  # logits in a tile
CHUNK = 20  # tokens whose logits exist at one time
DTYPES = (F32, *HALVES)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(x @ weight.T, target)


class _Precomputed(torch.autograd.Function):
    """Returns `loss`. Its `gradients` are already rounded, and the backward only scales them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.to(inputs[0].dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return None, None, *(gradient * upstream[0] for gradient in ctx.saved_tensors)


@dataclass(frozen=True)
class Fused:
    """With its defaults it is right, and each field plants a bug."""

    counts_ignored: bool = False
    trains_on_ignored: bool = False
    whole_tiles_only: bool = False
    overwrites_weight_gradient: bool = False

    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        loss, gradient = self._rows(logits.detach(), target, self._count(target))
        return _Precomputed.apply(loss, [gradient], logits)

    def linear_cross_entropy(self, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        losses, dx, dw = [], [], torch.zeros_like(wide(weight))
        with torch.no_grad():
            for rows, labels in zip(x.split(CHUNK), target.split(CHUNK), strict=True):
                logits = mma(rows, weight.T, x.dtype).to(x.dtype)
                loss, gradient = self._rows(logits, labels, self._count(target))
                losses.append(loss)
                dx.append(mma(gradient, weight, x.dtype).to(x.dtype))
                dw = mma(gradient.T, rows, x.dtype) + (0 if self.overwrites_weight_gradient else dw)
        return _Precomputed.apply(torch.stack(losses).sum(), [torch.cat(dx), dw.to(x.dtype)], x, weight)

    def _count(self, target: Tensor) -> int:
        return len(target) if self.counts_ignored else int((target != IGNORED).sum())

    def _rows(self, logits: Tensor, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return these rows' share of the mean loss, and its gradient in the dtype of the logits."""
        scores, kept, labels = wide(logits), (target != IGNORED)[:, None], target.clamp_min(0)[:, None]
        total = torch.zeros_like(scores[:, :1])
        peak = torch.full_like(total, -torch.inf)
        for tile in scores.split(BLOCK, 1):
            if tile.shape[1] == BLOCK or not self.whole_tiles_only:
                new_peak = torch.maximum(peak, tile.amax(1, keepdim=True))
                total = total * (peak - new_peak).exp() + (tile - new_peak).exp().sum(1, keepdim=True)
                peak = new_peak
        loss = ((peak + total.log() - scores.gather(1, labels)) * kept).sum() / count
        gradient = ((scores - peak).exp() / total).scatter_add(1, labels, -kept.to(scores.dtype)) / count
        return loss, (gradient if self.trains_on_ignored else gradient * kept).to(logits.dtype)


def targets(make: Maker, tokens: int, vocabulary: int) -> Tensor:
    target = torch.randint(vocabulary, (tokens,))
    target[2::7] = IGNORED
    return target.to(make.device)


def logits_and_targets(make: Maker, scale: float = 2) -> tuple[Tensor, Tensor]:
    logits = make.randn(24, 1100, scale=scale)
    return logits, targets(make, *logits.shape)


def confident(make: Maker) -> tuple[Tensor, Tensor]:
    """A trained model's logits: most targets have nearly all of their row's probability."""
    logits, target = logits_and_targets(make)
    logits.detach()[range(len(target)), target.clamp_min(0)] += 14
    return logits, target


def head(make: Maker, scale: float = 0.125, hidden: int = 64) -> tuple[Tensor, ...]:
    x, weight = make.randn(48, hidden), make.randn(1100, hidden, scale=scale)
    return x, weight, targets(make, len(x), len(weight))


CORRECT = [
    case("fused cross-entropy", Fused().cross_entropy, cross_entropy, logits_and_targets, DTYPES),
    case("fused cross-entropy, confident", Fused().cross_entropy, cross_entropy, confident, DTYPES),
    case("chunked cross-entropy", Fused().linear_cross_entropy, linear_cross_entropy, head, DTYPES),
    case(
        "chunked cross-entropy, wide logits",
        Fused().linear_cross_entropy,
        linear_cross_entropy,
        partial(head, scale=0.5),
        DTYPES,
    ),
]

BUGS = [
    *(
        case(name, kernel.cross_entropy, cross_entropy, logits_and_targets, DTYPES)
        for name, kernel in [
            ("mean counts ignored tokens", Fused(counts_ignored=True)),
            ("ignored tokens get a gradient", Fused(trains_on_ignored=True)),
            ("softmax misses the last tile", Fused(whole_tiles_only=True)),
        ]
    ),
    case(
        "weight gradient of the last chunk only",
        Fused(overwrites_weight_gradient=True).linear_cross_entropy,
        linear_cross_entropy,
        head,
        DTYPES,
    ),
]
