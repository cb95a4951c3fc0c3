"""`Feedback`: what a learner is told about an answer, in a notebook and in a terminal."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

from perfkit.device.usable import has_gpu
from perfkit.kernel import emulating
from perfkit.learn.exercises.exercise import YOURS, Exercise
from perfkit.op import Op
from perfkit.plumbing.display import PLAIN_TEXT, Table, Verdict, View, prose_html
from perfkit.report.style import Plot
from perfkit.results import Results
from perfkit.sweep import sweep

_PRINTED_LINES = 20


@dataclass(frozen=True, repr=False)
class Feedback(Verdict):
    """It is true if the exercise is solved.

    The status "slow" means correct but short of a goal. "right" means correct on a GPU, where the emulator could not
    run it to check the goals.
    """

    exercise: Exercise
    source: str
    status: Literal["solved", "right", "slow", "wrong", "unchecked"]
    headline: str
    details: Sequence[str] = ()  # code is between backquotes
    lines: Sequence[int] = ()  # the lines of `source` that the details refer to
    picture: Plot | None = None
    printed: str = ""  # by the kernel's printf
    times: Results | None = None

    @property
    def passed(self) -> bool:
        return self.status in ("solved", "right")

    def op(self) -> Op:
        """Return an Op for a sweep or a report, with this answer as the variant "yours" if it passed.

        Otherwise the Op has only the shipped kernels. Under `emulate`, which is meant for the answer, that is an error.
        """
        if not self.passed and emulating():
            raise ValueError(self._unsolved())
        return self.exercise.op(self.source if self.passed else None)

    def export(self, folder: str | os.PathLike[str]) -> Path | None:
        """Sweep this answer, and write its report in `folder`. If it did not pass, only say what to do first."""
        if not self.passed:
            print(self._unsolved())
            return None
        results = sweep(self.op(), isolate=has_gpu(), progress=False)
        print(results.headline, results.provenance)
        return results.export(folder)

    def _unsolved(self) -> str:
        name = self.exercise.name
        return (
            f"There is no solved kernel of yours to report on. Solve the cell that starts with %%exercise {name}, "
            f"run it, and then take learn.answers[{name!r}] again."
        )

    def _view(self) -> View:
        body = [self._quoted_lines(), self._printf_output()]
        if self.times is None:
            return View(self.headline, self.details, body)
        totals = self.times.df.query("phase == 'total'").rename(columns={"variant": "kernel"})
        limit = {"kernel": "the limit", "device_us": totals.limit_us.max(), "share_of_limit": 1.0}
        lines = totals[list(limit)].to_dict("records")
        table = Table(pd.DataFrame([*lines, limit] if totals.limit_us.notna().any() else lines))
        provenance = [f"On {totals.case.iloc[0]}. {self.times.provenance}"]
        if YOURS not in set(totals.kernel):
            provenance.append("Yours can be timed only on a GPU.")
        return View(self.headline, self.details, [*body, table], provenance)

    def _ipython_display_(self) -> None:
        """In a notebook, follow the view with the picture, and with hints that the learner can unfold."""
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": str(self)}, raw=True)
        if self.picture:
            display(self.picture)
        folded = "Hints and the solution are in .exercise.hints and .exercise.solution."
        display({"text/html": self._help(), "text/plain": folded}, raw=True)

    def _help(self) -> str:
        hints = () if self.passed else self.exercise.hints
        folds = {f"Hint {number}": f"<p>{prose_html(hint)}</p>" for number, hint in enumerate(hints, 1)}
        folds["A solution"] = f"<pre>{html.escape(self.exercise.solution)}</pre>"
        if self.source.strip() != self.exercise.start.strip():
            folds["The starting point"] = f"<pre>{html.escape(self.exercise.start)}</pre>"
        inner = "".join(f"<details><summary>{name}</summary>{body}</details>" for name, body in folds.items())
        return f'<div class="{PLAIN_TEXT}">{inner}</div>'

    def _quoted_lines(self) -> str:
        texts = dict(enumerate(self.source.splitlines(), 1))
        return "\n".join(f"{line:>3} | {texts[line]}" for line in sorted(set(self.lines) & texts.keys()))

    def _printf_output(self) -> str:
        lines = [line[:200] for line in self.printed.splitlines()]
        if len(lines) > _PRINTED_LINES:
            lines[_PRINTED_LINES:] = [f"... and {len(lines) - _PRINTED_LINES:,} more lines"]
        return "\n".join(["Your kernel printed:", *lines]) if lines else ""
