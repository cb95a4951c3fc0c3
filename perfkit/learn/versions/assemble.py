"""Build the view of an op's versions from a sweep's times, each version's launches, and its lessons."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel

from perfkit.cases import describe
from perfkit.device import default_device
from perfkit.device.memory import out_of_memory
from perfkit.fingerprint import reachable
from perfkit.kernel import Kernel, NoGPUError, NotedLaunch, noting_launches
from perfkit.learn.versions.launches import launch_table
from perfkit.learn.versions.lessons import Lesson, changes
from perfkit.learn.versions.view import Version, Versions, version_times
from perfkit.op import Op
from perfkit.results import Results, Row
from perfkit.results.missing import NEEDS_CUPTI, by_events
from perfkit.results.recording import NotRecordedError, measured_or_recorded

_RESOURCES = "Grids, registers and shared memory"
_NOT_RUN = ("crashed", "skipped")
_ByVersion = dict[str, dict[str, list[NotedLaunch]]]  # by version, and then by phase


class _Launches(BaseModel):
    case: str  # as Op.identity has it
    dtype: str
    rungs: _ByVersion  # the key in released recordings


def assemble(op: Op, lessons: Sequence[Lesson], results: Results) -> Versions:
    """Return the view of `op`'s versions, given a lesson for each, and results that hold one case in one dtype."""
    points = {row.key().point for row in results.rows}
    if results.op != op.name or len(points) != 1:
        raise ValueError(
            f"Expected results of {op.name} that hold one case in one dtype, but these are of {results.op} "
            f"and hold {len(points)}. Choose one with results.select(case, dtype)."
        )
    noted, origin = _launches(op, results)
    if by_events(results.rows):
        origin = f"{NEEDS_CUPTI} {origin}"
    provenance = f"Times are forward plus backward. {results.provenance} {origin}"
    names, rows = list(op.variants), {row.variant: row for row in results.rows}
    times = version_times(results, names)
    own = {obj.name for obj in reachable(op.variants) if isinstance(obj, Kernel)}
    versions = []
    for index, (name, lesson) in enumerate(zip(names, lessons, strict=True)):
        row = rows.get(name)
        versions.append(
            Version(
                name,
                lesson.idea,
                names[index - 1] if index else None,
                status=row.status if row else "skipped",
                message=_reason(row) if row and row.status != "ok" else "",
                times=times.loc[name].to_dict(),
                df=launch_table(row.timings if row else {}, noted.get(name, {}), own),
                changes=changes(lessons, index),
                code=lesson.code(),
                provenance=provenance,
                steps=lesson.steps,
            )
        )
    first = results.rows[0]
    label = f"{first.label}: " if first.label else ""
    return Versions(f"{op.name}, {label}{describe(first.case)} {first.dtype}", versions, provenance)


def _reason(row: Row) -> str:
    """Return why the row is not "ok". Of a failed check's long message, only the first sentence is kept."""
    if row.status != "wrong":
        return row.message
    first = row.message.partition(". ")[0].removesuffix(".")
    return (
        f"It failed its check against a float64 reference: {first}. The results' .df has the whole message."
    )


def _launches(op: Op, results: Results) -> tuple[_ByVersion, str]:
    """Return the launches on this case, measured or recorded, and a sentence that says which."""
    first = results.rows[0]
    try:
        found = measured_or_recorded(
            f"{op.name}/rungs.json", _Launches, lambda: _run_versions(op, results), op.source_hash()
        )
    except (NotRecordedError, NoGPUError):
        found = None
    except Exception as error:
        if not out_of_memory(error):
            raise
        return {}, f"{_RESOURCES} are not shown, since there was not enough GPU memory to run the versions."
    if not found or (found.value.case, found.value.dtype) != (op.identity(first.case), first.dtype):
        return (
            {},
            f"{_RESOURCES} were not recorded for this code and case, and there is no GPU to read them from.",
        )
    origin = f"{_RESOURCES}: {found.provenance[0].lower()}{found.provenance[1:]}"
    if not found.environment.gpu:
        origin += " They are for the GPU that was emulated."
    elif results.environment.gpu not in (None, found.environment.gpu):
        origin += " That is not the GPU that was timed."
    return found.value.rungs, origin


def _run_versions(op: Op, results: Results) -> _Launches:
    """Run each version forward and backward, but not one that crashed: it could leave a sticky CUDA error here."""
    first, launches = results.rows[0], {}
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
            launches[name] = {"forward": forward, "backward": backward}
    return _Launches(case=op.identity(first.case), dtype=first.dtype, rungs=launches)


ladder = assemble  # the released name
