"""The one table formatter, for a terminal and for a notebook."""

import numbers
import re
from typing import TYPE_CHECKING, Any

from perfkit.plumbing.words import budgets, cell, number, ratio

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = {"speedup": "vs baseline", "vs_best_peer": "vs best peer", "share_of_limit": "share of limit"}
_HEADINGS |= {"gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s", "peak_mib": "peak MiB"}
_WIDEST = 120  # characters


def readable(table: "pd.DataFrame") -> "pd.DataFrame":
    """`table` for reading: rounded, with units in its headings, and blank where there is no value.

    A column's name says what it holds: `share_of_limit` or `share…` a percentage; `speedup`, `vs_…` or `…gain` a
    ratio; `…_us` or `…_ms` a time. A cell that is text already stays as it is.
    """
    heading = str if table.attrs.get("literal headings") else _heading
    table = table.astype(object)
    for name in table:
        table[name] = table[name].map(lambda value, name=name: _cell(str(name), value), na_action="ignore")
    return table.astype(object).fillna("").rename(columns=heading)


def with_literal_headings(table: "pd.DataFrame") -> "pd.DataFrame":
    """Mark `table`, whose columns have a user's own names, so that `readable` does not reword them."""
    table.attrs["literal headings"] = True
    return table


def with_wrapped_headings(table: "pd.DataFrame") -> "pd.DataFrame":
    """Mark `table`, so that as plain text its headings take two lines if it would be too wide with one."""
    table.attrs["wrapped headings"] = True
    return table


def table_text(table: "pd.DataFrame", style: str = "simple") -> str:
    """With words to the left and numbers to the right. The `style` "pipe" is Markdown."""
    text = readable(table)
    is_numbers = [all(re.fullmatch(r"|[-+<]?(\d\S*|inf)", value) for value in text[name]) for name in text]
    align = ["right" if column else "left" for column in is_numbers]
    options = {"index": False, "tablefmt": style, "disable_numparse": True, "colalign": align}
    drawn = str(text.to_markdown(**options))
    if table.attrs.get("wrapped headings") and max(map(len, drawn.splitlines())) > _WIDEST:
        return str(text.rename(columns=_on_two_lines).to_markdown(**options))
    return drawn


def table_html(table: "pd.DataFrame") -> str:
    return str(readable(table).to_html(index=False, border=0))


def _on_two_lines(heading: str) -> str:
    if ", " in heading:
        return heading.replace(", ", ",\n", 1)
    return "\n".join(heading.rsplit(" ", 1))


def _cell(column: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return str(value)
    value = float(value) if not isinstance(value, numbers.Integral) else int(value)
    if re.match(r"share(_|\b)", column):
        return f"{value:.0%}"
    if column.endswith("over_budget"):
        return budgets(value)
    if abs(value) == float("inf") or isinstance(value, int) or column == "calls":
        return f"{value:.0f}" if value % 1 == 0 else f"{value:g}"
    if column == "speedup" or column.startswith("vs_") or column.endswith("gain"):
        return ratio(value)
    if column.endswith("_mib"):
        return number(value) if value >= 0.1 else "<0.1" if value else "0"
    return number(value) if column.endswith(("_us", "ms")) else cell(value)


def _heading(column: Any) -> Any:
    if not isinstance(column, str):
        return column
    name, comma, rest = column.partition(", ")  # what follows a comma is a user's name, and stays as it is
    return _HEADINGS.get(name, re.sub(r"_us\b", " µs", name).replace("_", " ")) + comma + rest
