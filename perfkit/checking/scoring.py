"""Compare one result with its truth and its error budget."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perfkit.checking.budget import Expected
from perfkit.checking.primitives import equal_or_nan
from perfkit.checking.tensors import Tensors, dtype_name

# How many budgets a single element may be off by. Among millions, a few correct ones are far out.
OUTLIER = 10.0


@dataclass(frozen=True)
class Score:
    over_budget: float  # the RMS error over its limit, or the worst element's over its own if that is more
    index: tuple[int, ...]  # of the worst element


def in_budgets(got: Tensor, expected: Expected) -> Tensor:
    """Return each element's error divided by its budget, or inf where a NaN or an inf is out of place."""
    truth, budget = expected.truth, expected.budget
    if not truth.is_floating_point():
        return (got != truth) / budget
    got = got.double()
    overflows = got.isinf() & (got.sign() * truth + OUTLIER * budget >= torch.finfo(expected.dtype).max)
    agrees = equal_or_nan(got, truth) | (overflows & truth.isfinite())
    return ((got - truth).abs_() / budget).nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0)


def score(errors: Tensor) -> Score:
    """Score the errors from `in_budgets`, by their RMS and by the worst element."""
    if not errors.numel():
        return Score(0.0, ())
    worst, place = errors.flatten().max(0)
    norm, largest, flat = torch.stack([torch.linalg.vector_norm(errors), worst, place.double()]).tolist()
    root = math.sqrt(errors.numel())
    index = tuple(int(i) for i in np.unravel_index(int(flat), errors.shape))
    # The RMS of a few elements is itself noisy, so its limit is 1 + 3/root.
    return Score(max(min(norm / root, largest) / (1 + 3 / root), largest / OUTLIER), index)


def over_budget(got: Tensor, expected: Expected) -> float:
    """Return the error of `got` divided by its budget. Up to 1 passes."""
    return score(in_budgets(got, expected)).over_budget


def wrong_elements(errors: Tensor) -> Tensor:
    """Return a mask of a failed result's outliers or, if it has none, of the elements over their budget."""
    return errors > (OUTLIER if errors.max() > OUTLIER else 1)


def mismatches(outputs: Tensors, expected: dict[str, Expected]) -> list[str]:
    """Return a sentence for each way in which `outputs` differ from the reference's: number, shape, dtype, device."""
    wanted = [name for name in expected if not name.startswith("grad ")]
    if set(outputs) != set(wanted):
        returned = ", ".join(outputs) or "nothing"
        return [f"the function returns {returned}, but the reference returns {', '.join(wanted)}."]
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
