"""The one sweep engine: a generator of rows. The blocking call, the widgets and the CLI only drive it."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from tqdm.auto import tqdm

from perfkit.cases import FLOAT_DTYPES, Case, dtype_name, stored
from perfkit.checking import Judge
from perfkit.checking.judge import describe_override
from perfkit.checking.settings import recording, seeded
from perfkit.device import Limits, default_device, describe
from perfkit.kernel import KernelError, NoGPUError, emulating
from perfkit.op import Function, Op
from perfkit.results import Results, Row, load
from perfkit.sweep.passes import time_passes, traffic
from perfkit.timing import TimingWarning, limits
from perfkit.timing.result import Cache, require_cache


def sweep(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    dtypes: Sequence[torch.dtype | str] | None = None,
    variants: Sequence[str] | None = None,
    cache: Cache = "cold",
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Results:
    """Check, then time, each variant and peer of `op` on each case.

    `cases`, `dtypes` and `variants` (names, of peers too) replace the Op's own. With no GPU, an Op that has
    recorded results returns those, labelled; `device="cpu"` measures on the CPU all the same. Inside
    `emulate()`, the variants are checked on the Op's small cases and nothing is timed.
    """
    run = plan(op, cases, dtypes=dtypes, variants=variants, cache=cache, device=device)
    for _ in tqdm(run.steps(), op.name, total=len(run), leave=False, disable=not progress):
        pass
    return run.results()


# Rows that need no measuring, by the identity of their case, their dtype, variant and cache.
Known = dict[tuple[str, str, str, Cache], Row]


class _Cancelled(BaseException):
    """Not an Exception, so that nothing on its way out takes it for a variant's crash."""


@dataclass
class Sweep:
    """A sweep that is ready to run. `results` holds whatever `steps` has yielded so far."""

    op: Op
    points: list[tuple[Case, str]]
    names: list[str]
    cache: Cache
    device: torch.device
    recorded: Results | None
    emulated: bool
    known: Known = field(default_factory=dict)  # read, and added to
    limits: Limits | None = None
    cancelled: bool = False
    _found: dict[tuple[int, int], Row] = field(default_factory=dict)  # by the places of point and name

    def __len__(self) -> int:
        return len(self.points) * len(self.names)

    @property
    def rows(self) -> list[Row]:
        """In the order of the plan, whatever the order that they came in."""
        return [self._found[place] for place in sorted(self._found)]

    def cancel(self) -> None:
        """End `steps` before the next call of a variant or the reference. Any thread may call this."""
        self.cancelled = True

    def to_measure(self) -> dict[int, list[str]]:
        """For each point, by its place, the names that are not yet known there."""
        missing = {
            place: [name for name, key in self._keys(*point).items() if key not in self.known]
            for place, point in enumerate([] if self.recorded else self.points)
        }
        return {place: names for place, names in missing.items() if names}

    def steps(self) -> Iterator[Row]:
        """First the rows that need no measuring, and then the others."""
        if self.device.type == "cuda":
            try:
                self.limits = limits(self.device, cache=self.cache)
            except KernelError as error:
                warnings.warn(f"No share of the limit is shown. {error}", TimingWarning, stacklevel=2)
        to_measure = self.to_measure()
        for place, point in enumerate(self.points):
            for row in self._replay(*point):
                yield self._keep(place, row)
        with contextlib.suppress(_Cancelled):
            for place, names in to_measure.items():
                keys = self._keys(*self.points[place])
                for row in self._run(*self.points[place], names):
                    # A crash is tried again, since its cause, such as a lack of memory, may have passed.
                    if row.timings:
                        self.known[keys[row.variant]] = row
                    yield self._keep(place, row)

    def results(self) -> Results:
        baseline = next((name for name in self.names if name in self.op.variants), self.names[0])
        if self.recorded:
            stale = self.recorded.source_hash != self.op.source_hash()
            update = {"rows": self.rows, "baseline": baseline, "stale": stale}
            if self.recorded.cache != self.cache:
                update |= {"cache": self.cache, "limits": None}
            return self.recorded.model_copy(update=update)
        return Results(
            op=self.op.name,
            baseline=baseline,
            source_hash=self.op.source_hash(),
            environment=describe(self.device),
            cache=self.cache,
            emulated=self.emulated,
            budget_override=describe_override(self.op.budget),
            limits=self.limits,
            rows=self.rows,
            origin="measured now",
            stale=False,
        )

    def _row(self, case: Case, dtype: str, name: str, **found: Any) -> Row:
        role = "variant" if name in self.op.variants else "peer"
        identity = {
            "case": stored(case),
            "label": str(case.get("label", "")),
            "calls": case.get("calls"),
            "dtype": dtype,
            "variant": name,
        }
        return Row.model_validate(identity | {"role": role} | found)

    def _keep(self, place: int, row: Row) -> Row:
        self._found[place, self.names.index(row.variant)] = row
        return row

    def _keys(self, case: Case, dtype: str) -> dict[str, tuple[str, str, str, Cache]]:
        identity = self.op.identity(case)
        return {name: (identity, dtype, name, self.cache) for name in self.names}

    def _replay(self, case: Case, dtype: str) -> Iterator[Row]:
        for name, key in self._keys(case, dtype).items():
            if row := self.known.get(key):
                yield row.model_copy(
                    update={
                        "case": stored(case),
                        "label": str(case.get("label") or row.label),
                        "calls": case.get("calls"),
                    }
                )
            elif self.recorded:
                yield self._row(case, dtype, name, status="not recorded", message="Measuring it needs a GPU.")

    def _run(self, case: Case, dtype: str, names: Sequence[str]) -> Iterator[Row]:
        op, failure = self.op, ""
        try:
            with self._isolated():
                args = self._cancellable(op.make)(case, dtype, self.device)
                _require_dtype(args, dtype)
                judge = Judge(self._cancellable(op.reference), args, op.inplace, op.budget)
                work = traffic(op, args) if self.limits else {}
        except Exception as error:
            failure = (
                f"The inputs, or the reference (which is also run in float64), failed. {_explain(error)}"
            )
        if failure:
            yield from (self._row(case, dtype, name, status="crashed", message=failure) for name in names)
            return
        limit_us = {phase: self.limits.floor_us(each, dtype) for phase, each in work.items() if self.limits}
        for name in names:
            with self._isolated():
                found = self._examine(name, args, judge)
            yield self._row(case, dtype, name, limit_us=limit_us, traffic=work, **found)

    def _cancellable(self, fn: Function) -> Function:
        """A row calls its function dozens of times, which is too long to wait for when that is slow."""

        @functools.wraps(fn, updated=())
        def unless_cancelled(*args: Any, **keys: Any) -> Any:
            if self.cancelled:
                raise _Cancelled
            return fn(*args, **keys)

        return unless_cancelled

    def _examine(self, name: str, args: Sequence[Any], judge: Judge) -> dict[str, Any]:
        fn = self._cancellable(self.op.functions[name])
        found: dict[str, Any] = {}
        try:
            # A peer's calling convention is not ours to judge, and trying it would recompile torch.compile.
            check = judge.check(fn, conventions=name in self.op.variants)
            found = {"status": "ok" if check else "wrong", "error_over_budget": check.worst}
            found["errors"] = dict(zip(check.df.tensor, check.df.error, strict=True))
            found["message"] = " ".join(check.failures + check.warnings)
            if not self.emulated:
                found["timings"] = time_passes(fn, args, self.op, self.cache, self.device)
        except NoGPUError:
            return {
                "status": "skipped",
                "message": "It runs a CUDA kernel, which needs a GPU or pk.emulate().",
            }
        except Exception as error:
            if found.get("status") != "wrong":
                found |= {"status": "crashed", "message": _explain(error)}
        return found

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """The same random numbers for every step, with the caller's left alone. Never held across a yield."""
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with recording(), seeded(self.device, 0), on_device, warnings.catch_warnings():
            warnings.simplefilter("ignore", TimingWarning)  # the rows carry these
            yield


