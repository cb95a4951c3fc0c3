"""What a sweep's results show: a table for each case."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import pandas as pd

from perfkit.cases import describe
from perfkit.plumbing.display import Table, View
from perfkit.plumbing.tables import with_wrapped_headings
from perfkit.plumbing.words import plural
from perfkit.results.explained import explanation_lines
from perfkit.results.limit import for_reading
from perfkit.results.rows import POINT, Row, status_labels

if TYPE_CHECKING:
    from perfkit.results.results import Results

_SHOWN = [
    "variant",
    "check",
    "forward_us",
    "backward_us",
    "total_us",
    "speedup",
    "vs_best_peer",
    "share_of_limit",
    "gb_per_s",
    "tflop_per_s",
    "peak_mib",
]
_MOST_PRINTED = 24


def results_view(results: Results) -> View:
    shown, left_out = chosen_cases(results, _MOST_PRINTED)
    tables = _sections(shown) + _weighted_sections(results)
    headline = results.headline
    return View(headline, [f"{results.op}. {results.provenance_after(headline)}", *left_out], tables)


def chosen_cases(results: Results, most: int) -> tuple[Results, list[str]]:
    """The cases that there is room to show, and sentences on the others. If some must go, failures come first."""
    points: dict[tuple[str, str], list[Row]] = {}
    for row in results.rows:
        points.setdefault(row.key().point, []).append(row)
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


def _sections(results: Results) -> list[Table]:
    """For each case and dtype: a heading, a line for each variant, and what there is to say about them."""
    sections = []
    for (case, dtype), lines in results.df.groupby(POINT, sort=False):
        totals = lines[lines.phase == "total"].set_index("variant")
        times = lines.pivot(index="variant", columns="phase", values="device_us").add_suffix("_us")
        table = totals.join(times).reset_index()
        label = totals.label.iloc[0]
        notes = [
            f"{', '.join(names.index)}: {message}"
            for message, names in totals[totals.message != ""].groupby("message", sort=False)
        ]
        rows = [row for row in results.rows if (describe(row.case), row.dtype) == (case, dtype)]
        notes += [line for row in rows for line in explanation_lines(row)]
        calls = totals.calls.max() if results.counted else math.nan
        heading = f"{label + ': ' if label else ''}{case} {dtype}" + (
            f", {plural(calls, 'call')}" if calls > 0 else ""
        )
        sections.append(Table(_by_variant(table, results), heading, notes))
    return sections


def _by_variant(lines: pd.DataFrame, results: Results) -> pd.DataFrame:
    """A line for each variant, with the best peer's name in its column's heading."""
    lines = for_reading(lines, results.limits is not None).assign(check=status_labels(lines))
    lines = lines.reindex(columns=[*_SHOWN, "role"])
    table = with_wrapped_headings(lines[_SHOWN].dropna(axis="columns", how="all"))
    peers = lines[lines.role == "peer"].dropna(subset="total_us").sort_values("total_us")
    if peers.empty:
        return table
    return table.rename(columns={"vs_best_peer": f"vs_best_peer, {peers.variant.iloc[0]}"})


def _weighted_sections(results: Results) -> list[Table]:
    if not results.counted or not results.timed:
        return []
    sections = []
    for dtype, lines in results.weighted.groupby("dtype", sort=False):
        untimed = ", ".join(lines.variant[lines.total_us.isna()])
        notes = [f"{untimed}: no sum, since not every case has a time."] if untimed else []
        sections.append(
            Table(
                _by_variant(lines, results),
                f"Weighted by calls: the time of {plural(lines.calls.max(), 'call')} in {dtype}",
                notes,
            )
        )
    return sections
