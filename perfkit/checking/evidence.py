"""Classify how much a match with the reference proves, so that NaN or empty results never pass silently."""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import torch
from torch import Tensor

from perfkit.plumbing.words import first_few

# From the weakest to the strongest. "zero" is a gradient of zeros, and "ties" are integers that rounding could
# have chosen otherwise.
Evidence = Literal["zero", "none", "empty", "ties", "nan", "inf", "values"]

# Right and wrong formulas give the same NaN, so a match on NaN alone does not pass. An empty result has
# only its shape and dtype to get right. An infinity is an answer, as for a row that is wholly masked,
# and NaN, a number or the other sign would fail against it.
UNTESTED: tuple[Evidence, ...] = ("none", "empty", "ties", "nan")
CANNOT_PASS: tuple[Evidence, ...] = ("none", "nan")

LIMITS: dict[Evidence, str] = {
    "none": "Nothing was tested: no values could be compared.",
    "empty": "Nothing was tested but shapes and dtypes: every result is empty.",
    "ties": "Nothing was tested but shapes and dtypes: rounding could have changed every integer result.",
    "nan": "Nothing was tested: the reference gives only NaN. Use inputs for which it gives numbers.",
    "inf": "Only signs were tested: the reference gives no finite value.",
    "values": "",
}
_TENSOR_LIMITS: dict[Evidence, str] = {
    "zero": "these inputs barely test it, since the reference gives only zeros, as a missing gradient would.",
    "none": "not tested, since none of its elements matter.",
    "ties": "not tested, since rounding could have changed every element.",
    "nan": "not tested, since the reference gives only NaN.",
    "inf": "only signs are tested, since the reference gives no finite value.",
}


def evidence_in(truth: Tensor, dtype: torch.dtype | None = None) -> Evidence:
    """Return what a match with `truth` proves. A value that overflows the result's `dtype` counts as infinite."""
    if not truth.numel():
        return "empty"
    if not truth.is_floating_point():
        return "values"
    if (truth.abs() <= torch.finfo(dtype or truth.dtype).max).any():
        return "values"
    return "nan" if truth.isnan().all() else "inf"


def strongest(found: Iterable[Evidence]) -> Evidence:
    return max(found, key=get_args(Evidence).index, default="none")


def untested_tensors(found: Mapping[str, Evidence]) -> list[str]:
    """Return warnings for the tensors that are tested less than the others are."""
    best = strongest(found.values())
    return [
        f"{first_few(names)}: {limit}"
        for evidence, limit in _TENSOR_LIMITS.items()
        if evidence != best and (names := [name for name in found if found[name] == evidence])
    ]
