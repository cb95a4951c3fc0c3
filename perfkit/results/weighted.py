"""What an op costs a model: each case's time, times how often the model calls it."""

import pandas as pd

from perfkit.results.rows import POINT, with_rates

_WORST_FIRST = ["crashed", "wrong", "skipped", "not recorded", "unchecked", "ok"]
_TIMES = ["forward_us", "backward_us", "total_us", "limit_us"]
_COLUMNS = [
    "dtype",
    "variant",
    "role",
    "status",
    "calls",
    *_TIMES,
    "speedup",
    "vs_best_peer",
    "share_of_limit",
    "gb_per_s",
    "tflop_per_s",
    "peak_bytes",
    "no_limit",
]


def weighted_table(table: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return a line for each variant in a long table. One that lacks a time for any case has no sum."""
    totals = table[table.phase == "total"].set_index([*POINT, "variant"])
    for phase in ("forward", "backward", "total"):
        times = table[table.phase == phase].set_index([*POINT, "variant"]).device_us
        totals = totals.assign(**{f"{phase}_us": times})
    totals = totals.reset_index()
    totals["calls"] = totals.calls.astype(float).fillna(1) if "calls" in totals else 1
    if totals.backward_us.notna().any():
        totals["backward_us"] = totals.backward_us.fillna(0 * totals.total_us)
    # The same calls in each of several dtypes are alternatives. Otherwise one model makes them all.
    workloads = {frozenset(zip(lines.case, lines.calls, strict=True)) for _, lines in totals.groupby("dtype")}
    if len(workloads) > 1:
        groups = [(" and ".join(totals["dtype"].unique()), totals)]
    else:
        groups = list(totals.groupby("dtype", sort=False))
    parts = [_sums(lines, baseline).assign(dtype=dtype) for dtype, lines in groups]
    columns = [*_COLUMNS, *(name for name in ("caveat", "compile_error") if name in totals)]
    return pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)


def _sums(totals: pd.DataFrame, baseline: str) -> pd.DataFrame:
    points = totals.drop_duplicates(POINT)
    variants = totals.groupby("variant", sort=False)
    sums = (
        totals[[*_TIMES, "moved_bytes", "flops"]]
        .mul(totals.calls, axis=0)
        .groupby(totals.variant, sort=False)
        .sum(min_count=len(points))
    )
    sums["role"], sums["calls"] = variants.role.first(), int(points.calls.sum())
    sums["status"] = variants.status.agg(lambda statuses: min(statuses, key=_WORST_FIRST.index))
    if "caveat" in totals:
        sums["caveat"] = variants.caveat.agg(lambda caveats: "; ".join(sorted(set(caveats) - {""})))
    if "compile_error" in totals:
        sums["compile_error"] = variants.compile_error.max()
    credited_us = sums.total_us.where((sums.status == "ok") & (sums.total_us > 0))
    sums["speedup"] = sums.total_us.get(baseline, float("nan")) / credited_us
    sums["vs_best_peer"] = sums.total_us[sums.role == "peer"].min() / credited_us
    sums["share_of_limit"] = sums.limit_us / credited_us
    sums["no_limit"] = variants.no_limit.agg(lambda reasons: min(set(reasons) - {""}, default=""))
    sums["peak_bytes"] = variants.peak_bytes.max()
    return with_rates(sums, sums.total_us).reset_index()
