"""Compare the last version with torchvision, and with its targets."""

from collections.abc import Sequence
from statistics import geometric_mean

import pandas as pd

from perfkit.cases import Case, describe
from perfkit.learn.stories.deform_conv.eager import ERROR_BOUNDS, OURS, WallTime
from perfkit.ops.deform_conv.investigation import OP, PEER
from perfkit.plumbing.words import number, ratio
from perfkit.results import Results
from perfkit.results.recording import require_times

_GAINS = {
    ("float16", "forward"): 4.5,
    ("float16", "total"): 13,
    ("float32", "forward"): 1.5,
    ("float32", "total"): 3,
}
_GAIN_ELSEWHERE, _MEMORY = 6, 1.25


def targets(results: Results, others: Results, wall: Sequence[WallTime] = ()) -> pd.DataFrame:
    """Return each target beside what was measured: on the model cases, and on `others` that are outside them."""
    require_times(results)
    last, lines = results.subject_name, []

    def add(what: str, found: float, sign: str, bound: float, text: str = "{:.3g}×") -> None:
        met = {"≥": found >= bound, ">": found > bound, "≤": found <= bound, "<": found < bound}[sign]
        lines.append((what, f"{sign} {text.format(bound)}", text.format(found), "met" if met else "MISSED"))

    times, peaks = (_table(results, column) for column in ("device_us", "peak_bytes"))
    for (dtype, phase), bound in _GAINS.items():
        add(f"{dtype}, {phase}: mean gain over torchvision", _gain(times, last, dtype, phase), "≥", bound)
    elsewhere = _gain(_table(others, "device_us"), others.subject_name, "float16", "total")
    add("float16, total: the same on other shapes", elsewhere, "≥", _GAIN_ELSEWHERE)
    if wall:
        gains = wall_gains(wall)
        add("float16, total, by the clock: mean gain", geometric_mean(gains.total), "≥", 4)
        add("float16, total, by the clock: least gain", gains.total.min(skipna=False), "≥", 1.2)
        add("float16, forward, by the clock: least gain", gains.forward.min(skipna=False), "≥", 1)
    for phase in ("forward", "backward"):
        least = (times[last, "float32", phase] / times[last, "float16", phase]).min()
        add(f"{phase}: least gain of float16 over float32", least, ">", 1)
    for dtype in ("float16", "float32"):
        rows = [row for row in results.rows if (row.variant, row.dtype) == (last, dtype)]
        worst = max(error for row in rows for error in row.errors.values())
        add(f"{dtype}: largest relative L2 error", worst, "<", ERROR_BOUNDS[dtype], "{:.1e}")
    memory = (peaks[last] / peaks[PEER]).max(axis=None)
    add("peak memory over torchvision's, at worst", memory, "≤", _MEMORY)
    return pd.DataFrame(lines, columns=["what", "target", "measured", "verdict"])


def by_case(results: Results, dtype: str, plain: Results | None = None) -> pd.DataFrame:
    """Return forward and backward µs: the last version's, torchvision's, and those of a `plain` convolution."""
    require_times(results)

    def both(times: pd.DataFrame) -> list[str]:
        return [f"{number(row.forward)} / {number(row.backward)}" for row in times.itertuples()]

    times, last = _table(results, "device_us"), results.subject_name
    ours, theirs = times[last][dtype], times[PEER][dtype]
    cases = [row.case for row in results.rows if (row.variant, row.dtype) == (last, dtype)]
    table = {
        "x → outputs": [_layer(case) for case in cases],
        "offset groups": [str(case["offset_groups"]) for case in cases],
        "perfkit µs": both(ours),
        "torchvision µs": both(theirs),
    }
    if plain is not None:
        table["plain conv µs"] = both(_table(plain, "device_us")[plain.baseline][dtype])
    for phase in ("forward", "total"):
        table[f"gain, {phase}"] = [ratio(gain) for gain in theirs[phase] / ours[phase]]
    return pd.DataFrame(table)


def by_clock(results: Results, wall: Sequence[WallTime]) -> pd.DataFrame:
    """Return float16's wall times in µs, and the gain over torchvision by the clock beside that in GPU time."""
    require_times(results)
    last, times = results.subject_name, _table(results, "device_us")
    names = {OP.identity(row.case): describe(row.case) for row in results.rows}
    times = times.loc[[names[OP.identity(found.case)] for found in wall]]
    table = {"x → outputs": [*(_layer(found.case) for found in wall), "geometric mean"]}
    for name in (OURS, PEER):
        pairs = ((found.us["forward"][name], found.us["total"][name]) for found in wall)
        table[f"{name} wall µs"] = [*(" / ".join(map(number, pair)) for pair in pairs), ""]
    for phase, by_wall in wall_gains(wall).items():
        on_gpu = times[PEER, "float16", phase] / times[last, "float16", phase]
        for clock, gains in (("GPU", on_gpu), ("wall", by_wall)):
            table[f"{clock} gain, {phase}"] = [gain_text(gain) for gain in (*gains, geometric_mean(gains))]
    return pd.DataFrame(table)


def wall_gains(wall: Sequence[WallTime]) -> pd.DataFrame:
    """Return a row for each case and a column for each phase. A wrong case has no gain."""
    gains = pd.DataFrame([{phase: us[PEER] / us[OURS] for phase, us in found.us.items()} for found in wall])
    return gains.where(pd.Series([found.error < ERROR_BOUNDS["float16"] for found in wall]), axis="index")


def gain_text(gain: float) -> str:
    return "WRONG" if pd.isna(gain) else ratio(gain)


def _layer(case: Case) -> str:
    return f"{case['x']} → {case['out_channels']}".replace(", ", ",")


def _table(results: Results, column: str) -> pd.DataFrame:
    """Return a row per case and a column per variant, dtype and phase. A version that failed has no value."""
    table = results.df
    values = table[column].where((table.status == "ok") | (table.role == "peer"))
    wide = table.assign(value=values).pivot(
        index="case", columns=["variant", "dtype", "phase"], values="value"
    )
    return wide.reindex(table.case.unique()).sort_index(axis="columns")


def _gain(times: pd.DataFrame, last: str, dtype: str, phase: str) -> float:
    return geometric_mean(times[PEER, dtype, phase] / times[last, dtype, phase])
