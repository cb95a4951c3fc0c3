"""One variant on one case in one dtype, and the tables made of such rows."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import pandas as pd
from pydantic import BaseModel, Field

from perfkit.cases import describe, stored
from perfkit.cases.case import Case, identity
from perfkit.device import Traffic
from perfkit.device.limits import beats_limit
from perfkit.explain import Explanation
from perfkit.plumbing.words import clipped
from perfkit.timing import Timing

POINT = ["case", "dtype"]
COMPLETED = ("ok", "wrong", "unchecked")  # the statuses of a function that ran to its end
NOT_COMPILED = "does not compile"  # what is shown in place of "crashed" for a compile error
FAILED = ("wrong", "crashed", NOT_COMPILED)  # the failures among the statuses that are shown
# A table has each of these only if some row has a value for it.
_OPTIONAL_COLUMNS = ("calls", "caveat", "compile_error")
_COLUMNS = [*POINT, "label", "variant", "role", "status", "phase", "device_us", "wall_us", "host_us", "noise"]
_COLUMNS += ["peak_bytes", "method", "limit_us", "error_over_budget", "message", "gpu", "gpu_id"]
_COLUMNS += ["moved_bytes", "flops", "no_limit"]
_TIMES = ["device_us", "wall_us", "host_us"]
_NUMBERS = [*_TIMES, "noise", "peak_bytes", "limit_us", "error_over_budget", "moved_bytes", "flops"]

# Why a row is not "ok", or why it proves nothing. With the first three, no variant was reached.
Cause = Literal[
    "setup",
    "too large",
    "not loaded",
    "exception",
    "compile error",
    "out of memory",
    "gpu fault",
    "hang",
    "process died",
    "executor",
    "needs gpu",
    "nothing tested",
    "wrong after timing",
]


class RowKey(NamedTuple):
    """What tells the rows of a sweep apart."""

    case: str  # its `identity`
    dtype: str
    variant: str

    @property
    def point(self) -> tuple[str, str]:
        """The same for every variant on one case in one dtype."""
        return self.case, self.dtype


class Row(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    case: dict[str, Any]
    label: str = ""
    calls: int | None = Field(default=None, ge=1)  # how often a model calls this case
    dtype: str
    variant: str
    role: Literal["variant", "peer"]
    status: Literal["ok", "wrong", "unchecked", "crashed", "skipped", "not recorded"]
    cause: Cause | None = None
    message: str = ""
    checked_case: dict[str, Any] | None = None  # a smaller case, checked since this one's check did not fit
    weaker: str | None = None  # why the verdict is weaker than one against float64
    code_hash: str | None = None  # of this variant, and of the inputs and the reference that it was held to
    # Of the repository that holds the Op's code. It is kept by row, since a resumed sweep may span several.
    commit: str | None = Field(default=None, pattern=r"^[0-9a-f]{40,64}$")
    dirty: bool | None = None  # whether that repository had uncommitted changes
    gpu: str | None = None
    gpu_id: str | None = None  # tells two cards of one model apart
    error_over_budget: float | None = None
    errors: dict[str, float] = {}  # relative L2 error against float64, for each output and gradient
    timings: dict[str, Timing] = {}  # "forward", and "backward" where there are gradients
    limit_us: dict[str, float] = {}  # likewise
    traffic: dict[str, Traffic] = {}  # likewise: the bytes and FLOPs behind that limit
    limit_notes: list[str] = []  # sentences on where that count is a guess
    screened: bool = False  # it was only checked in one call and timed briefly, as `tune` does at first
    other_timings: list[dict[str, Timing]] = []  # of several measurements, `timings` is the median one
    explanations: dict[str, Explanation] = {}  # by phase, if the sweep was asked for them
    unexplained: str | None = None  # the error that kept it from having any

    def key(self, defaults: Case | None = None) -> RowKey:
        """Return the row's key. With an Op's `defaults`, a case that spells one out equals a case that omits it."""
        return RowKey(identity({**(defaults or {}), **self.case}), self.dtype, self.variant)

    @property
    def fails(self) -> bool:
        """Whether it is a variant that was wrong or crashed. Peers do not count."""
        return self.role == "variant" and self.status in ("wrong", "crashed")

    @property
    def lacked_memory(self) -> bool:
        """Whether it was left out for lack of memory, which is no evidence for or against it."""
        return (self.status, self.cause) == ("skipped", "out of memory")

    @property
    def compile_error(self) -> str:
        """The compiler's line on the first error, or "" unless a kernel did not compile."""
        return self.message.partition("\n")[0] if self.cause == "compile error" else ""

    @property
    def shown_status(self) -> str:
        """The status as a reader is told it, which sets a compile error apart from a crash."""
        return NOT_COMPILED if self.compile_error else self.status

    @property
    def failure(self) -> str:
        """What follows the variant's name in a sentence on a row that `fails`, such as "is wrong"."""
        return "is wrong" if self.status == "wrong" else self.shown_status

    @property
    def caveat(self) -> str:
        """A few words to show beside the status, if the check proves less than usual."""
        caveats = {
            "partial check": self.checked_case is not None,
            "weaker check": self.weaker,
            "dropped early": self.screened,
        }
        return ", ".join(words for words, holds in caveats.items() if holds)

    @property
    def total_us(self) -> float:
        """Forward plus backward, or NaN if it was not timed."""
        return summed_us(self.timings) if self.timings else math.nan

    @property
    def beaten_phases(self) -> list[str]:
        """The passes in which it was right, and faster than the limit by more than noise."""
        limited = [phase for phase in self.timings if phase in self.limit_us and self.status == "ok"]
        return [phase for phase in limited if _beats(self.timings[phase], self.limit_us[phase])]

    @property
    def measurements(self) -> list[dict[str, Timing]]:
        """The timings from each time that it was measured in full."""
        return [self.timings, *self.other_timings] if self.timings and not self.screened else []

    def in_place_of(self, case: Case) -> "Row":
        """Return this row from the emulator as the verdict for a recorded `case`, which it may only stand in for."""
        is_own = identity(case) == identity(self.case)
        where = "It ran in the emulator" if is_own else f"It ran in the emulator on {describe(self.case)}"
        ran = self.status != "skipped" and not self.compile_error
        update = {
            "case": stored(case),
            "label": str(case.get("label", "")),
            "checked_case": self.case if ran and not is_own else None,
            "cause": self.cause or "needs gpu",
            "message": f"{self.message} {where}, and timing it needs a GPU.".strip() if ran else self.message,
            "explanations": {},
        }
        return self.model_copy(update=update)

    def after(self, earlier: "Row") -> "Row":
        """Return this row as a further measurement of `earlier`, with the median one's timings."""
        if not self.measurements:
            return self
        taken = sorted([*earlier.measurements, *self.measurements], key=summed_us)
        median = taken.pop(len(taken) // 2)
        update: dict[str, Any] = {"timings": median, "other_timings": taken}
        if earlier.measurements and (earlier.commit, earlier.dirty) != (self.commit, self.dirty):
            update |= {"commit": None, "dirty": None}
        return self.model_copy(update=update)

    @property
    def tested(self) -> bool:
        """Whether it ran, and its result is evidence for or against it."""
        return self.status in ("ok", "wrong", "crashed") and self.cause != "nothing tested"


def _beats(timing: Timing, limit_us: float) -> bool:
    us = timing.device_us
    return beats_limit(us, limit_us) and limit_us - us > timing.noise * us


def summed_us(timings: dict[str, Timing]) -> float:
    return sum(timing.device_us for timing in timings.values())


def last_variant(rows: Sequence[Row]) -> str:
    """Return the last variant in the Op's order, or the last peer where there is no variant. There must be a row.

    A recording need not hold each variant on each case, so the one that appears last may be from the middle.
    """
    ours = [row for row in rows if row.role == "variant"] or rows
    by_point = defaultdict(list)
    for row in ours:
        by_point[row.key().point].append(row.variant)
    followed = {name for names in by_point.values() for name in names[:-1]}
    names = list(dict.fromkeys(row.variant for row in ours))
    return ([name for name in names if name not in followed] or names)[-1]


def commit_words(rows: Sequence[Row]) -> str:
    """Name the commits that the rows were measured at, as in "0123456789ab (dirty)". It is empty if none has one."""
    names = dict.fromkeys(
        f"{row.commit[:12]}{' (dirty)' if row.dirty else ''}" if row.commit else ""
        for row in rows
        if row.commit or (row.status in COMPLETED and row.cause != "needs gpu")
    )
    known = " and ".join(filter(None, names))
    return f"{known} (unknown for some rows)" if known and "" in names else known


def long_table(rows: Sequence[Row], baseline: str) -> pd.DataFrame:
    """Return a line for each row and phase, with its speed-ups and its share of the limit."""
    columns = _COLUMNS + [name for name in _OPTIONAL_COLUMNS if any(getattr(row, name) for row in rows)]
    beaten = beaten_limits(rows)
    lines = [line for row in rows for line in _lines(row, beaten.get(row.key().point, ()) if beaten else ())]
    table = pd.DataFrame(lines, columns=columns)
    table = table.astype(dict.fromkeys(_NUMBERS, float))
    groups = [table[column] for column in (*POINT, "phase")]

    def best_us(chosen: pd.Series) -> pd.Series:
        return table.device_us.where(chosen).groupby(groups).transform("min")

    # A wrong or unchecked variant is credited with nothing. A wrong peer is still the one to beat.
    credited_us = table.device_us.where((table.status == "ok") & (table.device_us > 0))
    table["speedup"] = best_us(table.variant == baseline) / credited_us
    table["vs_best_peer"] = best_us(table.role == "peer") / credited_us
    table["share_of_limit"] = table.limit_us / credited_us
    return with_rates(table, table.device_us)


def with_rates(table: pd.DataFrame, us: pd.Series) -> pd.DataFrame:
    """Add GB/s and TFLOP/s of the least work. A wrong variant may not have done that work, and gets none."""
    us = us.where(table.status.isin(["ok", "unchecked"]) & (us > 0))
    return table.assign(
        gb_per_s=table.moved_bytes.where(table.moved_bytes > 0) / us / 1e3,
        tflop_per_s=table.flops.where(table.flops > 0) / us / 1e6,
    )


def beaten_limits(rows: Sequence[Row]) -> dict[tuple[str, str], set[str]]:
    """Return the phases of each point whose limit a right variant or peer beat. Such a limit holds for no row."""
    beaten = defaultdict(set)
    for row in rows:
        for phase in row.beaten_phases:
            beaten[row.key().point].add(phase)
    return dict(beaten)


def with_shown_statuses(lines: pd.DataFrame) -> pd.DataFrame:
    """Return `lines` with each status as `Row.shown_status` has it, for a table or a figure to show."""
    if "compile_error" not in lines:
        return lines
    return lines.assign(status=lines.status.where(lines.compile_error.fillna("") == "", NOT_COMPILED))


def status_labels(lines: pd.DataFrame) -> pd.Series:
    """Return each line's shown status with its caveat, as in "ok (partial check)"."""
    statuses = with_shown_statuses(lines).status
    if "caveat" not in lines:
        return statuses
    return statuses.where(lines.caveat.fillna("") == "", statuses + " (" + lines.caveat + ")")


def compiler_line(rows: Iterable[Row]) -> str:
    """Return the compiler's line for the first row that does not compile, short enough for a title, or ""."""
    return next((clipped(row.compile_error, 160) for row in rows if row.compile_error), "")


def kernel_table(rows: Sequence[Row]) -> pd.DataFrame:
    """Return a line for each kernel, copy and memset."""
    lines = [
        (
            describe(row.case),
            row.dtype,
            row.variant,
            phase,
            kernel.short_name,
            kernel.kind,
            kernel.calls,
            kernel.device_us,
        )
        for row in rows
        for phase, timing in row.timings.items()
        for kernel in timing.kernels
    ]
    return pd.DataFrame(lines, columns=[*POINT, "variant", "phase", "name", "kind", "calls", "device_us"])


def _lines(row: Row, beaten: Collection[str]) -> Iterator[dict[str, Any]]:
    shared = row.model_dump(
        exclude={"timings", "other_timings", "limit_us", "errors", "traffic", "explanations"}
    )
    shared |= {"case": describe(row.case), "caveat": row.caveat, "compile_error": row.compile_error}
    for phase, timing in row.timings.items():
        measured = {name: getattr(timing, name) for name in (*_TIMES, "noise", "peak_bytes", "method")}
        yield shared | measured | {"phase": phase} | _limit(row, [phase], beaten)
    total = _total(row) | _limit(row, list(row.timings), beaten) if row.timings else {"no_limit": ""}
    yield shared | total | {"phase": "total"}


def _limit(row: Row, phases: Sequence[str], beaten: Collection[str]) -> dict[str, Any]:
    """Return the limit of these passes and the work behind it, or in `no_limit` why there is none to show."""
    if any(phase in beaten for phase in phases):
        return {"no_limit": "beaten"}
    work = [row.traffic[phase] for phase in phases if phase in row.traffic]
    limits_us = [row.limit_us[phase] for phase in phases if phase in row.limit_us]
    return {
        "moved_bytes": sum(counts.read_bytes + counts.written_bytes for counts in work) if work else None,
        "flops": sum(counts.flops for counts in work) if work else None,
        "limit_us": sum(limits_us) or None,
        "no_limit": "" if any(limits_us) else "zero" if limits_us else "unknown",
    }


def _total(row: Row) -> dict[str, Any]:
    timings = row.timings.values()
    times = {name: sum(getattr(timing, name) for timing in timings) for name in _TIMES}
    noise_us = math.hypot(*(timing.noise * timing.device_us for timing in timings))
    peaks = [timing.peak_bytes for timing in timings if timing.peak_bytes is not None]
    return times | {
        "noise": noise_us / (times["device_us"] or 1),
        "peak_bytes": max(peaks, default=None),
        "method": " and ".join(dict.fromkeys(timing.method for timing in timings)),
    }
