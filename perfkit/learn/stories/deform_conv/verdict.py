"""Compare the last version with torchvision, and with its targets."""

from statistics import geometric_mean

import pandas as pd

from perfkit.ops.deform_conv.investigation import LAST, PEER
from perfkit.plumbing.words import number, ratio
from perfkit.results import Results
from perfkit.results.recording import require_times

_GAINS = {
    ("float16", "forward"): 3.5,
    ("float16", "total"): 8,
    ("float32", "forward"): 1.5,
    ("float32", "total"): 3,
}
_ERRORS = {"float16": 2e-3, "float32": 2e-5}
_GAIN_ELSEWHERE, _MEMORY = 6, 1.25


def targets(results: Results, others: Results) -> pd.DataFrame:
    """Return each target beside what was measured: on the model cases, and on `others` that are outside them."""
    require_times(results)
    lines = []

    def add(what: str, found: float, sign: str, bound: float, text: str = "{:.3g}×") -> None:
        met = {"≥": found >= bound, ">": found > bound, "≤": found <= bound, "<": found < bound}[sign]
        lines.append((what, f"{sign} {text.format(bound)}", text.format(found), "met" if met else "MISSED"))

    times, peaks = (_table(results, column) for column in ("device_us", "peak_bytes"))
    for (dtype, phase), bound in _GAINS.items():
        add(f"{dtype}, {phase}: mean gain over torchvision", _gain(times, dtype, phase), "≥", bound)
    elsewhere = _gain(_table(others, "device_us"), "float16", "total")
    add("float16, total: the same on other shapes", elsewhere, "≥", _GAIN_ELSEWHERE)
    for phase in ("forward", "backward"):
        least = (times[LAST, "float32", phase] / times[LAST, "float16", phase]).min()
        add(f"{phase}: least gain of float16 over float32", least, ">", 1)
    for dtype, bound in _ERRORS.items():
        rows = [row for row in results.rows if (row.variant, row.dtype) == (LAST, dtype)]
        worst = max(error for row in rows for error in row.errors.values())
        add(f"{dtype}: largest relative L2 error", worst, "<", bound, "{:.1e}")
    memory = (peaks[LAST] / peaks[PEER]).max(axis=None)
    add("peak memory over torchvision's, at worst", memory, "≤", _MEMORY)
    return pd.DataFrame(lines, columns=["what", "target", "measured", "verdict"])


def by_case(results: Results, dtype: str, plain: Results | None = None) -> pd.DataFrame:
    """Return forward and backward µs: the last version's, torchvision's, and those of a `plain` convolution."""
    require_times(results)

    def both(times: pd.DataFrame) -> list[str]:
        return [f"{number(row.forward)} / {number(row.backward)}" for row in times.itertuples()]

    times = _table(results, "device_us")
    ours, theirs = times[LAST][dtype], times[PEER][dtype]
    cases = [row.case for row in results.rows if (row.variant, row.dtype) == (LAST, dtype)]
    table = {
        "x → outputs": [f"{case['x']} → {case['out_channels']}".replace(", ", ",") for case in cases],
        "offset groups": [str(case["offset_groups"]) for case in cases],
        "perfkit µs": both(ours),
        "torchvision µs": both(theirs),
    }
    if plain is not None:
        table["plain conv µs"] = both(_table(plain, "device_us")[plain.baseline][dtype])
    for phase in ("forward", "total"):
        table[f"gain, {phase}"] = [ratio(gain) for gain in theirs[phase] / ours[phase]]
    return pd.DataFrame(table)


def _table(results: Results, column: str) -> pd.DataFrame:
    """Return a row per case and a column per variant, dtype and phase. A version that failed has no value."""
    table = results.df
    values = table[column].where((table.status == "ok") | (table.role == "peer"))
    wide = table.assign(value=values).pivot(
        index="case", columns=["variant", "dtype", "phase"], values="value"
    )
    return wide.reindex(table.case.unique()).sort_index(axis="columns")


def _gain(times: pd.DataFrame, dtype: str, phase: str) -> float:
    return geometric_mean(times[PEER, dtype, phase] / times[LAST, dtype, phase])
