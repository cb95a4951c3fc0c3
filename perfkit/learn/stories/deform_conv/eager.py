"""The calls that the notebook times by the clock, with their check and the recording of their times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from perfkit.cases import Case
from perfkit.checking.settings import seeded
from perfkit.device import default_device
from perfkit.fingerprint import code_hash, digest
from perfkit.ops.deform_conv.dropin import deform_conv2d
from perfkit.ops.deform_conv.investigation import MODELS, OP, PEER, make_inputs
from perfkit.ops.deform_conv.peer import torchvision_deform_conv2d
from perfkit.results.recording import Recording, measured_or_recorded

OURS = "perfkit"
# The largest relative L2 error of a right result, in any one tensor.
ERROR_BOUNDS = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5}
_Timer = Callable[[dict[str, "Call"]], dict[str, dict[str, float]]]


@dataclass(frozen=True)
class Call:
    """One implementation, with its arguments and the gradient of its output."""

    fn: Callable[..., Tensor]
    args: Sequence[Any]
    grad: Tensor

    def forward(self) -> Tensor:
        return self.fn(*self.args)

    def total(self) -> tuple[Tensor, ...]:
        """Run both passes, and return the output and then each gradient."""
        out = self.fn(*self.args)
        return out, *torch.autograd.grad(
            out, [arg for arg in self.args if isinstance(arg, Tensor)], self.grad
        )

    def to(self, fn: Callable[..., Tensor], dtype: torch.dtype) -> "Call":
        """Return a call of `fn` on the same values in `dtype`."""
        args = [
            arg.detach().to(dtype).requires_grad_() if isinstance(arg, Tensor) else arg for arg in self.args
        ]
        return Call(fn, args, self.grad.to(dtype))


def rivals(case: Case, dtype: str, device: torch.device) -> dict[str, Call]:
    """Return the drop-in and torchvision on the same values. torchvision has no bfloat16, and gets float16 for it."""
    with seeded(device, 0):
        args = make_inputs(**case, dtype=getattr(torch, dtype), device=device)
        x, offset, weight = args[:3]
        grad = torch.randn(len(x), len(weight), *offset.shape[2:], dtype=x.dtype, device=device)
    ours = Call(deform_conv2d, args, grad)
    return {
        OURS: ours,
        PEER: ours.to(torchvision_deform_conv2d, torch.half if dtype == "bfloat16" else x.dtype),
    }


def errors(call: Call) -> tuple[float, float]:
    """Return the relative L2 error of the output, and of the worst gradient, against torchvision in float64."""
    exact = call.to(torchvision_deform_conv2d, torch.float64).total()
    pairs = [(ours.detach(), true.detach()) for ours, true in zip(call.total(), exact, strict=True)]
    found = torch.stack([(ours - true).norm() / true.norm().clamp(min=1e-30) for ours, true in pairs])
    found = found.nan_to_num(nan=torch.inf, posinf=torch.inf)
    return found[0].item(), found[1:].max().item()


class WallTime(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """One case in float16."""

    case: dict[str, Any]
    error: float  # the drop-in's largest, in the output or a gradient
    us: dict[str, dict[str, float]]  # by phase, and then by implementation


def wall_times(by_the_clock: _Timer) -> Recording[list[WallTime]]:
    """Check each of the ten cases, and pass its `rivals` to `by_the_clock`, which returns a `WallTime`'s `us`.

    With no GPU, this returns the recording of that very function, or raises NotRecordedError.
    """
    each_case = partial(_each_case, by_the_clock)
    source_hash = digest(code_hash(each_case), OP.source_hash())
    return measured_or_recorded(f"{OP.name}/eager.json", list[WallTime], each_case, source_hash)


def _each_case(by_the_clock: _Timer) -> list[WallTime]:
    device, found = default_device(), []
    for case in MODELS:
        rehearsal = {} if torch.cuda.is_available() else {"x": [1, 8, 2, 3]}
        calls = rivals({**case, **rehearsal}, "float16", device)
        found.append(WallTime(case=dict(case), error=max(errors(calls[OURS])), us=by_the_clock(calls)))
    return found
