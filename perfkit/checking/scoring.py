"""Compare one result with its truth and its error budget."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perfkit.checking.budget import Expected
from perfkit.checking.primitives import equal_or_nan, is_float8, weighted_rms
from perfkit.checking.tensors import Tensors, dtype_name

# How many budgets a single element may be off by. Among millions, a few correct ones are far out.
OUTLIER = 10.0
# The share of a tensor's elements that may be outliers, if their errors are negligible.
RARE = 1e-3
_WRONG_INTEGER = 1e3  # in budgets


@dataclass(frozen=True)
class Score:
    over_budget: float  # the RMS error over its limit, or the worst element's over its own if that is more
    index: tuple[int, ...]  # of the worst element


def in_budgets(got: Tensor, expected: Expected) -> Tensor:
    """Return each element's error divided by its budget, or inf where a NaN or an inf is out of place."""
    truth, budget = expected.truth, expected.budget
    if expected.selection:
        return expected.selection.unexplained(got).double() * _WRONG_INTEGER
    if not truth.is_floating_point():
        near = (budget >= 1) & ((got.double() - truth.double()).abs_() <= budget)
        return ((got != truth) & ~near).double() * _WRONG_INTEGER
    got, largest = got.double(), torch.finfo(expected.dtype).max
    overflows = got.isinf() & (got.sign() * truth + OUTLIER * budget >= largest)
    errors = (got - truth).abs_()
    if is_float8(expected.dtype):
        # Its own rounding would hide any other error, so the error is how far the truth is from rounding to `got`.
        nearest = truth.clamp(-largest, largest).to(expected.dtype).double()
        errors = errors.sub_((nearest - truth).abs_()).clamp_min_(0).div_(2)
        overflows |= got.isnan() & (truth.abs() > largest)  # some float8 formats have no inf
    agrees = equal_or_nan(got, truth) | (overflows & truth.isfinite())
    return errors.div_(budget).nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0)


def score(errors: Tensor, truth: Tensor | None = None) -> Score:
    """Score the errors from `in_budgets` by their RMS and by the worst element.

    With `truth`, the RMS is also taken with each element weighted by its size. Many small elements with wide
    budgets then cannot hide an error in the few large ones.
    """
    if not errors.numel():
        return Score(0.0, ())
    worst, place = errors.flatten().max(0)
    norm, largest, flat = torch.stack([torch.linalg.vector_norm(errors), worst, place.double()]).tolist()
    index = tuple(int(i) for i in np.unravel_index(int(flat), errors.shape))
    over = max(_rms_score(min(norm / math.sqrt(errors.numel()), largest), errors.numel()), largest / OUTLIER)
    if truth is not None and truth.is_floating_point() and over < math.inf:
        over = max(over, _rms_score(*weighted_rms(errors, truth)))
    return Score(over, index)


def _rms_score(rms: float, count: float) -> float:
    """Divide by the limit for `count` elements. The RMS of a few is itself noisy, so their limit is higher."""
    return rms / (1 + 3 / math.sqrt(count))


def over_budget(got: Tensor, expected: Expected) -> float:
    """Return the error of `got` divided by its budget. Up to 1 passes."""
    errors = in_budgets(got, expected)
    excuse_tiny_outliers(errors, expected)
    return score(errors, expected.truth).over_budget


def excuse_tiny_outliers(errors: Tensor, expected: Expected) -> int:
    """Zero the outliers in `errors` and count them, if they are rare and each is negligible beside the tensor."""
    outliers = errors > OUTLIER
    count = int(outliers.sum())
    if not 0 < count <= RARE * errors.numel() or not expected.truth.is_floating_point():
        return 0
    if (errors * expected.budget)[outliers].max() > expected.negligible:
        return 0
    errors.masked_fill_(outliers, 0)
    return count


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
