"""`Snapshot`: what some calls returned in one environment, and how long they took."""

import abc
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd
from torch import Tensor

from perfkit.models.snapshot import file
from perfkit.models.snapshot.file import Index
from perfkit.plumbing.display import card
from perfkit.plumbing.words import cell

if TYPE_CHECKING:
    from perfkit.models.snapshot.changes import Changes


class Shown(abc.ABC):
    """A headline, some sentences and a table, in a terminal and in a notebook."""

    @abc.abstractmethod
    def _parts(self) -> tuple[Sequence[str], pd.DataFrame]:
        """The lines, headline first, and the table."""

    def __repr__(self) -> str:
        lines, table = self._parts()
        return "\n".join([*lines, table.to_string(index=False, na_rep="", float_format=cell)])

    def _repr_html_(self) -> str:
        lines, table = self._parts()
        cells = table.to_html(index=False, na_rep="", float_format=cell, border=0)
        return card(lines[0], lines[1:], cells, passed=getattr(self, "passed", None))


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot(Shown):
    """Save it in one environment, load it in another, and `compare`. docs/models.md has the rules."""

    index: Index
    tensors: dict[str, Tensor]
    origin: Literal["measured now", "recorded"] = "recorded"

    @property
    def df(self) -> pd.DataFrame:
        """A line for each run. `ms` is the time for which a GPU was busy, or on a CPU the wall time."""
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
        cpu = "" if self.index.environment.gpu else f" ({self.index.cpu})"
        return " ".join([f"{self.origin.capitalize()} on {self.index.environment}{cpu}.", *self.index.notes])

    def compare(self, after: "Snapshot", *, budget: float = 1.0) -> "Changes":
        """What changed from this snapshot to `after`. `budget` multiplies what is allowed for rounding."""
        from perfkit.models.snapshot.changes import compare

        if not isinstance(after, Snapshot):
            raise TypeError(
                f"Compare with a Snapshot, such as Snapshot.load(folder), not a {type(after).__name__}."
            )
        if not 0 < budget < math.inf:
            raise ValueError(f"budget is a positive multiplier, not {budget!r}.")
        return compare(self, after, budget)

    def save(self, folder: str | os.PathLike[str], *, add: bool = False) -> Path:
        """Write it in `folder`, in place of any snapshot there. With `add`, that one's times stay as earlier rounds."""
        folder, index = Path(folder), self.index
        if add and (folder / file.INDEX).exists():
            index = _with_rounds_of(file.read(folder)[0], index, folder)
        file.write(folder, index, self.tensors)
        return folder

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Snapshot":
        return Snapshot(*file.read(Path(folder)))

    def _parts(self) -> tuple[Sequence[str], pd.DataFrame]:
        failed = sum(bool(run.error) for run in self.index.runs.values())
        raised = f" {failed} of its runs raised an error." * bool(failed)
        return [f"Snapshot of {self.index.label}.{raised}", self.provenance], self.df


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
