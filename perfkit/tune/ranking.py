"""Rank the settings by their rows, and choose those that are worth measuring again."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from perfkit.compare.noise import DRIFT
from perfkit.results import Row
from perfkit.results.rows import summed_us

CaseRows = dict[str, Row]  # one case's rows, by the name of their setting
MEASUREMENTS = 3  # of each finalist. Its time is their median, so one lucky measurement cannot make it win
_FINALISTS = 6
_MARGIN = 0.1  # a setting is clearly slow if it is behind by this share, and twice the timer's drift besides


def by_case(rows: Sequence[Row]) -> list[CaseRows]:
    cases: dict[tuple[str, str], CaseRows] = defaultdict(dict)
    for row in rows:
        if row.role == "variant":
            cases[row.key().point][row.variant] = row
    return list(cases.values())


def is_right(row: Row) -> bool:
    return row.status == "ok" and row.tested


def ranked(
    cases: Sequence[CaseRows], time_us: Callable[[Row], float] = lambda row: row.total_us
) -> dict[str, float]:
    """Return the settings that are right and timed on all of `cases`, the fastest first, with their summed time."""
    totals = {
        name: sum(time_us(case[name]) * (case[name].calls or 1) for case in cases)
        for name in (cases[0] if cases else ())
        if all(name in case and is_right(case[name]) and case[name].timings for case in cases)
    }
    return dict(sorted(totals.items(), key=lambda item: item[1]))


def drift_us(row: Row) -> float:
    """Return how far the timer's figure for this row may move from one run to the next."""
    share, least_us = max(DRIFT[timing.method] for timing in row.timings.values())
    return max(share * row.total_us, least_us)


def contests(cases: Sequence[CaseRows]) -> list[Sequence[CaseRows]]:
    """Return the groups of cases that each get a winner: every case alone, and last all of them."""
    return [*([case] for case in cases), cases]


def finalists(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that need another full measurement, since they could win on their case or on all cases."""
    chosen: dict[int, Row] = {}
    for group in contests(by_case(rows)):
        cutoffs_us = ranked(group, lambda row: (1 + _MARGIN) * row.total_us + 2 * drift_us(row)).values()
        for name, hopeful_us in list(ranked(group, _hopeful_us).items())[:_FINALISTS]:
            if hopeful_us <= min(cutoffs_us):
                chosen |= {id(case[name]): case[name] for case in group}
    return [row for row in chosen.values() if len(row.measurements) < MEASUREMENTS]


def _hopeful_us(row: Row) -> float:
    """Return the row's time, or less if it is not settled and was once much faster, so that bad luck drops none."""
    if len(row.measurements) >= MEASUREMENTS:
        return row.total_us
    quickest_us = sum(min(timing.samples) for timing in row.timings.values())
    least_us = min(map(summed_us, row.measurements), default=quickest_us)
    return min(row.total_us, least_us * (1 + drift_us(row) / (row.total_us or 1)))
