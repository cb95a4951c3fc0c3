"""Validate and apply the `budget=` argument, with which a user widens or narrows the derived budget."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Literal

Budget = float | Mapping[str, float] | Literal["tf32"] | None


def describe_override(budget: Budget) -> str | None:
    """Return `budget` in words, for a report. Raise ValueError if it is not a valid override."""
    if budget is None:
        return None
    if isinstance(budget, str) and budget == "tf32":
        return "TF32 is allowed"
    factors = budget if isinstance(budget, Mapping) else {"every tensor": budget}
    for factor in factors.values():
        if not isinstance(factor, Real) or isinstance(factor, bool) or not 0 < float(factor) < math.inf:
            raise ValueError(
                'budget must be a positive multiplier, a dict of them such as {"grad x": 4}, or "tf32", '
                f"not {budget!r}"
            )
    return ", ".join(f"{factor:g}× for {name}" for name, factor in factors.items()) or None


def multipliers(budget: Budget, names: list[str], arguments: list[str]) -> Mapping[str, float]:
    """Return the factor for each of the tensors in `names`. A name may have "args[0]" for the first of `arguments`."""
    if budget is None or isinstance(budget, str):
        return {}
    if not isinstance(budget, Mapping):
        return dict.fromkeys(names, budget)
    for position, argument in enumerate(arguments):
        budget = {str(name).replace(f"args[{position}]", argument): factor for name, factor in budget.items()}
    if unknown := [name for name in budget if name not in names]:
        raise ValueError(f"budget names {unknown[0]!r}, but the tensors of this case are {names}")
    return budget
