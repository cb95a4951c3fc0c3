"""Read the bytes and FLOPs that an Op states for itself."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.tensors import dtype_name
from perfkit.device import Traffic

COUNTS = ("read_bytes", "written_bytes", "flops")
_PHASES = ("forward", "backward")
_EXAMPLE = 'work=lambda x: {"read_bytes": x.nbytes, "flops": 0, "backward": {"read_bytes": 2 * x.nbytes}}'

Stated = dict[str, dict[str, Any]]  # by phase: any of COUNTS, and "dtype"


def stated_work(work: Callable[..., Any] | None, args: Sequence[Any]) -> Stated:
    """Call an Op's `work`, and return what it states for each pass."""
    if work is None:
        return {}
    try:
        given = work(*args)
    except Exception as error:
        raise ValueError(
            f"The Op's work raised {type(error).__name__}: {error}. It is given the reference's arguments."
        ) from error
    phases = {"forward": given}
    if isinstance(given, Mapping):
        phases = {"forward": {key: value for key, value in given.items() if key not in _PHASES}}
        if phases["forward"] and "forward" in given:
            raise ValueError(
                f"The Op's work gives {min(phases['forward'])!r} beside 'forward'. Put it inside."
            )
        phases |= {phase: given[phase] for phase in _PHASES if phase in given}
    return {phase: _checked(counts) for phase, counts in phases.items() if counts != {}}


def with_stated(counted: Traffic, stated: Mapping[str, Any]) -> Traffic:
    """Return `counted` with what is stated in its place. Stated FLOPs keep the counted products' dtype."""
    traffic = replace(counted, **{key: stated[key] for key in COUNTS if key in stated})
    if "flops" not in stated and "dtype" not in stated:
        return traffic
    by_dtype = counted.flops_by_dtype
    dtype = stated.get("dtype") or max(by_dtype, key=by_dtype.__getitem__, default=None)
    return replace(traffic, flops_by_dtype={dtype: traffic.flops} if dtype and traffic.flops else {})


def _checked(counts: Any) -> dict[str, Any]:
    if not isinstance(counts, Mapping):
        raise TypeError(f"The Op's work must give a dict, not a {type(counts).__name__}. Write {_EXAMPLE}.")
    if unknown := [key for key in counts if key not in (*COUNTS, "dtype")]:
        raise ValueError(
            f"The Op's work gives {unknown[0]!r}. Its keys are {', '.join(COUNTS)} and dtype, "
            "and 'backward' holds a dict of the same."
        )
    return {key: _dtype(value) if key == "dtype" else _count(key, value) for key, value in counts.items()}


def _count(key: str, value: Any) -> int:
    number = value.item() if isinstance(value, Tensor) and not value.dim() else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        found = f"a tensor of shape {list(value.shape)}" if isinstance(number, Tensor) else repr(number)
        raise ValueError(f"The Op's work must give a number of 0 or more for {key}, not {found}.")
    return round(float(number))


def _dtype(value: Any) -> str:
    if value in ("tf32", "float8"):
        return str(value)
    if not isinstance(getattr(torch, value, None) if isinstance(value, str) else value, torch.dtype):
        raise ValueError(f"The Op's work gives the dtype {value!r}. Give one of torch's, 'float8' or 'tf32'.")
    return dtype_name(value)
