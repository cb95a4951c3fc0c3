"""The one sweep engine: a generator of rows. The blocking call, the widgets and the CLI only drive it."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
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
from perfkit.results import Results, Row
from perfkit.results.recording import sweep_listeners
from perfkit.results.rows import RowKey
from perfkit.sweep import checkpoint, faults, no_gpu
from perfkit.sweep.commit import commit_of
from perfkit.sweep.job import Cancelled, Job
from perfkit.sweep.outcome import Outcome, unchecked
from perfkit.sweep.runner import Machine, Runner
from perfkit.sweep.workers.executor import Task, run_on_executor
from perfkit.sweep.workers.process import IsolatedRunner
from perfkit.timing import TimingWarning
from perfkit.timing.result import Cache

Known = dict[tuple[RowKey, str], Row]  # rows that need no measuring, each under its variant's fingerprint
Retakes = Callable[[Sequence[Row]], Sequence[Row]]  # takes all rows, and returns those to measure once more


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
    too_large: set[int] = field(default_factory=set)  # the indices of points that the emulator is not given
    # With this, rows are only screened at first. It is asked until it returns none.
    retakes: Retakes | None = None
    # Checks the variants that `recorded` lacks in the emulator, on one case for each dtype.
    unrecorded: "Sweep | None" = None
    _rows: dict[tuple[int, int], Row] = field(default_factory=dict)  # by the indices of point and name
    _machines: dict[str, tuple[Environment, Limits | None]] = field(default_factory=dict)
    _stopped_by_gpu_fault: bool = False
    _machines_in_checkpoint: int | None = None  # how many the checkpoint's heading knows of

    def __post_init__(self) -> None:
        # Taken now, before a file can be edited.
        self._code_hashes = exact = self.op.code_hashes()
        if self.recorded is None:
            exact = self.op.code_hashes(portable=False)
        settings = self.job.settings.fingerprint()
        if not (self.job.check and self.job.timed):  # half of the work must not stand in for all of it
            settings = digest(settings, self.job.check, self.job.timed)
        if self.retakes:
            settings = digest(settings, "screened")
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
        """Return the finished rows in the order of the plan, whatever order they came in."""
        return [self._rows[index] for index in sorted(self._rows)]

    @property
    def fingerprint(self) -> str:
        """Return a hash of the code and the settings, which must be the same to resume."""
        return digest(sorted(self._fingerprints.items()))

    def cancel(self) -> None:
        """End `steps` before the next call of a variant or the reference. Any thread may call this."""
        self.job.cancelled = True
        if self.unrecorded:
            self.unrecorded.cancel()

    def to_measure(self) -> dict[int, list[str]]:
        """Return the variants that must still be measured, by the index of their point."""
        missing = {
            index: [name for name, key in self._keys(index).items() if not self._reusable(key)]
            for index in range(len(self.points) if self.recorded is None else 0)
            if index not in self.too_large
        }
        return {index: names for index, names in missing.items() if names}

    def at_hand(self) -> int:
        """Return how many rows `steps` yields before it has to run anything."""
        waiting = sum(map(len, self.to_measure().values()))
        if self.unrecorded and self.unrecorded.to_measure():
            waiting += len(self.points) * len(self.unrecorded.names)
        return len(self) - waiting

    def keep_in(self, path: Path) -> None:
        """Write each row to `path` as it is finished, and measure none that is already there."""
        if path.exists():
            self._resume_from(path)
        self.checkpoint = path

    def steps(self) -> Generator[Row, None, None]:
        """Yield the rows that need no measuring, and then measure the others."""
        try:
            yield from self._steps()
        finally:
            for listener in sweep_listeners if self.job.check and self.job.timed else ():
                listener(self.op, self.results())

    def _steps(self) -> Iterator[Row]:
        to_measure = self.to_measure()
        for index in range(len(self.points)):
            for row in self._replay(index):
                yield self._keep(index, row)
        for row in self.unrecorded.steps() if self.unrecorded else ():
            for index, (case, dtype) in enumerate(self.points):
                if dtype == row.dtype:
                    yield self._keep(index, row.in_place_of(case))
        if self.recorded is not None:
            return
        # Only the rows that are measured now get it. A search for hard inputs saves none of its many sweeps.
        commit = commit_of(self.op) if self.job.timed and (to_measure or self.retakes) else {}
        measured = (
            self._measure_on_executor(self.executor, to_measure)
            if self.executor
            else self._measure(to_measure)
        )
        with contextlib.suppress(Cancelled), contextlib.closing(measured):
            for index, name, outcome in measured:
                case, dtype = self.points[index]
                row = self._row(case, dtype, name, **(outcome | commit))
                if earlier := self._rows.get((index, self.names.index(name))):
                    row, self._machines_in_checkpoint = row.after(earlier), None  # the file is written anew
                self._keep(index, row)
                if self._is_final(row):
                    self.known[self._keys(index)[name]] = row
                self._save(row)
                yield row
        if self.checkpoint and len(self._rows) == len(self):
            self.results().save(self.checkpoint)

    def results(self) -> Results:
        baseline = next((name for name in self.names if name in self.op.variants), self.names[0])
        unfinished = self._stopped_by_gpu_fault or len(self._rows) < len(self) or bool(self._to_retake())
        notes = [*self.notes, *self._peers_left_out()]
        if self.recorded is not None:
            update = {"rows": self.rows, "baseline": baseline, "unfinished": unfinished}
            update |= {"checked": self.recorded.checked and self.job.check}
            return self.recorded.model_copy(update=update | {"notes": [*self.recorded.notes, *notes]})
        machines = list(self._machines.values()) or [(describe(self.device), None)]
        return Results(
            op=self.op.name,
            baseline=baseline,
            source_hash=self.op.variants_hash(self._code_hashes),
            fingerprint=self.fingerprint,
            environment=machines[0][0],
            environments=[environment for environment, _ in machines] if len(machines) > 1 else [],
            cache=self.cache,
            emulated=self.emulated,
            budget_override=describe_override(self.op.budget),
            declared=list(self.op.contract.describe()),
            checked=self.job.check,
            limits=machines[0][1] if len({environment.gpu for environment, _ in machines}) == 1 else None,
            rows=self.rows,
            unfinished=unfinished,
            origin="measured now",
            notes=notes,
        )

    def _to_retake(self) -> dict[int, list[str]]:
        chosen: dict[int, list[str]] = {}
        if self.retakes and self.recorded is None:
            indices = {id(row): index for (index, _), row in self._rows.items()}
            for row in self.retakes(self.rows):
                chosen.setdefault(indices[id(row)], []).append(row.variant)
        return chosen

    def _peers_left_out(self) -> Iterator[str]:
        """Name each peer that was not swept, since the best peer is only the best of those that were."""
        peers = [name for name in self.op.functions if name not in self.op.variants]
        swept = [name for name in peers if name in self.names]
        for name in peers if swept and self.job.timed and not self.emulated else ():
            if name in swept:
                continue
            wins = 0
            for identity, dtype in self._identities:
                rows = {peer: self.known.get(self._key(identity, dtype, peer)) for peer in (*swept, name)}
                times = {peer: row.total_us for peer, row in rows.items() if row and row.timings}
                wins += min(times, key=times.__getitem__, default=None) == name
            where = f" on {wins:,} of {len(self.points):,} cases" if len(self.points) > 1 else ""
            yield f"The peer {name} is left out" + (
                f", and is faster than the peers shown{where}." if wins else "."
            )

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
        planned = {key for index in range(len(self.points)) for key in self._keys(index).values()}
        reason = checkpoint.difference(saved, self.results(), same_gpu=self.executor is None)
        if not reason and rows.keys() - planned:
            reason = "it has rows that this sweep lacks, which would be lost"
        if reason:
            raise ValueError(f"Cannot resume from {path}: {reason}. Move it away, or name another file.")
        self.known |= {key: row for key, row in rows.items() if self._is_final(row)}
        # A case that is not whole is done again, since all of it must come from one worker.
        if self.executor:
            begun = {self._identities[index][0] for index in self.to_measure()}
            self.known = {key: row for key, row in self.known.items() if key[0].case not in begun}
        for environment in (saved.environments or [saved.environment]) if self.known else []:
            self._add_machine(Machine(environment, limits=saved.limits))

    def _measure(self, to_measure: dict[int, list[str]]) -> Generator[tuple[int, str, Outcome], None, None]:
        screen = bool(self.retakes and to_measure)
        to_measure = to_measure or self._to_retake()
        if not to_measure and self._machines:
            return
        runner = (
            Runner(self.job, self.device, self.job.raise_if_cancelled)
            if self.job.timeout_s is None
            else IsolatedRunner(self.job, self.device)
        )
        where = self._add_machine(runner.machine)
        try:
            while to_measure:
                left = dict.fromkeys((index, name) for index, names in to_measure.items() for name in names)
                for index, names in to_measure.items():
                    for name, outcome in runner.run_case(*self.points[index], names, screen):
                        del left[index, name]
                        yield index, name, outcome | where
                to_measure, screen = self._to_retake(), False
        except faults.StickyCudaError as error:
            self._stopped_by_gpu_fault = True
            warnings.warn(f"{error} {faults.RESTART_ADVICE}", RuntimeWarning, stacklevel=2)
            message = f"It was not run. {error} Use isolate=True."
            skipped = {"status": "skipped", "cause": "gpu fault", "message": message}
            yield from ((index, name, skipped) for index, name in left)

    def _measure_on_executor(
        self, executor: Executor, to_measure: dict[int, list[str]]
    ) -> Generator[tuple[int, str, Outcome], None, None]:
        # A task has all dtypes of a case, since reports compare those too.
        tasks: dict[str, Task] = defaultdict(list)
        for index, names in to_measure.items():
            case, dtype = self.points[index]
            tasks[self.op.identity(case)].append((index, case, dtype, names))
        for machine, run_case in run_on_executor(executor, self.job, list(tasks.values())):
            where = self._add_machine(machine) if machine else {}
            yield from ((index, name, outcome | where) for index, name, outcome in run_case)

    def _add_machine(self, machine: Machine) -> Outcome:
        """Note a machine that rows come from, and return the fields that they get from it."""
        if machine.notice:
            warnings.warn(machine.notice, TimingWarning, stacklevel=2)
        self._machines.setdefault(
            machine.environment.model_dump_json(exclude={"date"}), (machine.environment, machine.limits)
        )
        return {"gpu": machine.environment.gpu, "gpu_id": machine.gpu_id}

    def _save(self, row: Row) -> None:
        if self.checkpoint and self._machines_in_checkpoint == len(self._machines):
            checkpoint.append(self.checkpoint, row)
        elif self.checkpoint:
            checkpoint.begin(self.checkpoint, self.results())
            self._machines_in_checkpoint = len(self._machines)

    def _is_final(self, row: Row) -> bool:
        """Say whether a row may be reused. A crash is tried again, since its cause may have passed."""
        if row.status == "unchecked" and self.job.check:  # its check may fit this time
            return False
        only_checked = self.emulated or not self.job.timed
        return bool(row.timings) or (only_checked and row.status in ("ok", "wrong"))

    def _row(self, case: Case, dtype: str, name: str, **outcome: Any) -> Row:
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
        message = encodable(outcome.get("message", ""))
        return Row.model_validate(identity | outcome | {"message": message})

    def _keep(self, index: int, row: Row) -> Row:
        self._rows[index, self.names.index(row.variant)] = row
        return row

    def _key(self, identity: str, dtype: str, name: str) -> tuple[RowKey, str]:
        return RowKey(identity, dtype, name), self._fingerprints.get(name, "")

    def _keys(self, index: int) -> dict[str, tuple[RowKey, str]]:
        return {name: self._key(*self._identities[index], name) for name in self.names}

    def _keyed(self, results: Results) -> Known:
        """Index rows that are known to be of this code."""
        return {self._key(*row.key(self.op.defaults)): row for row in results.rows}

    def _reusable(self, key: tuple[RowKey, str]) -> Row | None:
        """Return the known row, unless it lacks an explanation that was asked for and can be had."""
        row = self.known.get(key)
        return None if row and self.job.explain and self.recorded is None and not row.explanations else row

    def _replay(self, index: int) -> Iterator[Row]:
        case, dtype = self.points[index]
        absent: Outcome = {}
        for name, key in self._keys(index).items():
            if row := self._reusable(key):
                label = str(case.get("label") or row.label)
                role = "variant" if name in self.op.variants else "peer"
                # A recording gives no verdict, and no explanation, that was not asked for.
                if row.status == "ok" and not self.job.check:
                    row = row.model_copy(update=unchecked())
                if self.recorded is not None and not self.job.explain:
                    row = row.model_copy(update={"explanations": {}})
                yield row.model_copy(
                    update={"case": stored(case), "label": label, "calls": case.get(CALLS), "role": role}
                )
            elif self.unrecorded and name in self.unrecorded.names:
                continue
            elif self.recorded is not None:
                absent = absent or no_gpu.unrecorded(self.op, case, dtype)
                yield self._row(case, dtype, name, **absent)
            elif index in self.too_large:
                yield self._row(case, dtype, name, **no_gpu.TOO_LARGE)
