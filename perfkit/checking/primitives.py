"""What the rounding rules share: roundoffs, error norms, and a name for each tensor of a nested result.

The four rules stay apart, because each knows something different. `budget.py` has a float64 reference,
`models/divergence/rounding.py` has a rounded run of the reference, `models/snapshot/values.py` has two results of
equal standing, and `compare/accuracy.py` has only two recorded errors.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Tensor cores may truncate float32 to TF32's 10 bits instead of rounding it, which doubles the error.
TF32_ROUNDOFF = 2.0**-10
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def roundoff(dtype: torch.dtype) -> float:
    """Return the unit roundoff: the largest relative error of rounding a number to `dtype`."""
    return torch.finfo(dtype).eps / 2


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a correct kernel accumulates values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_bits(tensor: Tensor) -> Tensor:
    """View a floating-point tensor as integers of the same width."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]) if tensor.is_floating_point() else tensor


def round_off_bits(tensor: Tensor, count: int) -> Tensor:
    """Round to the nearest value whose last `count` significand bits are zero."""
    return (as_bits(tensor) + (1 << count - 1)).bitwise_and_(-1 << count).view(tensor.dtype)


def equal_or_nan(a: Tensor, b: Tensor) -> Tensor:
    """Return a mask of the elements that are equal, or NaN in both."""
    return (a == b) | (a.isnan() & b.isnan())


def finite(tensor: Tensor) -> Tensor:
    """Return `tensor` with zero in place of NaN and inf."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def norm(tensor: Tensor) -> Tensor:
    """Return the Euclidean norm in float64, without overflow or underflow in the squares."""
    if tensor.dtype != torch.float64 or not tensor.numel():
        return torch.linalg.vector_norm(tensor, dtype=torch.float64)
    peak = tensor.abs().max().clamp(1e-300, 1e300)
    return torch.linalg.vector_norm(tensor / peak) * peak


def rms(tensor: Tensor) -> Tensor:
    return norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def weighted_rms(tensor: Tensor, sizes: Tensor) -> tuple[float, float]:
    """Return the RMS of `tensor` with the squares of `sizes` as weights, and how many elements that rests on."""
    weights = finite(sizes).abs_()
    if not weights.any():
        return 0.0, 1.0
    weights /= norm(weights)
    return float(norm(tensor * weights)), 1 / float(weights.pow_(4).sum())


def relative_size(tensor: Tensor, truth: Tensor) -> float:
    """Return the RMS of `tensor` over that of `truth`, leaving out NaN and inf. It is NaN if both are zero."""
    return float(rms(finite(tensor)) / rms(finite(truth.double())))


def quotient(a: float, b: float) -> float:
    """Divide two magnitudes, with 0 for 0/0 and inf for anything else over 0."""
    return a / b if b else math.inf if a else 0.0


def sample(tensor: Tensor) -> Tensor:
    """Return at most 2,048 elements from all over `tensor`: enough for a quantile, and quick to sort."""
    if tensor.numel() <= 2048:
        return tensor.flatten()
    # An even spacing could hit the same column of every row. A prime step cannot.
    return tensor.take(torch.arange(2048, device=tensor.device) * 2_654_435_761 % tensor.numel())


def typical_size(tensor: Tensor) -> Tensor:
    """Return the median magnitude of the finite, non-zero elements, or 1 if there is none."""
    sizes = finite(sample(tensor)).abs()
    return sizes.masked_fill(sizes == 0, math.nan).nanmedian().nan_to_num(1.0)


def is_dense(value: Any) -> bool:
    """Return whether `value` is a tensor that is neither sparse nor nested."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def flatten(value: Any, path: str = "") -> dict[str, Any]:
    """Return the leaves of nested tuples, lists and dicts by their paths, such as `output['values'][0]`."""
    if not isinstance(value, Mapping | tuple | list):
        return {path: value}
    leaves: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        leaves |= flatten(item, f"{path}[{key!r}]")
    return leaves
