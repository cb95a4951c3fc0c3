"""Results as tables, for a terminal and for a notebook."""

import html
import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from perfkit.cases import describe
from perfkit.display import card, number, plural, ratio
from perfkit.results import Results, Row
from perfkit.results.rows import POINT

_HEADINGS = {"speedup": "vs baseline", "vs_best_peer": "vs best peer", "share_of_limit": "share of limit"}
_SHOWN = ["variant", "check", "forward_us", "backward_us", "total_us", *_HEADINGS]
_MOST_PRINTED = 24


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
    shown, left_out = chosen_cases(results, _MOST_PRINTED)
    sections = _sections(shown) + _weighted_sections(results)
    parts = ["\n".join([heading, table_text(table), *notes]) for heading, table, notes in sections]
    return "\n\n".join(
        ["\n".join([results.headline, f"{results.op}. {results.provenance}", *left_out]), *parts]
    )


def results_html(results: Results) -> str:
    shown, left_out = chosen_cases(results, _MOST_PRINTED)
    parts = [f"<p>{html.escape(' '.join([f'{results.op}.', results.provenance, *left_out]))}</p>"]
    for heading, table, notes in _sections(shown) + _weighted_sections(results):
        parts += [f"<p><b>{html.escape(heading)}</b></p>", table.to_html(index=False, border=0)]
        parts += [f"<p><small>{html.escape(note)}</small></p>" for note in notes]
    return card(results.headline, body_html="".join(parts), passed=results.passed)


def chosen_cases(results: Results, most: int) -> tuple[Results, list[str]]:
    """The cases that there is room to show, and sentences on the others. If some must go, failures come first."""
    points: dict[tuple[str, str], list[Row]] = {}
    for row in results.rows:
        points.setdefault((describe(row.case), row.dtype), []).append(row)
    cases = [rows for rows in points.values() if any(row.status != "not recorded" for row in rows)]
    cases = cases or list(points.values())
    left_out = []
    if unrecorded := len(points) - len(cases):
        left_out.append(f"Left out, as not recorded: {plural(unrecorded, 'case')}.")
    if len(cases) > most:
        subject = results.subject_name
        cases.sort(
            key=lambda rows: (
                not any(row.fails and row.variant == subject for row in rows),
                not any(row.fails for row in rows),
                all(row.status == "ok" for row in rows),
            )
        )
        failing = sum(any(row.fails for row in rows) for rows in cases[most:])
        left_out.append(
            f"Shown are {most} of {len(cases):,} cases, failures first. "
            f"Of the other {len(cases) - most:,}, {failing:,} fail. The results' df has all."
        )
    return results.model_copy(update={"rows": [row for rows in cases[:most] for row in rows]}), left_out


def _sections(results: Results) -> list[tuple[str, pd.DataFrame, list[str]]]:
    """For each case and dtype: a heading, a line for each variant, and what there is to say about them."""
    sections = []
    for (case, dtype), lines in results.df.groupby(POINT, sort=False):
        totals = lines[lines.phase == "total"].set_index("variant")
        times = lines.pivot(index="variant", columns="phase", values="device_us").add_suffix("_us")
        table = totals.join(times).reset_index().rename(columns={"status": "check"})
        label = totals.label.iloc[0]
        notes = [
            f"{', '.join(names.index)}: {message}"
            for message, names in totals[totals.message != ""].groupby("message", sort=False)
        ]
        calls = totals.calls.max() if results.counted else math.nan
        heading = f"{label + ': ' if label else ''}{case} {dtype}" + (
            f", {plural(calls, 'call')}" if calls > 0 else ""
        )
        sections.append((heading, _by_variant(table), notes))
    return sections


def _by_variant(lines: pd.DataFrame) -> pd.DataFrame:
    """A line for each variant, with the best peer's name in its column's heading."""
    lines = lines.reindex(columns=[*_SHOWN, "role"])
    table = readable(lines[_SHOWN].dropna(axis="columns", how="all"))
    peers = lines[lines.role == "peer"].dropna(subset="total_us").sort_values("total_us")
    if peers.empty:
        return table
    return table.rename(columns={"vs best peer": f"vs best peer, {peers.variant.iloc[0]}"})


def _weighted_sections(results: Results) -> list[tuple[str, pd.DataFrame, list[str]]]:
    if not results.counted or not any(row.timings for row in results.rows):
        return []
    sections = []
    for dtype, lines in results.weighted.groupby("dtype", sort=False):
        untimed = ", ".join(lines.variant[lines.total_us.isna()])
        notes = [f"{untimed}: no sum, since not every case has a time."] if untimed else []
        sections.append(
            (
                f"Weighted by calls: the time of {plural(lines.calls.max(), 'call')} in {dtype}",
                _by_variant(lines.rename(columns={"status": "check"})),
                notes,
            )
        )
    return sections


def _plain(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
