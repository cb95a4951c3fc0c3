"""`tune`: a sweep with a variant for each setting."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from perfkit.cases import Case
from perfkit.op import Op
from perfkit.sweep.request import finish_resumably, plan
from perfkit.timing.result import Cache
from perfkit.tune.ranking import finalists
from perfkit.tune.result import Tuning
from perfkit.tune.space import Constraints, default_name, listed, settings, tuned_variant

_TIMEOUT_S = 10.0


def tune(
    op: Op,
    space: Mapping[str, Iterable[Any]],
    cases: Sequence[Case] | None = None,
    *,
    constraints: Constraints = (),
    variant: str | None = None,
    dtypes: Sequence[torch.dtype | str] | None = None,
    cache: Cache = "cold",
    device: torch.device | str | None = None,
    progress: bool = True,
    isolate: bool = True,
    timeout_s: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Tuning:
    """Find the fastest right setting of a variant for each case, and the best single setting for all cases.

    Each setting is checked in one call and timed briefly. Those that could win are then checked and timed in full,
    three times. With no GPU it behaves as `sweep` does, and the other arguments are those of `sweep` too.

    Args:
        space: the values to try for each knob, as in {"block": [128, 256]}. The variant takes each as a keyword.
        constraints: a function, or a list of them, that takes some knobs by name and says whether to try a setting.
        variant: the one to tune, if several take the knobs.
        isolate: run the settings in a worker process, where they compile in parallel, and where a crash or a hang
            costs only its own setting.
        timeout_s: with `isolate`, how long one call may take, compiling aside. By default 10.
    """
    if not isinstance(op, Op):
        raise TypeError(f"tune takes a pk.Op, not a {type(op).__name__}.")
    knobs = listed(space)
    name = tuned_variant(op, variant, knobs)
    fn, tried = op.variants[name], settings(knobs, constraints)
    swept = dataclasses.replace(op, variants={key: functools.partial(fn, **tried[key]) for key in tried})
    timeout_s = _TIMEOUT_S if isolate and timeout_s is None else timeout_s
    options: dict[str, Any] = {"dtypes": dtypes, "cache": cache, "device": device, "isolate": isolate}

    def search(replay: bool) -> Tuning:
        run = plan(swept, cases, timeout_s=timeout_s, replay=replay, retakes=finalists, **options)
        if not run.points:
            raise ValueError(f"{op.name} has no case to tune on. Give the Op some, or pass cases.")
        if run.recorded is not None and tried.keys() - {row.variant for row in run.recorded.rows}:
            return search(replay=False)
        if not replay:
            run.notes.append("The recording is of another search, so its times are not shown.")
        results = finish_resumably(run, progress, checkpoint, "pk.tune")
        return Tuning(results, name, knobs, tried, default_name(fn, knobs))

    tuning = search(replay=True)
    # A part of the recorded space may have a winner that was dropped early then, and so never checked in full.
    return search(replay=False) if tuning.sweep.origin == "recorded" and tuning.is_unsettled else tuning
