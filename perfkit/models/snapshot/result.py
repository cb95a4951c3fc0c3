"""`Snapshot`: what some calls returned in one environment, and how long they took."""

import math
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd
from torch import Tensor

from perfkit.models.snapshot import file
from perfkit.models.snapshot.file import Index
from perfkit.plumbing.display import Result, Table, View

if TYPE_CHECKING:
    from perfkit.models.snapshot.changes import Changes


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot(Result):
    """Holds some calls' outputs and times. Save it in one environment, then `load` and `compare` it in another."""

    index: Index
    tensors: dict[str, Tensor]
    origin: Literal["measured now", "recorded"] = "recorded"

    @property
    def df(self) -> pd.DataFrame:
        """Return a row for each run. `ms` is the time for which a GPU was busy, or on a CPU the wall time."""
        return pd.DataFrame(
            {
                "run": name,
                "returned": run.error
                or "; ".join(f"{x.dtype} {x.shape}, strides {x.strides}" for x in run.outputs.values()),
                "ms": statistics.median(run.times.rounds_us) / 1000 if run.times else math.nan,
                "wall_ms": run.times.wall_us / 1000 if run.times else math.nan,
                "rounds": len(run.times.rounds_us) if run.times else 0,
            }
            for name, run in self.index.runs.items()
        )

    @property
    def provenance(self) -> str:
        index = self.index
        line = index.environment.provenance(self.origin, "" if index.environment.gpu else index.cpu)
        return " ".join([line, *index.notes])

    def compare(self, after: "Snapshot", *, budget: float = 1.0) -> "Changes":
        """Return what changed from this snapshot to `after`. `budget` multiplies what is allowed for rounding."""
        from perfkit.models.snapshot.changes import compare

        if not isinstance(after, Snapshot):
            raise TypeError(
                f"Compare with a Snapshot, such as Snapshot.load(folder), not a {type(after).__name__}."
            )
        if not 0 < budget < math.inf:
            raise ValueError(f"budget is a positive multiplier, not {budget!r}.")
        return compare(self, after, budget)

    def save(self, folder: str | os.PathLike[str], *, add: bool = False) -> Path:
        """Write it to `folder`, replacing any snapshot there. With `add`, that one's times stay as earlier rounds."""
        folder, index = Path(folder), self.index
        if add and (folder / file.INDEX).exists():
            index = _with_rounds_of(file.read(folder)[0], index, folder)
        file.write(folder, index, self.tensors)
        return folder

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Snapshot":
        return Snapshot(*file.read(Path(folder)))

    def _view(self) -> View:
        headline = f"Snapshot of {self.index.label}."
        if failed := sum(bool(run.error) for run in self.index.runs.values()):
            headline += f" {failed} of its runs raised an error."
        return View(headline, body=[Table(self.df)], provenance=[self.provenance])


def _with_rounds_of(earlier: Index, index: Index, folder: Path) -> Index:
    def facts(side: Index) -> dict[str, object]:
        runs = {name: (run.inputs, run.times and run.times.method) for name, run in side.runs.items()}
        return {
            "versions": side.environment.versions,
            "hardware": (side.environment.gpu, side.cpu),
            "runs": runs,
        }

    if other := [name for name, fact in facts(index).items() if facts(earlier)[name] != fact]:
        raise ValueError(f"The snapshot in {folder} has other {' and '.join(other)}. Save to another folder.")
    runs = dict(index.runs)
    for name, run in index.runs.items():
        if run.times and (before := earlier.runs[name].times):
            times = run.times.model_copy(update={"rounds_us": before.rounds_us + run.times.rounds_us})
            runs[name] = run.model_copy(update={"times": times})
    return index.model_copy(update={"runs": runs, "notes": list(dict.fromkeys(earlier.notes + index.notes))})
