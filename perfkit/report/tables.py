"""Results as tables, for a terminal and for a notebook."""

import html
import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from perfkit.display import PLAIN_TEXT, number, plural, ratio
from perfkit.results import Results
from perfkit.results.rows import POINT

_HEADINGS = {"speedup": "vs baseline", "vs_best_peer": "vs best peer", "share_of_limit": "share of limit"}
_SHOWN = ["variant", "check", "forward_us", "backward_us", "total_us", *_HEADINGS]


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """`table` for reading: rounded, with units in its headings, and blank where there is no value."""

    def cells(name: str) -> Callable[[Any], str]:
        if name == "share_of_limit":
            return "{:.0%}".format
        if name == "speedup" or name.startswith("vs_") or name.endswith("gain"):
            return ratio
        return number if pd.api.types.is_float_dtype(table[name]) and name != "calls" else _plain

    text = pd.DataFrame(
        {name: table[name].astype(object).map(cells(name), na_action="ignore") for name in table}
    )
    return (
        text.astype(object)
        .fillna("")
        .rename(columns=lambda name: _HEADINGS.get(name, name.replace("_us", " µs").replace("_", " ")))
    )


def table_text(table: pd.DataFrame) -> str:
    """A `readable` table for a terminal, with names to the left and numbers to the right."""
    align = ["left" if name in ("case", "variant", "check", "verdict") else "right" for name in table]
    return str(table.to_markdown(index=False, tablefmt="simple", disable_numparse=True, colalign=align))


def results_text(results: Results) -> str:
    parts = ["\n".join([heading, table_text(table), *notes]) for heading, table, notes in _sections(results)]
    return "\n\n".join([f"{results.op}. {results.provenance}", *parts])


def results_html(results: Results) -> str:
    parts = [f"<p><b>{html.escape(results.op)}</b>. {html.escape(results.provenance)}</p>"]
    for heading, table, notes in _sections(results):
        parts += [f"<p><b>{html.escape(heading)}</b></p>", table.to_html(index=False, border=0)]
        parts += [f"<p><small>{html.escape(note)}</small></p>" for note in notes]
    return f'<div class="{PLAIN_TEXT}">{"".join(parts)}</div>'


def _sections(results: Results) -> list[tuple[str, pd.DataFrame, list[str]]]:
    """For each case and dtype: a heading, a line for each variant, and what there is to say about them."""
    sections = []
    for (case, dtype), lines in results.df.groupby(POINT, sort=False):
        totals = lines[lines.phase == "total"].set_index("variant")
        times = lines.pivot(index="variant", columns="phase", values="device_us").add_suffix("_us")
        table = totals.join(times).reset_index().rename(columns={"status": "check"})
        table = table.reindex(columns=_SHOWN).dropna(axis="columns", how="all")
        label = totals.label.iloc[0]
        notes = [
            f"{', '.join(names.index)}: {message}"
            for message, names in totals[totals.message != ""].groupby("message", sort=False)
        ]
        calls = totals.calls.max() if results.counted else math.nan
        heading = f"{label + ': ' if label else ''}{case} {dtype}" + (
            f", {plural(calls, 'call')}" if calls > 0 else ""
        )
        sections.append((heading, readable(table), notes))
    return sections + _weighted_sections(results)


def _weighted_sections(results: Results) -> list[tuple[str, pd.DataFrame, list[str]]]:
    if not results.counted or not any(row.timings for row in results.rows):
        return []
    sections = []
    for dtype, lines in results.weighted.groupby("dtype", sort=False):
        table = lines.rename(columns={"status": "check"})[_SHOWN].dropna(axis="columns", how="all")
        untimed = ", ".join(lines.variant[lines.total_us.isna()])
        notes = [f"{untimed}: no sum, since not every case has a time."] if untimed else []
        sections.append(
            (
                f"Weighted by calls: the time of {plural(lines.calls.max(), 'call')} in {dtype}",
                readable(table),
                notes,
            )
        )
    return sections


def _plain(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
