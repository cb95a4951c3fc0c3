"""What a sweep does with its cases where there is no GPU. Sizes are found on the meta device, which holds no data."""

import functools
from collections.abc import Sequence

import torch

from perfkit.cases import Case
from perfkit.checking.settings import seeded
from perfkit.op import Op
from perfkit.sweep import faults
from perfkit.sweep.outcome import Outcome, crashed, not_set_up
from perfkit.sweep.passes import tensors_in, weights_of
from perfkit.sweep.shrink import element_counts, smaller_cases

Point = tuple[Case, str]
# Elements in a case's largest tensor. A check makes 8 to 16 launches, and each takes the emulator about a second.
_MOST_ELEMENTS, _SHRUNK_ELEMENTS = 2**16, 2**14

TOO_LARGE: Outcome = {
    "status": "skipped",
    "cause": "needs gpu",
    "message": f"It is too large for the emulator. Give it tensors of up to {_MOST_ELEMENTS:,} elements.",
}


def is_too_large(op: Op, case: Case, dtype: str) -> bool:
    return case not in op.small_cases and _elements(op, case, dtype) > _MOST_ELEMENTS


def with_stand_ins(op: Op, points: Sequence[Point]) -> tuple[list[Point], list[str]]:
    """Replace the cases that the emulator would take minutes over with small ones, and return a note on that."""
    cases: list[Case] = []
    replaced = 0
    for case, dtype in points:
        smaller = [case]
        if is_too_large(op, case, dtype):
            smaller, replaced = list(op.small_cases) or [_shrunk(op, case, dtype)], replaced + 1
        cases += [{**small, "dtype": dtype} for small in smaller]
    if not replaced:
        return list(points), []
    which = (
        "the Op's small_cases stand in"
        if op.small_cases
        else "they were made smaller. small_cases can choose how"
    )
    return op.points(cases), [
        f"{replaced:,} of {len(points):,} cases are too large for the emulator, so {which}."
    ]


def stand_in(op: Op, case: Case, dtype: str) -> Case:
    """Return one case that is small enough for the emulator, in the place of `case`."""
    return op.small_cases[0] if op.small_cases else _shrunk(op, case, dtype)


def one_for_each_dtype(op: Op, points: Sequence[Point]) -> list[Case]:
    """Return the cases that the emulator checks in the place of `points`. A lone case that is small is its own."""
    case, dtype = points[0]
    if any(other != case for other, _ in points) or is_too_large(op, case, dtype):
        case = stand_in(op, case, dtype)
    return [{**case, "dtype": dtype} for dtype in dict.fromkeys(dtype for _, dtype in points)]


def unrecorded(op: Op, case: Case, dtype: str) -> Outcome:
    """Return the outcome for a case that is not in the recording. If the case itself is at fault, it says so."""
    # Some functions cannot run on the meta device at all, and then an error there says nothing about the case.
    error = _error(op, case, dtype)
    if error and op.cases and not _error(op, *op.points(op.cases[:1])[0]):
        return not_set_up(crashed("setup", error))
    return {"status": "not recorded", "cause": "needs gpu", "message": "Measuring it needs a GPU."}


def _shrunk(op: Op, case: Case, dtype: str) -> Case:
    smaller = case
    for smaller in smaller_cases(case, functools.partial(_on_meta, op, dtype=dtype)):
        if _elements(op, smaller, dtype) <= _SHRUNK_ELEMENTS:
            break
    return smaller


def _elements(op: Op, case: Case, dtype: str) -> int:
    """Count the elements of the largest argument. The count is 0 if the arguments cannot be made."""
    return max(element_counts(case, functools.partial(_on_meta, op, dtype=dtype)), default=0)


def _error(op: Op, case: Case, dtype: str) -> str:
    try:
        args = _on_meta(op, case, "float32" if dtype in ("float16", "bfloat16") else dtype)
        if all(x.is_meta for x in tensors_in(args)) and not weights_of(op.reference, ()):
            op.reference(*args)
    except Exception as error:
        return faults.explain(error)
    return ""


def _on_meta(op: Op, case: Case, dtype: str) -> tuple[object, ...]:
    with seeded(torch.device("cpu"), 0), torch.device("meta"):
        return op.make(case, dtype, torch.device("meta"))
