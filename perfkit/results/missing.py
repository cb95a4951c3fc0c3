"""Sentences on what results lack, for a table or a figure that cannot show it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from perfkit.plumbing.words import first_few, plural
from perfkit.results.rows import Row

NEEDS_CUPTI = "The times of single kernels need CUPTI, and these times are from CUDA events."


def by_events(rows: Iterable[Row]) -> bool:
    """Say whether any time is from CUDA events, which see no kernels and count the host's gaps."""
    return any(timing.method == "events" for row in rows for timing in row.timings.values())


def why_untimed(row: Row) -> str:
    """Return a few words, such as "out of memory", on a row that has no time."""
    if row.status in ("ok", "unchecked"):
        return "not timed"
    if row.compile_error:
        return "not compiled"
    return row.cause if row.cause in ("out of memory", "too large") else row.status


def untimed(rows: Sequence[Row]) -> str:
    """Return a sentence on the rows that have no time, or "" if there is none.

    It goes beside the provenance, so it omits the rows that were left out for lack of memory, which that names.
    """
    lacking = [row for row in rows if not (row.timings or row.lacked_memory)]
    names = first_few(list(dict.fromkeys(row.variant for row in lacking)))
    reasons = Counter(map(why_untimed, lacking))
    counts = ", ".join(f"{plural(count, 'row')} {reason}" for reason, count in reasons.items())
    return f"Times are missing for {names} ({counts})." if lacking else ""
