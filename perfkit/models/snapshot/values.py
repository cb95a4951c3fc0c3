"""Decide whether two results of one computation differ by more than rounding, where neither is the truth."""

import math

import torch
from torch import Tensor

from perfkit.checking.primitives import equal_or_nan, finite, roundoff, typical_size

# In roundoffs: of the stored dtype, and of the float32 or float64 in which a library reorders its sums.
_STORED, _SUMMED = 16, 512
_ROOT_MEAN_SQUARE = 4  # rounding cannot bring every element near the largest error


def over_budget(before: Tensor, after: Tensor) -> float:
    """Return 0 for equal values, and up to 1 for rounding in the coarser dtype. The shapes must be the same."""
    floating = [x.dtype for x in (before, after) if x.is_floating_point()]
    if not floating:
        return 0.0 if before.tolist() == after.tolist() else math.inf
    old, new = before.double(), after.double()
    equal = equal_or_nan(old, new)
    if equal.all():
        return 0.0
    dtype = max(floating, key=roundoff)
    summed = roundoff(torch.float64 if dtype == torch.float64 else torch.float32)
    # An element near zero is a sum of terms of the usual size, and has their rounding errors.
    size = old.abs() + (typical_size(old) if finite(old).any() else 0)
    allowed = (_STORED * roundoff(dtype) + _SUMMED * summed) * size.clamp_min(torch.finfo(dtype).tiny)
    errors = ((new - old).abs() / allowed).masked_fill(equal, 0).nan_to_num(math.inf, math.inf)
    return max(float(errors.max()), _ROOT_MEAN_SQUARE * float(errors.square().mean().sqrt()))
