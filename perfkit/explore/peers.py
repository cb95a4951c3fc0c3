"""What a report must say of the peers that are switched off, since it could otherwise flatter its subject."""

import itertools
from collections.abc import Sequence

from perfkit.results import Row
from perfkit.results.rows import long_table
from perfkit.sweep import Sweep


def known_so_far(sweep: Sweep) -> list[Row]:
    """The rows of `sweep` that need no measuring."""
    return list(itertools.islice(sweep.steps(), len(sweep) - sum(map(len, sweep.to_measure().values()))))


def faster_peers(shown: Sequence[Row], left_out: Sequence[Row]) -> list[str]:
    """A sentence for each peer in `left_out` that beats all the peers in `shown` on some case."""
    if not any(row.timings for row in left_out):
        return []
    totals = long_table([*shown, *left_out], "").query(
        "phase == 'total' and role == 'peer' and device_us > 0"
    )
    fastest = totals.sort_values("device_us").drop_duplicates(["case", "dtype"]).variant
    cases = f"{len(fastest):,} cases"
    return [
        f"{name} is left out, and is the fastest peer "
        + (f"on {wins:,} of {cases}." if len(fastest) > 1 else "here.")
        for name, wins in fastest[fastest.isin({row.variant for row in left_out})].value_counts().items()
    ]
