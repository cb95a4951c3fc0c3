"""The one sweep engine: a generator of rows. The blocking call, the widgets and the CLI only drive it."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from perfkit.cases import Case, stored
from perfkit.cases.case import CALLS
from perfkit.checking.override import describe_override
from perfkit.device import Environment, Limits, describe
from perfkit.op import Op
from perfkit.results import Results, Row
from perfkit.sweep import checkpoint, faults
from perfkit.sweep.examiner import Cancelled, Examiner, Found, Site
from perfkit.sweep.fingerprint import fingerprint
from perfkit.sweep.job import Job
from perfkit.sweep.spread import Task, spread
from perfkit.sweep.worker import Isolated
from perfkit.timing import TimingWarning
from perfkit.timing.result import Cache

Key = tuple[str, str, str, Cache]  # the identity of a case, a dtype, a variant and a cache
Known = dict[Key, Row]  # rows that need no measuring


def known_rows(op: Op, results: Results) -> Known:
    return {(op.identity(row.case), row.dtype, row.variant, results.cache): row for row in results.rows}


@dataclass
class Sweep:
    """A sweep that is ready to run. `results` holds whatever `steps` has yielded so far."""

    op: Op
    points: list[tuple[Case, str]]
    names: list[str]
    device: torch.device  # with an executor, each worker has its own
    job: Job
    recorded: Results | None = None
    executor: Executor | None = None
    known: Known = field(default_factory=dict)  # read, and added to
    checkpoint: Path | None = None
    _found: dict[tuple[int, int], Row] = field(default_factory=dict)  # by the places of point and name
    _sites: dict[str, tuple[Environment, Limits | None]] = field(default_factory=dict)
    _spoiled: bool = False
    _saved_sites: int | None = None  # how many the checkpoint's heading knows of

    def __len__(self) -> int:
        return len(self.points) * len(self.names)

    @property
    def cache(self) -> Cache:
        return self.job.cache

    @property
    def emulated(self) -> bool:
        return self.job.settings.emulator is not None

    @property
    def rows(self) -> list[Row]:
        """In the order of the plan, whatever the order that they came in."""
        return [self._found[place] for place in sorted(self._found)]

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.op, self.job.settings)

    def cancel(self) -> None:
        """End `steps` before the next call of a variant or the reference. Any thread may call this."""
        self.job.cancelled = True

    def to_measure(self) -> dict[int, list[str]]:
        """For each point, by its place, the names that are not yet known there."""
        missing = {
            place: [name for name, key in self._keys(*point).items() if key not in self.known]
            for place, point in enumerate([] if self.recorded is not None else self.points)
        }
        return {place: names for place, names in missing.items() if names}

    def keep_in(self, path: Path) -> None:
        """Write each row to `path` as it is finished, and measure none that is already there."""
        if path.exists():
            self._resume_from(path)
        self.checkpoint = path

    def steps(self) -> Generator[Row, None, None]:
        """First the rows that need no measuring, and then the others."""
        to_measure, _ = self.to_measure(), self.fingerprint  # taken now, before a file can be edited
        for place, point in enumerate(self.points):
            for row in self._replay(*point):
                yield self._keep(place, row)
        if self.recorded is not None:
            return
        measured = self._spread(self.executor, to_measure) if self.executor else self._measure(to_measure)
        with contextlib.suppress(Cancelled), contextlib.closing(measured):
            for place, name, found in measured:
                row = self._keep(place, self._row(*self.points[place], name, **found))
                if self._is_final(row):
                    self.known[self._keys(*self.points[place])[name]] = row
                self._save(row)
                yield row
        if self.checkpoint and len(self._found) == len(self):
            self.results().save(self.checkpoint)

    def results(self) -> Results:
        baseline = next((name for name in self.names if name in self.op.variants), self.names[0])
        if self.recorded is not None:
            stale = self.recorded.source_hash != self.op.source_hash()
            update = {"rows": self.rows, "baseline": baseline, "stale": stale, "command": None}
            if self.recorded.cache != self.cache:
                update |= {"cache": self.cache, "limits": None}
            return self.recorded.model_copy(update=update)
        sites = list(self._sites.values()) or [(describe(self.device), None)]
        return Results(
            op=self.op.name,
            baseline=baseline,
            source_hash=self.op.source_hash(),
            fingerprint=self.fingerprint,
            environment=sites[0][0],
            environments=[environment for environment, _ in sites] if len(sites) > 1 else [],
            cache=self.cache,
            emulated=self.emulated,
            budget_override=describe_override(self.op.budget),
            limits=sites[0][1] if len({environment.gpu for environment, _ in sites}) == 1 else None,
            rows=self.rows,
            unfinished=self._spoiled or len(self._found) < len(self),
            origin="measured now",
            stale=False,
        )

    def _resume_from(self, path: Path) -> None:
        saved = checkpoint.read(path)
        rows = known_rows(self.op, saved)
        planned = {key for point in self.points for key in self._keys(*point).values()}
        reason = checkpoint.difference(saved, self.results(), same_gpu=self.executor is None)
        if not reason and rows.keys() - planned:
            reason = "it has rows that this sweep lacks, which would be lost"
        if reason:
            raise ValueError(f"Cannot resume from {path}: {reason}. Move it away, or name another file.")
        self.known |= {key: row for key, row in rows.items() if self._is_final(row)}
        # A case that is not whole is done again, since all of it must come from one worker.
        if self.executor:
            begun = {self.op.identity(self.points[place][0]) for place in self.to_measure()}
            self.known = {key: row for key, row in self.known.items() if key[0] not in begun}
        for environment in (saved.environments or [saved.environment]) if self.known else []:
            self._note(Site(environment, limits=saved.limits))

    def _measure(self, to_measure: dict[int, list[str]]) -> Generator[tuple[int, str, Found], None, None]:
        left = dict.fromkeys((place, name) for place, names in to_measure.items() for name in names)
        if not left and self._sites:
            return
        examiner = (
            Examiner(self.op, self.cache, self.device, self.job.raise_if_cancelled)
            if self.job.timeout_s is None
            else Isolated(self.job, self.device)
        )
        where = self._note(examiner.site)
        try:
            for place, names in to_measure.items():
                for name, found in examiner.findings(*self.points[place], names):
                    del left[place, name]
                    yield place, name, found | where
        except faults.SpoiledContextError as error:
            self._spoiled = True
            warnings.warn(f"{error} {faults.SPOILED}", RuntimeWarning, stacklevel=2)
            skipped = {"status": "skipped", "message": f"It was not run. {error} Use isolate=True."}
            yield from ((place, name, skipped) for place, name in left)

    def _spread(
        self, executor: Executor, to_measure: dict[int, list[str]]
    ) -> Generator[tuple[int, str, Found], None, None]:
        # A task has all dtypes of a case, since reports compare those too.
        tasks: dict[str, Task] = defaultdict(list)
        for place, names in to_measure.items():
            case, dtype = self.points[place]
            tasks[self.op.identity(case)].append((place, case, dtype, names))
        for site, findings in spread(executor, self.job, list(tasks.values())):
            where = self._note(site) if site else {}
            yield from ((place, name, found | where) for place, name, found in findings)

    def _note(self, site: Site) -> Found:
        """Count `site` among the places that rows come from, and return the fields that they get from it."""
        if site.notice:
            warnings.warn(site.notice, TimingWarning, stacklevel=2)
        self._sites.setdefault(
            site.environment.model_dump_json(exclude={"date"}), (site.environment, site.limits)
        )
        return {"gpu": site.environment.gpu, "gpu_id": site.gpu_id}

    def _save(self, row: Row) -> None:
        if self.checkpoint and self._saved_sites == len(self._sites):
            checkpoint.append(self.checkpoint, row)
        elif self.checkpoint:
            checkpoint.begin(self.checkpoint, self.results())
            self._saved_sites = len(self._sites)

    def _is_final(self, row: Row) -> bool:
        """A crash is tried again, since its cause, such as a lack of memory, may have passed."""
        return bool(row.timings) or (self.emulated and row.status in ("ok", "wrong"))

    def _row(self, case: Case, dtype: str, name: str, **found: Any) -> Row:
        role = "variant" if name in self.op.variants else "peer"
        identity = {
            "case": stored(case),
            "label": str(case.get("label", "")),
            "calls": case.get(CALLS),
            "dtype": dtype,
            "variant": name,
        }
        return Row.model_validate(identity | {"role": role} | found)

    def _keep(self, place: int, row: Row) -> Row:
        self._found[place, self.names.index(row.variant)] = row
        return row

    def _keys(self, case: Case, dtype: str) -> dict[str, Key]:
        identity = self.op.identity(case)
        return {name: (identity, dtype, name, self.cache) for name in self.names}

    def _replay(self, case: Case, dtype: str) -> Iterator[Row]:
        for name, key in self._keys(case, dtype).items():
            if row := self.known.get(key):
                yield row.model_copy(
                    update={
                        "case": stored(case),
                        "label": str(case.get("label") or row.label),
                        "calls": case.get(CALLS),
                    }
                )
            elif self.recorded is not None:
                yield self._row(case, dtype, name, status="not recorded", message="Measuring it needs a GPU.")
