"""Optimizer steps. Their state is in float32, and they update their arguments in place."""

import torch
from torch import Tensor

from corpus.check_cases import Maker, wide
from corpus.held_out.common import Problem, single, stored
from corpus.llm.attention import mma

SHAPE = (48, 100)


def plain_nesterov(p: Tensor, momentum: Tensor, grad: Tensor) -> None:
    momentum.copy_(0.9 * momentum + grad)
    p -= 0.05 * (grad + 0.9 * momentum)


def nesterov(p: Tensor, momentum: Tensor, grad: Tensor, looks_ahead: bool = True) -> None:
    new = torch.add(wide(grad), momentum, alpha=0.9)
    p.copy_(wide(p) - 0.05 * torch.add(wide(grad), new if looks_ahead else momentum, alpha=0.9))
    momentum.copy_(new)


def with_momentum(make: Maker) -> tuple[Tensor, ...]:
    p, grad = make.randn(*SHAPE, scale=0.02, grad=False), make.randn(*SHAPE, scale=0.01, grad=False)
    return p, single(make, 0.02 * torch.randn(SHAPE)), grad


def plain_lamb(p: Tensor, master: Tensor, m: Tensor, v: Tensor, scaled_grad: Tensor) -> None:
    grad = scaled_grad.to(master.dtype) / 1024
    m.copy_(0.9 * m + 0.1 * grad)
    v.copy_(0.999 * v + 0.001 * grad * grad)
    update = m / (1 - 0.9**500) / (torch.sqrt(v / (1 - 0.999**500)) + 1e-6) + 0.01 * master
    master -= 2e-3 * master.norm() / update.norm() * update
    p.copy_(master)


def lamb(
    p: Tensor, master: Tensor, m: Tensor, v: Tensor, scaled_grad: Tensor, global_trust: bool = True
) -> None:
    """Undo the loss scale, and step the master weights. Each row stands for one block's share of a norm."""
    grad = wide(scaled_grad) * 2**-10
    m.lerp_(grad, 0.1)
    v.lerp_(grad.square(), 0.001)
    update = (
        (m * (1 / (1 - 0.9**500))).div_(v.sqrt() * (1 - 0.999**500) ** -0.5 + 1e-6).add_(master, alpha=0.01)
    )
    weights, updates = master.square().sum(1, True), update.square().sum(1, True)
    trust = (weights.sum() / updates.sum() if global_trust else weights / updates).sqrt()
    p.copy_(master.addcmul_(update, trust, value=-2e-3))


def lamb_state(make: Maker) -> tuple[Tensor, ...]:
    master, m, v = 0.02 * torch.randn(SHAPE), 3e-4 * torch.randn(SHAPE), 4e-7 * (0.5 + torch.rand(SHAPE))
    state = [single(make, t) for t in (master, m, v)]
    return make.leaf(master.clone(), grad=False), *state, make.randn(*SHAPE, grad=False)


def plain_adafactor(p: Tensor, rows: Tensor, columns: Tensor, grad: Tensor) -> None:
    grad = grad.to(rows.dtype)
    rows.copy_(0.95 * rows + 0.05 * grad.square().mean(1))
    columns.copy_(0.95 * columns + 0.05 * grad.square().mean(0))
    update = grad / (torch.outer(rows, columns) / rows.mean()).sqrt()
    p -= 0.01 * update / update.square().mean().sqrt().clamp_min(1)


def adafactor(p: Tensor, rows: Tensor, columns: Tensor, grad: Tensor) -> None:
    squares = wide(grad).square()
    rows.lerp_(squares.sum(1) / len(columns), 0.05)
    columns.lerp_(squares.sum(0) / len(rows), 0.05)
    update = grad * (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()
    p.copy_(p - update * (0.01 * update.square().mean().rsqrt().clamp_max(1)))


def factored_state(make: Maker) -> tuple[Tensor, ...]:
    p, _, grad = with_momentum(make)
    return p, *(single(make, 5e-5 * (1 + torch.rand(size))) for size in SHAPE), grad


def plain_muon(momentum: Tensor) -> Tensor:
    x = momentum / momentum.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def muon(momentum: Tensor) -> Tensor:
    """Orthogonalize an update by Newton-Schulz steps, with each sum fused into the product before it."""
    dtype, x = momentum.dtype, wide(momentum)
    x = stored(x * x.square().sum().rsqrt(), dtype)
    for _ in range(5):
        gram = stored(mma(x, x.T, dtype), dtype)
        x = stored(3.4445 * x + mma(2.0315 * mma(gram, gram, dtype) - 4.775 * gram, x, dtype), dtype)
    return x.to(dtype)


def plain_clip(*grads: Tensor) -> None:
    factor = (1 / (torch.cat([grad.flatten() for grad in grads]).norm() + 1e-6)).clamp(max=1)
    for grad in grads:
        grad *= factor


def clip(*grads: Tensor, counted: int | None = None) -> None:
    """Scale the gradients to a joint norm of one at most."""
    norm = torch.stack([wide(grad).square().sum() for grad in grads[:counted]]).sum().sqrt()
    for grad in grads:
        grad.copy_(wide(grad) / (norm + 1e-6).clamp_min(1))


def gradients(make: Maker) -> tuple[Tensor, ...]:
    return tuple(make.randn(*shape, scale=0.1, grad=False) for shape in [SHAPE, (30, 48), (480,)])


NESTEROV = Problem(nesterov, plain_nesterov, with_momentum, inplace=(0, 1))
LAMB, CLIP = (
    Problem(lamb, plain_lamb, lamb_state, (0, 1, 2, 3)),
    Problem(clip, plain_clip, gradients, (0, 1, 2)),
)

CORRECT = [
    NESTEROV.case("Nesterov SGD"),
    LAMB.case("LAMB with master weights"),
    Problem(adafactor, plain_adafactor, factored_state, inplace=(0, 1, 2)).case("Adafactor"),
    Problem(muon, plain_muon, lambda make: with_momentum(make)[2:]).case("Muon's orthogonalization"),
    CLIP.case("gradient clipping"),
]

BUGS = [
    NESTEROV.case("Nesterov step uses the old momentum", looks_ahead=False),
    LAMB.case("LAMB trust ratio taken for each block", global_trust=False),
    CLIP.case("clipping norm misses the last tensor", counted=-1),
]
