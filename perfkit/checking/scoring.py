"""Hold one result against its budget."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perfkit.checking.budget import Expected
from perfkit.checking.tensors import Tensors, dtype_name, finite, rms

# How many budgets a single element may be off by. Among millions, a few correct ones are far out.
OUTLIER = 10.0


@dataclass(frozen=True)
class Score:
    over_budget: float  # the RMS error over its limit, or the worst element's over its own if that is more
    index: tuple[int, ...]  # of the worst element


def in_budgets(got: Tensor, expected: Expected) -> Tensor:
    """Each element's error as a multiple of its budget; inf where a NaN or an inf is out of place."""
    truth, budget = expected.truth, expected.budget
    if not truth.is_floating_point():
        return (got != truth) / budget
    got = got.double()
    overflows = got.isinf() & (got.sign() * truth + OUTLIER * budget >= torch.finfo(expected.dtype).max)
    agrees = (got == truth) | (got.isnan() & truth.isnan()) | (overflows & truth.isfinite())
    return ((got - truth).abs_() / budget).nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0)


def score(errors: Tensor) -> Score:
    """Judge the errors from `in_budgets`, together and one by one."""
    if not errors.numel():
        return Score(0.0, ())
    worst, place = errors.flatten().max(0)
    norm, largest, flat = torch.stack([torch.linalg.vector_norm(errors), worst, place.double()]).tolist()
    root = math.sqrt(errors.numel())
    index = tuple(int(i) for i in np.unravel_index(int(flat), errors.shape))
    # The RMS of a few elements is itself noisy, so its limit is 1 + 3/root.
    return Score(max(min(norm / root, largest) / (1 + 3 / root), largest / OUTLIER), index)


def wrong_elements(errors: Tensor) -> Tensor:
    """Of a failed result: those that are plainly wrong, or else those that push the RMS over its limit."""
    return errors > (OUTLIER if errors.max() > OUTLIER else 1)


def quotient(a: float, b: float) -> float:
    """`a / b` for sizes, where 0 over 0 is 0 and any more over 0 is inf."""
    return a / b if b else math.inf if a else 0.0


def relative_size(tensor: Tensor, truth: Tensor) -> float:
    """The RMS of `tensor` over that of `truth`, leaving out NaN and inf; NaN if both are zero."""
    return float(rms(finite(tensor)) / rms(finite(truth.double())))


def mismatches(outputs: Tensors, expected: dict[str, Expected]) -> list[str]:
    """How `outputs` differ from the reference's in number, shape, dtype or device."""
    wanted = [name for name in expected if not name.startswith("grad ")]
    if set(outputs) != set(wanted):
        return [f"the function gives {', '.join(outputs) or 'nothing'}; the reference, {', '.join(wanted)}."]
    found = []
    for name in wanted:
        got, want = outputs[name], expected[name]
        for what, has, needs in [
            ("shape", list(got.shape), list(want.truth.shape)),
            ("dtype", dtype_name(got.dtype), dtype_name(want.dtype)),
            ("device", got.device, want.truth.device),
        ]:
            if has != needs:
                found.append(f"{name}: its {what} is {has}, and the reference's is {needs}.")
    return found
