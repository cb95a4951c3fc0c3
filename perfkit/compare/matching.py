"""Which row before is held against which row after."""

from collections.abc import Sequence

from perfkit.cases import describe
from perfkit.cases.case import identity
from perfkit.results import Results, Row
from perfkit.results.private import without_paths
from perfkit.results.rows import RowKey

Match = tuple[Row | None, Row | None, bool]  # before, after, and whether it can fail the gate


def key(row: Row) -> RowKey:
    """An exported case, which has lost its paths, still matches the one that it was made from."""
    return RowKey(identity(without_paths(row.case)), row.dtype, row.variant)


def by_key(results: Results) -> dict[RowKey, Row]:
    rows: dict[RowKey, Row] = {}
    for row in results.rows:
        if rows.setdefault(key(row), row) is not row:
            raise ValueError(
                f"The results of {results.op} have two rows for {row.variant} on {describe(row.case)} "
                f"in {row.dtype}. Keep one."
            )
    return rows


def single_and_half(rows: dict[RowKey, Row], row: Row) -> tuple[Row | None, Row | None]:
    """The float32 and float16 rows of `row`'s case and variant."""
    case = key(row)[0]
    return rows.get(RowKey(case, "float32", row.variant)), rows.get(RowKey(case, "float16", row.variant))


def named_variants(variants: Sequence[str], before: Results, after: Results) -> tuple[str, str]:
    if isinstance(variants, str) or len(variants) != 2:
        raise ValueError(f"variants is two names, before and then after, not {variants!r}.")
    for name, results in zip(variants, (before, after), strict=True):
        known = dict.fromkeys(row.variant for row in results.rows)
        if name not in known:
            raise ValueError(f"There is no variant {name!r} in these results. They have: {', '.join(known)}.")
    return variants[0], variants[1]


def default_variants(results: Results) -> tuple[str | None, str]:
    """The baseline and the subject. One that is its own baseline is held against the first peer that ran."""
    subject = results.subject_name
    rows = [row for row in results.rows if row.variant != subject]
    others = [row.variant for row in rows if row.variant == results.baseline]
    others += [row.variant for row in rows if row.role == "peer" and ran(row)]
    return next(iter(others), None), subject


def ran(row: Row | None) -> bool:
    return row is not None and row.status not in ("skipped", "not recorded")


def match_names(
    olds: dict[RowKey, Row], news: dict[RowKey, Row], first: str | None, second: str
) -> list[Match]:
    points = dict.fromkeys(
        each[:2] for rows, name in ((news, second), (olds, first)) for each in rows if each[2] == name
    )
    return [
        (
            olds.get(RowKey(*point, first)) if first is not None else None,
            news.get(RowKey(*point, second)),
            True,
        )
        for point in points
    ]


def match_variants(olds: dict[RowKey, Row], news: dict[RowKey, Row]) -> list[Match]:
    ours = {row.variant for rows in (olds, news) for row in rows.values() if row.role == "variant"}
    return [(olds.get(each), news.get(each), each[2] in ours or not ours) for each in news | olds]
