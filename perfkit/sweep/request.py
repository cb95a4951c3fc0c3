"""`sweep`, and `plan`, which refuses a bad request for one before anything runs."""

import contextlib
import math
import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from numbers import Real
from pathlib import Path

import torch
from tqdm.auto import tqdm

from perfkit.cases import Case
from perfkit.device import default_device
from perfkit.kernel import emulating
from perfkit.op import Op
from perfkit.results import Results, load
from perfkit.sweep.checkpoint import require_writable, unfinished_folder
from perfkit.sweep.engine import Known, Sweep, known_rows
from perfkit.sweep.job import Job
from perfkit.sweep.parcel import Parcel
from perfkit.timing.result import Cache, require_cache

TIMEOUT_S = 60.0
_MOST_CASES = 100_000


def sweep(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    dtypes: Sequence[torch.dtype | str] | None = None,
    variants: Sequence[str] | None = None,
    cache: Cache = "cold",
    device: torch.device | str | None = None,
    progress: bool = True,
    isolate: bool = False,
    timeout_s: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> Results:
    """Check, then time, each variant and peer of `op` on each case.

    `cases`, `dtypes` and `variants` (names, of peers too) replace the Op's own. With no GPU, an Op that has
    recorded results returns those, labelled; `device="cpu"` measures on the CPU all the same. Inside
    `emulate()`, the variants are checked on the Op's small cases and nothing is timed.

    Args:
        isolate: run them in a worker process, where an illegal address, a hang or an abort costs only its row.
        timeout_s: with `isolate`, how long one call may take, compiling aside. By default 60.
        checkpoint: a results file that gets each row as it is finished. If it exists, the sweep resumes from it.
            Without one, Ctrl-C saves the finished rows and says where.
        executor: spreads the cases over its workers, each of which measures on its own current GPU.
    """
    run = plan(
        op,
        cases,
        dtypes=dtypes,
        variants=variants,
        cache=cache,
        device=device,
        isolate=isolate,
        timeout_s=timeout_s,
        executor=executor,
    )
    if checkpoint is not None and run.recorded is None:
        path = Path(checkpoint).expanduser().absolute()
        require_writable(path.parent)
        run.keep_in(path)
    try:
        return finish(run, progress)
    except KeyboardInterrupt as interrupt:
        if run.rows and run.recorded is None:
            path = run.checkpoint or run.results().save(unfinished_folder() / f"{uuid.uuid4().hex[:8]}.json")
            interrupt.add_note(
                f"{len(run.rows):,} of {len(run):,} rows are kept. See them with pk.load({str(path)!r}), "
                f"or resume by calling pk.sweep again with checkpoint={str(path)!r}."
            )
        raise


def finish(run: Sweep, progress: bool = True) -> Results:
    with contextlib.closing(run.steps()) as steps:
        for _ in tqdm(steps, run.op.name, total=len(run), leave=False, disable=not progress):
            pass
    return run.results()


def plan(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    dtypes: Sequence[torch.dtype | str] | None = None,
    variants: Sequence[str] | None = None,
    cache: Cache = "cold",
    device: torch.device | str | None = None,
    isolate: bool = False,
    timeout_s: float | None = None,
    executor: Executor | None = None,
    known: Known | None = None,
    rebuild: Callable[[], Op] | None = None,
) -> Sweep:
    """Validate a request for `sweep`. Sweeps that share `known` measure no row twice.

    A worker process is sent `op`, or else calls `rebuild` for it.
    """
    if not isinstance(op, Op):
        raise TypeError(f"A sweep takes a pk.Op, not a {type(op).__name__}.")
    require_cache(cache)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    emulated = emulating()
    if variants is None:
        variants = list(op.variants if emulated else op.functions)
    names = list(dict.fromkeys([variants] if isinstance(variants, str) else variants))
    if not names or any(name not in op.functions for name in names):
        raise ValueError(f"variants={names} must be some of {op.name}'s: {', '.join(op.functions)}.")
    if cases is None:
        cases = (emulated and op.small_cases) or op.cases
    if isinstance(cases, Sequence) and len(cases) > _MOST_CASES:
        raise ValueError(
            f"That is {len(cases):,} cases, and a sweep takes {_MOST_CASES:,} at most. Split it."
        )
    points = op.points(cases, dtypes)

    device = "cpu" if emulated else device
    # The machine that hands out the cases need have no GPU.
    place = torch.device("cpu") if executor else default_device(device)
    named = str(torch.device(device)) if device else None
    job = Job(Parcel(op, rebuild), cache, named, time_limit(isolate, timeout_s))
    recorded = None
    if op.recorded and not (device or executor or place.type == "cuda"):
        path = op.recording(cache)
        recorded = load(path if path and path.exists() else op.recorded)
        known = known_rows(op, recorded)
    return Sweep(
        op, points, names, place, job, recorded, executor, {} if known is None or emulated else known
    )


def time_limit(isolate: bool, timeout_s: float | None) -> float | None:
    if timeout_s is None:
        return TIMEOUT_S if isolate else None
    if not isolate:
        raise ValueError("A time limit needs isolation, since only another process can be stopped in a hang.")
    if not isinstance(timeout_s, Real) or not 0 < timeout_s <= math.inf:
        raise ValueError(f"The time limit is a positive number of seconds, not {timeout_s!r}.")
    return float(timeout_s)
