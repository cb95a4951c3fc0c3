"""What a sweep does with its cases where there is no GPU. Sizes are found on the meta device, which holds no data."""

import math
from collections.abc import Sequence

import torch

from perfkit.cases import Case
from perfkit.checking.settings import seeded
from perfkit.op import Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.sweep import faults
from perfkit.sweep.axes import followers, moved, numbers
from perfkit.sweep.runner import Outcome, crashed, not_set_up

Point = tuple[Case, str]
# Elements in a case's largest tensor. A check makes 8 to 16 launches, and each takes the emulator about a second.
_MOST_ELEMENTS, _SHRUNK_ELEMENTS = 2**16, 2**14
_TILE = 64  # many kernels need a size to be a multiple of their tile, so sizes stay this large if they can

TOO_LARGE: Outcome = {
    "status": "skipped",
    "cause": "needs gpu",
    "message": f"It is too large for the emulator. Give it tensors of up to {_MOST_ELEMENTS:,} elements.",
}


def is_too_large(op: Op, case: Case, dtype: str) -> bool:
    return case not in op.small_cases and _MOST_ELEMENTS < _elements(op, case, dtype) < math.inf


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
    return op.points(cases), [f"{replaced:,} of {len(points):,} cases are too large for it, so {which}."]


def unrecorded(op: Op, case: Case, dtype: str) -> Outcome:
    """Return the outcome for a case that is not in the recording. If the case itself is at fault, it says so."""
    # Some functions cannot run on the meta device at all, and then an error there says nothing about the case.
    error = _error(op, case, dtype)
    if error and op.cases and not _error(op, *op.points(op.cases[:1])[0]):
        return not_set_up(crashed("setup", error))
    return {"status": "not recorded", "cause": "needs gpu", "message": "Measuring it needs a GPU."}


def _shrunk(op: Op, case: Case, dtype: str) -> Case:
    """Halve the leading sizes first, since a bug more often hides in a long row than in many rows."""
    elements = _elements(op, case, dtype)
    for least in (_TILE, 1):
        for slot in numbers(case):
            while (
                elements > _SHRUNK_ELEMENTS and type(size := numbers(case)[slot]) is int and size >= 2 * least
            ):
                smaller = moved(case, [slot, *followers(case, slot)], _about_half(size))
                if (fewer := _elements(op, smaller, dtype)) > elements:
                    break
                case, elements = smaller, fewer
    return case


def _about_half(size: int) -> int:
    """Keep the largest power of two that divides `size`, so that a ragged size stays ragged and finds tail bugs."""
    alignment = size & -size
    return size // 2 if size == alignment else (size // 2 // alignment | 1) * alignment


def _elements(op: Op, case: Case, dtype: str) -> float:
    """Count the elements of the largest argument. The count is inf if the arguments cannot be made."""
    try:
        args = _on_meta(op, case, dtype)
    except Exception:
        return math.inf
    return max((x.numel() for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)), default=0)


def _error(op: Op, case: Case, dtype: str) -> str:
    try:
        args = _on_meta(op, case, "float32" if dtype in ("float16", "bfloat16") else dtype)
        if all(x.is_meta for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)):
            op.reference(*args)
    except Exception as error:
        return faults.explain(error)
    return ""


def _on_meta(op: Op, case: Case, dtype: str) -> tuple[object, ...]:
    with seeded(torch.device("cpu"), 0), torch.device("meta"):
        return op.make(case, dtype, torch.device("meta"))
