"""Decide which row before is compared with which row after."""

from collections.abc import Sequence
from typing import NamedTuple

from perfkit.cases import describe
from perfkit.results import Results, Row
from perfkit.results.private import without_paths
from perfkit.results.rows import RowKey

Rows = dict[RowKey, Row]


class Match(NamedTuple):
    before: Row | None
    after: Row | None
    gated: bool  # whether it can fail the regression check


def by_key(results: Results) -> Rows:
    """Return the rows by their keys. Paths are left out of these, so that an export matches its original."""
    rows: Rows = {}
    for row in results.rows:
        if rows.setdefault(_exported_key(row), row) is not row:
            raise ValueError(
                f"The results of {results.op} have two rows for {row.variant} on {describe(row.case)} "
                f"in {row.dtype}. Keep one."
            )
    return rows


def _exported_key(row: Row) -> RowKey:
    return row.model_copy(update={"case": without_paths(row.case)}).key()


def float32_and_float16(rows: Rows, row: Row) -> tuple[Row | None, Row | None]:
    """Return the rows that have `row`'s case and variant in those two dtypes."""
    key = _exported_key(row)
    return rows.get(key._replace(dtype="float32")), rows.get(key._replace(dtype="float16"))


def named_variants(variants: Sequence[str], before: Results, after: Results) -> tuple[str, str]:
    """Return the caller's two names. `Results.about` raises ValueError for one that its side lacks."""
    if isinstance(variants, str) or len(variants) != 2 or None in variants:
        raise ValueError(f"variants must be two names, before and then after, not {variants!r}.")
    return before.about(variants[0]).subject_name, after.about(variants[1]).subject_name


def default_variants(results: Results) -> tuple[str | None, str]:
    """Return the baseline and the subject. Where those are one variant, the first peer that ran is the baseline."""
    subject = results.subject_name
    rows = [row for row in results.rows if row.variant != subject]
    others = [row.variant for row in rows if row.variant == results.baseline]
    others += [row.variant for row in rows if row.role == "peer" and ran(row)]
    return next(iter(others), None), subject


def ran(row: Row | None) -> bool:
    return row is not None and row.status not in ("skipped", "not recorded")


def match_two_variants(before: Rows, after: Rows, first: str | None, second: str) -> list[Match]:
    """Match the variant `first` before with the variant `second` after, on each case and dtype."""
    old = {key.point: row for key, row in before.items() if key.variant == first}
    new = {key.point: row for key, row in after.items() if key.variant == second}
    return [Match(old.get(point), new.get(point), True) for point in new | old]


def match_each_variant(before: Rows, after: Rows) -> list[Match]:
    """Match each variant and peer with itself. A peer can fail the check only where there is no variant."""
    variants = {row.variant for row in (*before.values(), *after.values()) if row.role == "variant"}
    return [
        Match(before.get(key), after.get(key), key.variant in variants or not variants)
        for key in after | before
    ]
