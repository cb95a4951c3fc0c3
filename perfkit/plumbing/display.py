"""The one way in which a result shows itself, in a terminal and in a notebook, and is true or false."""

import abc
import html
import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from perfkit.plumbing.tables import table_html, table_text

if TYPE_CHECKING:
    import pandas as pd

Figure = Any  # a `perfkit.report.Plot`, which the packages below `report` cannot name
# These classes stop Jupyter from setting the text between two dollar signs as a formula.
PLAIN_TEXT = "tex2jax_ignore mathjax_ignore"
_GREEN, _RED = "#009E73", "#D55E00"  # as in the figures
# A backtick inside a word opens no span, so that one in a user's name does not pair with a later one.
_CODE_SPAN = re.compile(r"(?<![\w`])`([^`\n]+)`(?!`)")


@dataclass(frozen=True)
class Table:
    """`frame` is rounded and given its headings by `tables.readable`. One with no rows is not shown."""

    frame: "pd.DataFrame"
    title: str = ""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class View:
    """What a result shows, from the top down. Empty parts are left out.

    All of it is plain text. In HTML, what a sentence has between backticks is set as code.
    """

    headline: str
    notes: Sequence[str] = ()
    body: Sequence[Table | str] = ()  # a string is preformatted, as code is
    provenance: Sequence[str] = ()


class Result(abc.ABC):
    """Prints and displays as its `_view`. A dataclass needs `repr=False`, and a pydantic model lists this first."""

    @abc.abstractmethod
    def _view(self) -> View: ...

    def __repr__(self) -> str:
        return view_text(self._view())

    def __str__(self) -> str:
        return view_text(self._view())

    def _repr_html_(self) -> str:
        return view_html(self._view(), getattr(self, "passed", None))


class Verdict(Result):
    """A result that is false unless it passed, so that `assert` works on it."""

    @property
    @abc.abstractmethod
    def passed(self) -> bool: ...

    def __bool__(self) -> bool:
        return self.passed


def view_text(view: View) -> str:
    def text(part: Table | str) -> str:
        if isinstance(part, str):
            return part
        return _lines(part.title, table_text(part.frame), *part.notes) if len(part.frame) else ""

    parts = [_lines(view.headline, *view.notes), *map(text, view.body), _lines(*view.provenance)]
    return "\n\n".join(filter(None, parts))


def view_html(view: View, passed: bool | None = None) -> str:
    def markup(part: Table | str) -> str:
        if isinstance(part, str):
            return f"<pre>{html.escape(part)}</pre>" if part else ""
        title = f"<p>{_tag('b', part.title)}</p>" if part.title else ""
        return title + table_html(part.frame) + _small_print(part.notes) if len(part.frame) else ""

    edge = (
        "" if passed is None else f"border-left: 4px solid {_GREEN if passed else _RED}; padding-left: 10px"
    )
    items = "".join(_tag("li", note) for note in view.notes)
    parts = [f"<p>{_tag('b', view.headline)}</p>", f"<ul>{items}</ul>" if items else ""]
    parts += [*map(markup, view.body), _small_print(view.provenance)]
    return f'<div class="{PLAIN_TEXT}" style="{edge}">{"".join(parts)}</div>'


def call_report(function: str, *args: Any) -> Any:
    """Call `perfkit.report.function`, for a convenience such as `result.plot()`.

    `report` reads results and loads matplotlib, so a result looks it up only when it is asked to draw.
    """
    return getattr(importlib.import_module("perfkit.report"), function)(*args)


def prose_html(text: str) -> str:
    """Return a sentence as HTML: all of it escaped, and each `span` between backticks set as code."""
    return _CODE_SPAN.sub(r"<code>\1</code>", html.escape(text))


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _tag(name: str, text: str) -> str:
    return f"<{name}>{prose_html(text)}</{name}>" if text else ""


def _small_print(lines: Sequence[str]) -> str:
    return f"<p><small>{'<br>'.join(map(prose_html, lines))}</small></p>" if any(lines) else ""
