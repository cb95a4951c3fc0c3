"""Runs inside a notebook: keeps the rows of its sweeps, and afterwards measures those that are still missing."""

import importlib
import os
from pathlib import Path

import torch

import perfkit as pk
from perfkit import shipped
from perfkit.plumbing.files import shipped_folder
from perfkit.results.recording import sweep_listeners
from perfkit.timing.result import Cache
from tools.record.sweeps import ResultsFile, Sweeps, record


class Listener:
    """`others` are the other names to record. Each has its folder in data/, which this notebook leaves alone."""

    def __init__(self, name: str, data: str, others: list[str]) -> None:
        self._data, self._others = Path(data), others
        self._files: dict[tuple[Path, Cache], ResultsFile] = {}
        self._devices: dict[Path, str | None] = {}
        self._notes: list[str] = []
        sweep_listeners.append(self._keep)
        if name in shipped.NAMES:
            found = vars(importlib.import_module(f"perfkit.ops.{name}.investigation"))
            self._file(found["OP"], "cold", found.get("FURTHER", ()))
            self._file(found["OP"], "warm", found.get("WARM", ()))
            for value in found.values():
                if isinstance(value, pk.Op):
                    self._file(value, "cold")

    def finish(self) -> None:
        """Complete each file, and raise an error if any falls short."""
        for file in list(self._files.values()):
            self._file(file.op, "cold")
            self._file(file.op, "warm")
        faults = []
        for (name, _), file in self._files.items():
            try:
                if missing := file.missing():
                    record(file.op, missing, file.cache, self._devices.get(name))
            except Exception as error:  # the other files can still be completed
                faults.append(f"{file.name}: {error!r}")
            if path := file.save():
                print(f"Saved {len(file.rows)} rows in {path}.")
            faults += [f"{file.name}: {fault}" for fault in file.faults()[:10]]
        for note in dict.fromkeys(self._notes):
            print(note)
        if faults:
            raise RuntimeError("\n".join(faults))

    def _keep(self, op: pk.Op, results: pk.Results) -> None:
        ran_on_cpu = torch.cuda.is_available() and not results.environment.gpu
        if results.emulated or ran_on_cpu or not results.rows or not (file := self._file(op, results.cache)):
            return
        if results.origin == "measured now" and (name := _path_in_data(op.recorded)):
            self._devices[name] = "cuda" if results.environment.gpu else "cpu"
        file.add(results)
        file.save()

    def _file(self, op: pk.Op, cache: Cache, further: Sweeps = ()) -> ResultsFile | None:
        """Return the file for the rows of `op`, or None if this notebook does not record them."""
        name, path = _path_in_data(op.recorded), _path_in_data(op.recording(cache))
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


def _path_in_data(path: str | os.PathLike[str] | None) -> Path | None:
    """Return `path` relative to data/, or None if it is outside."""
    folder = shipped_folder("data").resolve()
    inside = path and Path(path).resolve().is_relative_to(folder)
    return Path(path).resolve().relative_to(folder) if path and inside else None
