"""Optimizer steps, which update a parameter and its state in place and return nothing."""

from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw as functional_adamw

from corpus.check_cases import BF16, F32, HALVES, Maker, case, wide

RATE, BETA1, BETA2, EPS, DECAY, STEP = 1e-3, 0.9, 0.95, 1e-8, 0.1, 10
DTYPES = (F32, *HALVES)


def adamw(p: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> None:
    m.copy_(BETA1 * m + (1 - BETA1) * grad)
    v.copy_(BETA2 * v + (1 - BETA2) * grad**2)
    p -= RATE * (m / (1 - BETA1**STEP) / ((v / (1 - BETA2**STEP)).sqrt() + EPS) + DECAY * p)


def fused_adamw(
    p: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    corrects_bias: bool = True,
    eps_inside_root: bool = False,
    decays_gradient: bool = False,
) -> None:
    """Load everything into float32 registers, and round once at each store."""
    g = wide(grad) + DECAY * wide(p) if decays_gradient else wide(grad)
    mean, square = wide(m).lerp(g, 1 - BETA1), wide(v).lerp(g * g, 1 - BETA2)
    first, second = (1 - BETA1**STEP, 1 - BETA2**STEP) if corrects_bias else (1, 1)
    root = (square / second + EPS).sqrt() if eps_inside_root else square.sqrt() * second**-0.5 + EPS
    p.copy_(wide(p) * (1 if decays_gradient else 1 - RATE * DECAY) - RATE / first * mean / root)
    m.copy_(mean)
    v.copy_(square)


def torch_adamw(p: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> None:
    if not all(tensor.is_contiguous() for tensor in (p, grad, m, v)):
        raise ValueError("the fused step takes contiguous tensors")
    steps = [torch.tensor(STEP - 1.0, device=p.device)]
    functional_adamw(
        [p],
        [grad],
        [m],
        [v],
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=BETA1,
        beta2=BETA2,
        lr=RATE,
        weight_decay=DECAY,
        eps=EPS,
        maximize=False,
    )


def adam_state(make: Maker, state: torch.dtype = F32) -> tuple[Tensor, ...]:
    """A parameter and a gradient of the sizes seen in training, and the state after the steps so far."""
    p, grad = make.randn(64, 130, scale=0.02, grad=False), make.randn(64, 130, scale=2e-4, grad=False)
    m, v = torch.zeros(p.shape), torch.zeros(p.shape)
    for past in torch.randn(STEP - 1, *p.shape) * 2e-4:
        m, v = m.lerp(past, 1 - BETA1), v.lerp(past**2, 1 - BETA2)
    return p, grad, m.to(make.device, state), v.to(make.device, state)


def lion(p: Tensor, grad: Tensor, m: Tensor) -> None:
    p -= RATE * ((BETA1 * m + (1 - BETA1) * grad).sign() + DECAY * p)
    m.copy_(BETA2 * m + (1 - BETA2) * grad)


def fused_lion(p: Tensor, grad: Tensor, m: Tensor, updates_first: bool = False) -> None:
    updated = m.lerp(wide(grad), 1 - BETA2)
    direction = (updated if updates_first else m).lerp(wide(grad), 1 - BETA1).sign()
    p.copy_(wide(p) * (1 - RATE * DECAY) - RATE * direction)
    m.copy_(updated)


def lion_state(make: Maker) -> tuple[Tensor, ...]:
    return adam_state(make)[:3]


adam_case = partial(case, reference=adamw, inputs=adam_state, dtypes=DTYPES, inplace=(0, 2, 3))
lion_case = partial(case, reference=lion, inputs=lion_state, dtypes=DTYPES, inplace=(0, 2))

CORRECT = [
    adam_case("fused AdamW", fused_adamw),
    adam_case(
        "fused AdamW, bfloat16 state", fused_adamw, inputs=partial(adam_state, state=BF16), dtypes=(BF16,)
    ),
    adam_case(
        "torch's fused AdamW", torch_adamw, inputs=lambda m: adam_state(m, m.dtype), dtypes=(F32, BF16)
    ),
    lion_case("fused Lion", fused_lion),
]

BUGS = [
    adam_case("AdamW without bias correction", partial(fused_adamw, corrects_bias=False)),
    adam_case("AdamW eps inside the root", partial(fused_adamw, eps_inside_root=True)),
    adam_case("AdamW decays through the gradient", partial(fused_adamw, decays_gradient=True)),
    lion_case("Lion updates its momentum first", partial(fused_lion, updates_first=True)),
]
