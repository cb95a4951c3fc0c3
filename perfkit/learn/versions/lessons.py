"""Describe a kernel version by its idea, and by passages of the real source that show it."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from perfkit import ops
from perfkit.learn.versions.listing import Change, Code

MOVED = "This passage has been edited or moved. See the whole file."
_OPS = Path(ops.__file__).parent


class Passage(NamedTuple):
    """A file in `ops`, or a part of it. Parts are found by their text, so that they follow edits elsewhere.

    It begins at the first line that holds `start`, and runs to the end of the statement that begins there, or
    that begins at the next line to hold `end`. The statement that begins with `without` is left out.
    """

    file: str
    start: str = ""
    end: str = ""
    without: str = ""

    def read(self) -> Code:
        path, lines = f"perfkit/ops/{self.file}", (_OPS / self.file).read_text(encoding="utf-8").splitlines()
        if not self.start:
            return Code(path, "\n".join(lines))
        try:
            first = _find(lines, self.start)
            lines = lines[first:]
            lines = lines[: _statement_end(lines, _find(lines, self.end))]
            if self.without:
                gap = _find(lines, self.without)
                del lines[gap : _statement_end(lines, gap)]
        except StopIteration:
            return Code(path, MOVED)
        # A #pragma stands in the first column, and would keep the rest from being dedented.
        margin = " " * _indent(lines[0])
        text = "\n".join(margin + line if line.startswith("#") else line for line in lines)
        return Code(path, textwrap.dedent(text), first + 1)


class Step(NamedTuple):
    """One part of a version's diff: two passages that do the same job, or one whose job is new."""

    caption: str
    before: Passage | None
    after: Passage

    def read(self) -> Change:
        return Change(self.caption, self.before.read() if self.before else None, self.after.read())


class Lesson(NamedTuple):
    idea: str
    steps: Sequence[Step]
    source: Sequence[Passage]  # the most telling first


def files(folder: str, *names: str) -> list[Passage]:
    return [Passage(f"{folder}/{name}") for name in names]


def _find(lines: Sequence[str], text: str) -> int:
    return next(index for index, line in enumerate(lines) if text in line)


def _statement_end(lines: Sequence[str], first: int) -> int:
    """Return the index after a statement, which in Python and CUDA C runs through deeper lines and closing brackets."""

    def within(line: str) -> bool:
        deeper = _indent(line) > _indent(lines[first])
        closes = _indent(line) == _indent(lines[first]) and line.lstrip().startswith(("}", ")", "]", "else"))
        return deeper or closes or not line or line.startswith("#pragma")

    rest = list(itertools.takewhile(within, lines[first + 1 :]))
    while rest and (not rest[-1] or rest[-1].startswith("#pragma")):
        rest.pop()
    return first + 1 + len(rest)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
