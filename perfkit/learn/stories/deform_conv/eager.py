"""Time the drop-in and torchvision by the clock, with calls back to back as in a model."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
_ROUND_S, _FEWEST_CALLS = 0.015, 5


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


def back_to_back_us(
    calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 7
) -> dict[str, float]:
    """Return the median wall time of each call in a loop that waits for the GPU only at its end.

    The calls take turns in rounds, so that a change in the host's speed falls on all of them.
    """

    def loop_s(fn: Callable[[], object], count: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            fn()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / count

    for fn in calls.values():
        loop_s(fn, 2)  # compiles, and fills the allocator's cache
    counts = {name: max(_FEWEST_CALLS, round(_ROUND_S / loop_s(fn, 2))) for name, fn in calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            seconds[name].append(loop_s(calls[name], counts[name]))
    return {name: 1e6 * statistics.median(times) for name, times in seconds.items()}


def wall_times_us(calls: Mapping[str, Call], device: torch.device) -> dict[str, dict[str, float]]:
    """Return each call's wall time by phase: "forward" under no_grad, and "total" for both passes."""
    with torch.no_grad():
        forward = back_to_back_us({name: call.forward for name, call in calls.items()}, device)
    total = back_to_back_us({name: call.total for name, call in calls.items()}, device)
    return {"forward": forward, "total": total}


class WallTime(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """One case in float16."""

    case: dict[str, Any]
    error: float  # the drop-in's largest, in the output or a gradient
    us: dict[str, dict[str, float]]  # by phase, and then by implementation


def wall_times() -> Recording[list[WallTime]]:
    """Check and time the ten cases on the GPU, or return their recording, which may be `stale`."""
    source_hash = digest(code_hash(_time_cases), OP.source_hash())
    return measured_or_recorded(
        f"{OP.name}/eager.json", list[WallTime], _time_cases, source_hash, allow_stale=True
    )


def _time_cases() -> list[WallTime]:
    device, found = default_device(), []
    for case in MODELS:
        rehearsal = {} if torch.cuda.is_available() else {"x": [1, 8, 2, 3]}
        calls = rivals({**case, **rehearsal}, "float16", device)
        found.append(
            WallTime(case=dict(case), error=max(errors(calls[OURS])), us=wall_times_us(calls, device))
        )
    return found
