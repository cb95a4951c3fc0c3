"""Look for gross faults on a whole case whose check does not fit, where a smaller case has passed its check.

Such faults are an index that overflows, or a grid that covers only the first rows. The reference runs in the
case's own dtype here, so only a difference far beyond rounding counts.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.tensors import Tensors
from perfkit.op import Function, Op
from perfkit.sweep.meta import on_meta
from perfkit.sweep.passes import named_results
from perfkit.sweep.size import require_room_to_run

# A difference counts if it is this large, and this many times what it is on the smaller case.
_LEAST_DIFFERENCE, _GROWTH = 0.03, 20
_CHUNK = 2**22  # elements that are widened at a time


def full_size_evidence(
    op: Op, fn: Function, reference: Function, args: Sequence[Any], small_args: Sequence[Any]
) -> tuple[bool, str]:
    """Return whether `fn` shows no fault on `args`, and a sentence on what was found."""
    got, want = named_results(op, fn, args, like=reference), None
    with contextlib.suppress(Exception):  # it may not fit, or may not exist in this dtype
        require_room_to_run(op, reference, args)
        want = named_results(op, reference, args)
    shaped = want
    if shaped is None:
        with on_meta(reference, args) as meta:
            shaped = named_results(op, meta.fn, meta.args)
    for name, tensor in (shaped or {}).items():
        if name in got and got[name].shape != tensor.shape:
            return False, f"At full size, {name} has shape {list(got[name].shape)}, not {list(tensor.shape)}."
    if op.ignore:  # the elements that do not matter may hold anything
        return True, "At full size, the results have the right shapes." if shaped else ""

    small = named_results(op, fn, small_args, like=reference)
    if want is not None:
        usual = _differences(small, named_results(op, reference, small_args))
        for name, difference in _differences(got, want).items():
            if difference > max(_LEAST_DIFFERENCE, _GROWTH * usual.get(name, math.inf)):
                how = "is not finite where the reference is" if difference == math.inf else ""
                how = how or f"is {difference:.0%} away from the reference's (relative L2 error)"
                return False, f"At full size, {name} {how}."
        return True, "At full size, the results are close to the reference's in the case's own dtype."
    not_finite = [name for name, tensor in got.items() if not _is_finite(tensor)]
    if faulty := [name for name in not_finite if name in small and _is_finite(small[name])]:
        return False, f"At full size, {faulty[0]} holds NaN or inf, and on the smaller case it does not."
    found = ["have the right shapes"] * bool(shaped) + ["are finite"] * (not not_finite)
    return True, f"At full size, the results {' and '.join(found)}." if found else ""


def _differences(got: Tensors, want: Tensors) -> dict[str, float]:
    """Return each result's relative L2 error, over the elements where `want` is finite. Indices are left out."""
    differences = {}
    for name, tensor in want.items():
        if name in got and (tensor.is_floating_point() or tensor.is_complex()):
            error = size = 0.0
            for ours, theirs in zip(_chunks(got[name]), _chunks(tensor), strict=True):
                ours, theirs = _wide(ours), _wide(theirs)
                error = math.hypot(error, (ours - theirs).where(theirs.isfinite(), 0).norm())
                size = math.hypot(size, theirs.where(theirs.isfinite(), 0).norm())
            differences[name] = math.inf if math.isnan(error) else error / (size or 1)
    return differences


def _is_finite(tensor: Tensor) -> bool:
    return all(_wide(chunk).isfinite().all() for chunk in _chunks(tensor))


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.reshape(-1).split(_CHUNK)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
