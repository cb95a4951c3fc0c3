"""`Feedback`: what a learner is told about an answer, in a notebook and in a terminal."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import torch

from perfkit.kernel import emulating
from perfkit.learn.exercises.exercise import YOURS, Exercise
from perfkit.op import Op
from perfkit.plumbing.display import PLAIN_TEXT, card, prose_html
from perfkit.report import readable
from perfkit.report.style import GREEN, GREY, ORANGE, RED, Plot
from perfkit.results import Results
from perfkit.sweep import sweep

_COLOURS = {"solved": GREEN, "right": GREEN, "slow": ORANGE, "wrong": RED, "unchecked": GREY}
_PRINTED_LINES = 20


@dataclass(frozen=True, repr=False)
class Feedback:
    """True if the exercise is solved. "slow" is right but misses a goal, and "right" was tried only on a GPU."""

    exercise: Exercise
    source: str
    status: Literal["solved", "right", "slow", "wrong", "unchecked"]
    headline: str
    details: Sequence[str] = ()  # code is between backquotes
    lines: Sequence[int] = ()  # of `source`, which the details speak of
    picture: Plot | None = None
    printed: str = ""  # by the kernel's printf
    times: Results | None = None

    @property
    def passed(self) -> bool:
        return self.status in ("solved", "right")

    def __bool__(self) -> bool:
        return self.passed

    def op(self) -> Op:
        """For a sweep and a report, with this answer as the variant "yours" if it passed.

        Otherwise it holds the model solution. The emulator is for one's own kernel, so there that is an error.
        """
        if not self.passed and emulating():
            raise ValueError(self._unsolved())
        return self.exercise.op(self.source if self.passed else None)

    def export(self, folder: str | os.PathLike[str]) -> Path | None:
        """Sweep this answer, and write its report in `folder`. If it did not pass, only say what to do first."""
        if not self.passed:
            print(self._unsolved())
            return None
        results = sweep(self.op(), isolate=torch.cuda.is_available(), progress=False)
        print(results.headline, results.provenance)
        return results.export(folder)

    def _unsolved(self) -> str:
        name = self.exercise.name
        return (
            f"There is no solved kernel of yours to report on. Solve the cell that starts with %%exercise {name}, "
            f"run it, and then take learn.answers[{name!r}] again."
        )

    def __repr__(self) -> str:
        parts = [self.headline, self._quoted(), *self.details, self._printed()]
        if self.times is not None:
            parts += [self._table().to_string(index=False), self._caption()]
        return "\n".join(filter(None, parts))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._verdict(), "text/plain": repr(self)}, raw=True)
        if self.picture:
            display(self.picture)
        folded = "Hints and the solution are in .exercise.hints and .exercise.solution."
        display({"text/html": self._help(), "text/plain": folded}, raw=True)

    def _verdict(self) -> str:
        details = "".join(f"<p>{prose_html(detail)}</p>" for detail in self.details)
        table = self._table().to_html(index=False, border=0) if self.times is not None else ""
        return card(
            self.headline.replace("`", ""),
            body_html=_block(self._quoted()) + details + _block(self._printed()) + table,
            small_print=[self._caption()] if self.times is not None else [],
            colour=_COLOURS[self.status],
        )

    def _help(self) -> str:
        hints = () if self.passed else self.exercise.hints
        folds = {f"Hint {number}": f"<p>{prose_html(hint)}</p>" for number, hint in enumerate(hints, 1)}
        folds["A solution"] = _block(self.exercise.solution)
        if self.source.strip() != self.exercise.start.strip():
            folds["The starting point"] = _block(self.exercise.start)
        inner = "".join(f"<details><summary>{name}</summary>{body}</details>" for name, body in folds.items())
        return f'<div class="{PLAIN_TEXT}">{inner}</div>'

    def _quoted(self) -> str:
        texts = dict(enumerate(self.source.splitlines(), 1))
        return "\n".join(f"{line:>3} | {texts[line]}" for line in sorted(set(self.lines) & texts.keys()))

    def _printed(self) -> str:
        lines = [line[:200] for line in self.printed.splitlines()]
        more = [f"... and {len(lines) - _PRINTED_LINES:,} more lines"] * (len(lines) > _PRINTED_LINES)
        return "\n".join(["Your kernel printed:", *lines[:_PRINTED_LINES], *more]) if lines else ""

    def _table(self) -> pd.DataFrame:
        assert self.times is not None
        totals = self.times.df.query("phase == 'total'")
        limit = {"variant": "the limit", "device_us": totals.limit_us.max(), "share_of_limit": 1.0}
        lines = [*totals[list(limit)].to_dict("records"), limit]
        return readable(pd.DataFrame(lines).rename(columns={"variant": "kernel"}))

    def _caption(self) -> str:
        assert self.times is not None
        case = self.times.df.case.iloc[0]
        untimed = "" if YOURS in set(self.times.df.variant) else " Yours can be timed only on a GPU."
        return f"On {case}. {self.times.provenance}{untimed}"


def _block(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>" if text else ""
