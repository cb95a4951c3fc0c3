"""Put a ladder together: a sweep's times, each rung's launches, and the investigation's lessons."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import BaseModel

from perfkit import ops
from perfkit.cases import describe
from perfkit.device import default_device
from perfkit.kernel import NoGPUError, NotedLaunch, noting_launches
from perfkit.learn.versions.launches import launch_table
from perfkit.learn.versions.lessons import Lesson
from perfkit.learn.versions.view import Ladder, Rung, rung_times
from perfkit.op import Op
from perfkit.results import Results, Row
from perfkit.results.recording import NotRecordedError, measured_or_recorded

_FIGURES = "Grids, registers and shared memory"
_KERNEL_NAME = re.compile(r"__global__ void\s+(?:PK_\w+\s+|__launch_bounds__\(.*?\)\s+)?(\w+)\(")
_NOT_RUN = ("crashed", "skipped")
_ByRung = dict[str, dict[str, list[NotedLaunch]]]  # and then by phase


class _Launches(BaseModel):
    case: str  # as Op.identity has it
    dtype: str
    rungs: _ByRung


def ladder(op: Op, lessons: Sequence[Lesson], results: Results) -> Ladder:
    """`lessons` has one for each variant of `op`, and `results` hold one case in one dtype."""
    points = {row.key().point for row in results.rows}
    if results.op != op.name or len(points) != 1:
        raise ValueError(
            f"rungs takes results of {op.name} that hold one case in one dtype, and these are of {results.op} "
            f"and hold {len(points)}. Choose one with results.select(case, dtype)."
        )
    noted, origin = _launches(op, results)
    provenance = f"Times are forward plus backward. {results.provenance} {origin}"
    names, rows = list(op.variants), {row.variant: row for row in results.rows}
    times, own = rung_times(results, names), _own_kernels()
    rungs = []
    for name, before, lesson in zip(names, [None, *names[:-1]], lessons, strict=True):
        row = rows.get(name)
        rungs.append(
            Rung(
                name,
                lesson.idea,
                before,
                status=row.status if row else "skipped",
                message=_reason(row) if row and row.status != "ok" else "",
                times=times.loc[name].to_dict(),
                df=launch_table(row.timings if row else {}, noted.get(name, {}), own),
                changes=[step.read() for step in lesson.steps],
                code=[passage.read() for passage in lesson.source],
                provenance=provenance,
            )
        )
    first = results.rows[0]
    label = f"{first.label}: " if first.label else ""
    return Ladder(f"{op.name}, {label}{describe(first.case)} {first.dtype}", rungs, provenance)


def _reason(row: Row) -> str:
    """A failed check goes on for a paragraph, of which the first sentence will do here."""
    if row.status != "wrong":
        return row.message
    first = row.message.partition(". ")[0].removesuffix(".")
    return (
        f"It failed its check against a float64 reference: {first}. The results' .df has the whole message."
    )


def _launches(op: Op, results: Results) -> tuple[_ByRung, str]:
    """The launches on this case, if they can be had, and a sentence on where they are from."""
    first = results.rows[0]
    try:
        found = measured_or_recorded(
            f"{op.name}/rungs.json", _Launches, lambda: _run_each(op, results), op.source_hash()
        )
    except (NotRecordedError, NoGPUError):
        found = None
    if not found or (found.value.case, found.value.dtype) != (op.identity(first.case), first.dtype):
        return (
            {},
            f"{_FIGURES} were not recorded for this code and case, and there is no GPU to find them on.",
        )
    origin = f"{_FIGURES}: {found.provenance[0].lower()}{found.provenance[1:]}"
    if not found.environment.gpu:
        origin += " They are for the GPU that the emulator stood for."
    elif results.environment.gpu not in (None, found.environment.gpu):
        origin += " That is another GPU than the one that was timed."
    return found.value.rungs, origin


def _run_each(op: Op, results: Results) -> _Launches:
    """Once forward and backward. A rung that crashed in the sweep could spoil this process, so it is left out."""
    first, rungs = results.rows[0], {}
    names = [row.variant for row in results.rows if row.variant in op.variants and row.status not in _NOT_RUN]
    with torch.enable_grad():
        args = op.make(first.case, first.dtype, default_device())
        leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        for name in names:
            with noting_launches() as forward:
                out = op.variants[name](*args)
            with noting_launches() as backward:
                if out.requires_grad:
                    torch.autograd.grad(out, leaves, torch.ones_like(out), allow_unused=True)
            rungs[name] = {"forward": forward, "backward": backward}
    return _Launches(case=op.identity(first.case), dtype=first.dtype, rungs=rungs)


def _own_kernels() -> set[str]:
    texts = (path.read_text(encoding="utf-8") for path in Path(ops.__file__).parent.glob("*/*.cu*"))
    return {name for text in texts for name in _KERNEL_NAME.findall(text)}
