"""Detect an accuracy regression in a variant that is still within its error budget."""

import torch

from perfkit.checking.primitives import roundoff
from perfkit.plumbing.words import budgets
from perfkit.results import Row

# A new order of summation alone can change an error that is a small share of the budget.
_SHARE_GROWTH, _LEAST_SHARE = 1.5, 0.25
# The error of a tensor with few elements is a matter of luck, so alone it has to grow much more.
_ERROR_GROWTH, _ERROR_GROWTH_ALONE = 1.5, 10.0


def accuracy_loss(before: Row, after: Row, overridden: bool) -> str | None:
    """Describe the loss of accuracy, or return None. An `overridden` budget's share says nothing about the error."""
    if not same_check(before, after):
        return None
    was, now = before.error_over_budget or 0.0, after.error_over_budget or 0.0
    share_grew = before.error_over_budget is not None and now > max(_SHARE_GROWTH * was, _LEAST_SHARE)
    tensors = [name for name in after.errors if name in before.errors]
    if not tensors:  # a file that does not hold each tensor's error
        return f"its error went from {budgets(was)} to {budgets(now)} of the budget" if share_grew else None

    rounding = _roundoff_of(after.dtype)
    for name in tensors:
        old, new = before.errors[name], after.errors[name]
        grew = new > max(_ERROR_GROWTH * old, rounding)
        if (grew and (share_grew or overridden)) or new > _ERROR_GROWTH_ALONE * max(old, rounding):
            return f"the error of {name} went from {old:.1e} to {new:.1e}"
    return None


def same_check(before: Row, after: Row) -> bool:
    """Say whether two rows' errors can be compared: both were checked, on one case, against one kind of truth."""
    checks = [(row.status == "unchecked", row.checked_case, bool(row.weaker)) for row in (before, after)]
    return checks[0] == checks[1]


def _roundoff_of(dtype: str) -> float:
    """Return the largest relative error of a perfect kernel, or 0 if `dtype` is an integer type."""
    found = getattr(torch, dtype, None)
    rounds = isinstance(found, torch.dtype) and (found.is_floating_point or found.is_complex)
    return roundoff(found) if found and rounds else 0.0