def plan(
    op: Op,
    cases: Sequence[Case] | None = None,
    *,
    dtypes: Sequence[torch.dtype | str] | None = None,
    variants: Sequence[str] | None = None,
    cache: Cache = "cold",
    device: torch.device | str | None = None,
    known: Known | None = None,
) -> Sweep:
    """Validate a request for `sweep`, before anything runs. Sweeps that share `known` measure no row twice."""
    if not isinstance(op, Op):
        raise TypeError(f"A sweep takes a pk.Op, not a {type(op).__name__}.")
    require_cache(cache)
    emulated = emulating()
    if variants is None:
        variants = list(op.variants if emulated else op.functions)
    names = list(dict.fromkeys([variants] if isinstance(variants, str) else variants))
    if not names or any(name not in op.functions for name in names):
        raise ValueError(f"variants={names} must be some of {op.name}'s: {', '.join(op.functions)}.")
    if cases is None:
        cases = (emulated and op.small_cases) or op.cases
    points = op.points(cases, dtypes)
    place = default_device("cpu" if emulated else device)
    recorded = None
    if op.recorded and not (device or emulated or place.type == "cuda"):
        path = op.recording(cache)
        recorded = load(path if path and path.exists() else op.recorded)
        known = {
            (op.identity(row.case), row.dtype, row.variant, recorded.cache): row for row in recorded.rows
        }
    return Sweep(
        op, points, names, cache, place, recorded, emulated, {} if known is None or emulated else known
    )


def _require_dtype(args: Sequence[Any], dtype: str) -> None:
    """A row must not be labelled with a dtype that it did not run in."""
    found = {dtype_name(x.dtype) for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)}
    if found & set(FLOAT_DTYPES) and dtype not in found:
        raise ValueError(
            f"inputs was asked for {dtype}, but made only {', '.join(sorted(found))}. "
            "Use its dtype argument, or set the Op's dtypes."
        )


def _explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
