"""The one sweep engine: a generator of rows. The blocking call, the widgets and the CLI only drive it."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from perfkit.cases import Case, stored
from perfkit.cases.case import CALLS, encodable
from perfkit.checking.override import describe_override
from perfkit.device import Environment, Limits, describe
from perfkit.fingerprint import digest
from perfkit.op import Op
from perfkit.plumbing.files import unused_old_name
from perfkit.plumbing.words import plural
from perfkit.results import Results, Row
from perfkit.results.recording import sweep_listeners
from perfkit.results.rows import RowKey
from perfkit.sweep import checkpoint, faults, no_gpu
from perfkit.sweep.job import Cancelled, Job
from perfkit.sweep.runner import Examiner, Found, Site
from perfkit.sweep.workers.executor import Task, spread
from perfkit.sweep.workers.process import Isolated
from perfkit.timing import TimingWarning
from perfkit.timing.result import Cache

Known = dict[tuple[RowKey, str], Row]  # rows that need no measuring, each under its variant's fingerprint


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
    notes: list[str] = field(default_factory=list)
    too_large: set[int] = field(default_factory=set)  # the places of points that the emulator is not given
    _found: dict[tuple[int, int], Row] = field(default_factory=dict)  # by the places of point and name
    _sites: dict[str, tuple[Environment, Limits | None]] = field(default_factory=dict)
    _spoiled: bool = False
    _saved_sites: int | None = None  # how many the checkpoint's heading knows of

    def __post_init__(self) -> None:
        # Taken now, before a file can be edited.
        self._code_hashes = exact = self.op.code_hashes()
        if self.recorded is None:
            exact = self.op.code_hashes(portable=False)
        settings = self.job.settings.fingerprint()
        self._fingerprints = {name: digest(code, settings, self.cache) for name, code in exact.items()}
        self._identities = [(self.op.identity(case), dtype) for case, dtype in self.points]
        if self.recorded is not None:
            self.known = self._keyed(self.recorded)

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

    @property
    def fingerprint(self) -> str:
        """Of the code and the settings, which must be the same to resume."""
        return digest(sorted(self._fingerprints.items()))

    def cancel(self) -> None:
        """End `steps` before the next call of a variant or the reference. Any thread may call this."""
        self.job.cancelled = True

    def to_measure(self) -> dict[int, list[str]]:
        """For each point, by its place, the names that are not yet known there."""
        missing = {
            place: [name for name, key in self._keys(place).items() if key not in self.known]
            for place in range(len(self.points) if self.recorded is None else 0)
            if place not in self.too_large
        }
        return {place: names for place, names in missing.items() if names}

    def keep_in(self, path: Path) -> None:
        """Write each row to `path` as it is finished, and measure none that is already there."""
        if path.exists():
            self._resume_from(path)
        self.checkpoint = path

    def steps(self) -> Generator[Row, None, None]:
        """First the rows that need no measuring, and then the others."""
        try:
            yield from self._steps()
        finally:
            for listener in sweep_listeners:
                listener(self.op, self.results())

    def _steps(self) -> Iterator[Row]:
        to_measure = self.to_measure()
        for place in range(len(self.points)):
            for row in self._replay(place):
                yield self._keep(place, row)
        if self.recorded is not None:
            return
        measured = self._spread(self.executor, to_measure) if self.executor else self._measure(to_measure)
        with contextlib.suppress(Cancelled), contextlib.closing(measured):
            for place, name, found in measured:
                row = self._keep(place, self._row(*self.points[place], name, **found))
                if self._is_final(row):
                    self.known[self._keys(place)[name]] = row
                self._save(row)
                yield row
        if self.checkpoint and len(self._found) == len(self):
            self.results().save(self.checkpoint)

    def results(self) -> Results:
        baseline = next((name for name in self.names if name in self.op.variants), self.names[0])
        unfinished = self._spoiled or len(self._found) < len(self)
        notes = [*self.notes, *self._peers_left_out()]
        if self.recorded is not None:
            update = {"rows": self.rows, "baseline": baseline, "unfinished": unfinished}
            return self.recorded.model_copy(update=update | {"notes": [*self.recorded.notes, *notes]})
        sites = list(self._sites.values()) or [(describe(self.device), None)]
        return Results(
            op=self.op.name,
            baseline=baseline,
            source_hash=self.op.variants_hash(self._code_hashes),
            fingerprint=self.fingerprint,
            environment=sites[0][0],
            environments=[environment for environment, _ in sites] if len(sites) > 1 else [],
            cache=self.cache,
            emulated=self.emulated,
            budget_override=describe_override(self.op.budget),
            limits=sites[0][1] if len({environment.gpu for environment, _ in sites}) == 1 else None,
            rows=self.rows,
            unfinished=unfinished,
            origin="measured now",
            notes=notes,
        )

    def _peers_left_out(self) -> Iterator[str]:
        """ "The best peer" is only the best of those that were swept, so the others are named."""
        peers = [name for name in self.op.functions if name not in self.op.variants]
        swept = [name for name in peers if name in self.names]
        for name in peers if swept and not self.emulated else ():
            if name in swept:
                continue
            wins = 0
            for identity, dtype in self._identities:
                rows = {peer: self.known.get(self._key(identity, dtype, peer)) for peer in (*swept, name)}
                times = {peer: row.total_us for peer, row in rows.items() if row and row.timings}
                wins += min(times, key=times.__getitem__, default=None) == name
            faster = f", and is the fastest on {wins:,} of {plural(len(self.points), 'case')}" if wins else ""
            yield f"The peer {name} is left out{faster}."

    def _resume_from(self, path: Path) -> None:
        saved = checkpoint.read(path)
        if saved.fingerprint and saved.rows and not any(row.code_hash for row in saved.rows):
            kept = path.rename(unused_old_name(path))
            warnings.warn(
                f"{path} is from an older perfkit, which could miss an edit, so its rows are measured again. "
                f"It is now {kept.name}.",
                stacklevel=4,
            )
            return
        rows = self._keyed(saved)
        planned = {key for place in range(len(self.points)) for key in self._keys(place).values()}
        reason = checkpoint.difference(saved, self.results(), same_gpu=self.executor is None)
        if not reason and rows.keys() - planned:
            reason = "it has rows that this sweep lacks, which would be lost"
        if reason:
            raise ValueError(f"Cannot resume from {path}: {reason}. Move it away, or name another file.")
        self.known |= {key: row for key, row in rows.items() if self._is_final(row)}
        # A case that is not whole is done again, since all of it must come from one worker.
        if self.executor:
            begun = {self._identities[place][0] for place in self.to_measure()}
            self.known = {key: row for key, row in self.known.items() if key[0].case not in begun}
        for environment in (saved.environments or [saved.environment]) if self.known else []:
            self._note(Site(environment, limits=saved.limits))

    def _measure(self, to_measure: dict[int, list[str]]) -> Generator[tuple[int, str, Found], None, None]:
        left = dict.fromkeys((place, name) for place, names in to_measure.items() for name in names)
        if not left and self._sites:
            return
        examiner = (
            Examiner(self.job, self.device, self.job.raise_if_cancelled)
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
            message = f"It was not run. {error} Use isolate=True."
            skipped = {"status": "skipped", "cause": "gpu fault", "message": message}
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
            "role": role,
            "code_hash": self._code_hashes[name],
        }
        # An error may quote a file name that is not UTF-8, which JSON cannot hold.
        message = encodable(found.get("message", ""))
        return Row.model_validate(identity | found | {"message": message})

    def _keep(self, place: int, row: Row) -> Row:
        self._found[place, self.names.index(row.variant)] = row
        return row

    def _key(self, identity: str, dtype: str, name: str) -> tuple[RowKey, str]:
        return RowKey(identity, dtype, name), self._fingerprints.get(name, "")

    def _keys(self, place: int) -> dict[str, tuple[RowKey, str]]:
        return {name: self._key(*self._identities[place], name) for name in self.names}

    def _keyed(self, results: Results) -> Known:
        """For rows that are known to be of this code."""
        return {self._key(*row.key(self.op.defaults)): row for row in results.rows}

    def _replay(self, place: int) -> Iterator[Row]:
        case, dtype = self.points[place]
        absent: Found = {}
        for name, key in self._keys(place).items():
            if row := self.known.get(key):
                label = str(case.get("label") or row.label)
                role = "variant" if name in self.op.variants else "peer"
                yield row.model_copy(
                    update={"case": stored(case), "label": label, "calls": case.get(CALLS), "role": role}
                )
            elif self.recorded is not None:
                absent = absent or no_gpu.unrecorded(self.op, case, dtype)
                yield self._row(case, dtype, name, **absent)
            elif place in self.too_large:
                yield self._row(case, dtype, name, **no_gpu.TOO_LARGE)
