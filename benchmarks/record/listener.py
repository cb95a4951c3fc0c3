"""In a notebook's kernel: keep the rows of its sweeps, and afterwards measure those that are still missing."""

import contextlib
import importlib
import os
import time
from collections.abc import Generator
from pathlib import Path

import perfkit as pk
from benchmarks.record.sweeps import ResultsFile, Sweeps, record
from perfkit import results, shipped
from perfkit.device import default_device, shipped_folder
from perfkit.results import Row
from perfkit.sweep import Sweep
from perfkit.timing.result import Cache

_SAVE_EVERY_S = 10


class Listener:
    """`others` are the other names to record. Each has its folder in data/, which this notebook leaves alone."""

    def __init__(self, name: str, data: str, others: list[str]) -> None:
        self.reuse = (
            False  # not for the notebook's own cells, which must take as long as they do for a reader
        )
        self._data, self._others = Path(data), others
        self._placeholders = Path.cwd() / ".nothing-recorded"
        self._files: dict[tuple[Path, Cache], ResultsFile] = {}
        self._devices: dict[Path, str | None] = {}
        self._notes: list[str] = []
        self._listen()
        if name in shipped.NAMES:
            found = vars(importlib.import_module(f"perfkit.ops.{name}.investigation"))
            self._file(found["OP"], "cold", found.get("FURTHER", ()))
            self._file(found["OP"], "warm", found.get("WARM", ()))
            for each in found.values():
                if isinstance(each, pk.Op):
                    self._file(each, "cold")

    def finish(self) -> None:
        """Complete each file, and raise an error if any falls short."""
        for each in list(self._files.values()):
            self._file(each.op, "cold")
            self._file(each.op, "warm")
        faults = []
        for (name, _), file in self._files.items():
            try:
                if file.sweeps:
                    record(file.op, file.sweeps, file.cache, self._devices.get(name))
                if left_over := file.left_over():
                    record(file.op, left_over, file.cache, self._devices.get(name))
            except Exception as error:  # the other files can still be completed
                faults.append(f"{file.name}: {error!r}")
            if path := file.save():
                print(f"Saved {len(file.rows)} rows in {path}.")
            faults += [f"{file.name}: {fault}" for fault in file.faults()[:10]]
        for note in dict.fromkeys(self._notes):
            print(note)
        if faults:
            raise RuntimeError("\n".join(faults))

    def _listen(self) -> None:
        """Every sweep goes through `Sweep.steps`, whether a cell, a story or the explorer asks for it."""
        steps, if_any = Sweep.steps, results.recording_if_any

        def heard(sweep: Sweep) -> Generator[Row, None, None]:
            with contextlib.closing(steps(sweep)) as rows:
                yield from self._kept(sweep, rows)

        def traceable(path: str | os.PathLike[str]) -> Path:
            """The stand-in for a file that is not there yet, at a path that still says which file that is."""
            found, name = if_any(path), self._name(path)
            return pk.load(found).save(self._placeholders / name) if name and found != Path(path) else found

        Sweep.steps = heard  # type: ignore[method-assign, assignment]
        results.recording_if_any = results.file.recording_if_any = traceable

    def _kept(self, sweep: Sweep, rows: Generator[Row, None, None]) -> Generator[Row, None, None]:
        here = not sweep.emulated and sweep.device.type == default_device().type
        if not (here and (file := self._file(sweep.op, sweep.cache))):
            yield from rows
            return
        if sweep.recorded is None and (name := self._name(sweep.op.recorded)):
            self._devices[name] = str(sweep.device)
            if self.reuse:
                sweep.known |= {key: row for key, row in file.rows.items() if row.timings}
        before, saved_at = dict(file.rows), time.monotonic()
        try:
            for row in rows:
                yield row
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    file.add(sweep.results())
                    file.save()
                    saved_at = time.monotonic()
        finally:
            file.add(sweep.results())
            if file.rows != before:
                file.save()

    def _file(self, op: pk.Op, cache: Cache, further: Sweeps = ()) -> ResultsFile | None:
        """Where the rows of `op` go, if they are this notebook's to record."""
        name, path = self._name(op.recorded), self._name(op.recording(cache))
        if op.recorded and not name:
            self._notes.append(f"{op.name} is not recorded, since {op.recorded} is outside data/.")
        if not (name and path) or name.parts[0] in self._others:
            return None
        first = next((file.op for key, file in self._files.items() if key[0] == name), op)
        if first is not op and (first.name, first.source_hash()) != (op.name, op.source_hash()):
            self._notes.append(
                f"A second Op, {op.name}, is not recorded in {name}. Give it a file of its own."
            )
            return None
        if (name, cache) not in self._files:
            own: Sweeps = [(first.cases, None)] if cache == "cold" else []
            self._files[name, cache] = ResultsFile(first, cache, [*own, *further], self._data, path)
        return self._files[name, cache]

    def _name(self, path: str | os.PathLike[str] | None) -> Path | None:
        """`path` within data/."""
        for folder in (shipped_folder("data"), self._placeholders):
            if path and Path(path).resolve().is_relative_to(folder.resolve()):
                return Path(path).resolve().relative_to(folder.resolve())
        return None
