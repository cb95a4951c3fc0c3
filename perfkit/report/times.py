"""Figures of a sweep's times."""

import itertools
import statistics

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perfkit.plumbing.words import clipped, first_few, number, ratio
from perfkit.report.scales import left_labels, legend_above, plain_ticks, right_labels, round_ticks
from perfkit.report.style import (
    BLUE,
    GREEN,
    GREY,
    GRID,
    INK,
    ORANGE,
    PEER_STYLES,
    RED,
    SKY,
    Plot,
    case_name,
    literal,
    tidy,
)
from perfkit.results import Results
from perfkit.results.display import chosen_cases
from perfkit.results.missing import NEEDS_CUPTI, by_events, untimed
from perfkit.results.rows import FAILED, NOT_COMPILED, POINT, compiler_line, with_shown_statuses

_MOST_CASES = 40


def plot_results(results: Results) -> Plot:
    """Draw total time beside the limit: by variant for one case, and by case for several."""
    if not results.timed:
        headline = results.headline
        return Plot(f"{results.op}: no times to show\n{headline}", 1.3, results.provenance_after(headline))
    shown, left_out = chosen_cases(results, _MOST_CASES)
    table = with_shown_statuses(shown.df)
    caption = " ".join(filter(None, [results.provenance, untimed(shown.rows), *left_out]))
    draw = _by_variant if len(table[POINT].drop_duplicates()) == 1 else _by_case
    return draw(results, table, caption)


def _title(results: Results, claim: str) -> str:
    if results.stale:
        return f"An earlier version of the code: {claim}"
    own = [row for row in results.rows if row.variant == results.subject_name]
    if caveats := sorted({row.caveat for row in own} - {""}):
        claim += f" ({'; '.join(caveats)})"
    if any(row.status == "unchecked" for row in own):
        claim = f"UNCHECKED: {claim}"
    claim = f"{claim}\n{compiler_line(own)}".strip()
    return f"Unfinished: {claim}" if results.unfinished else claim


def _by_variant(results: Results, table: pd.DataFrame, caption: str) -> Plot:
    totals = table[table.phase == "total"].set_index("variant")
    point = f"{totals.case.iloc[0]} {totals.dtype.iloc[0]}"
    title = _title(results, _one_case_claim(results))
    figure = Plot(title, 1.9 + 0.34 * len(totals), f"{point}. {caption}")
    names = [
        name if status == "ok" else f"{name} ({status.upper()})" for name, status in totals.status.items()
    ]
    axes = _time_axes(figure, names, table)
    for tick, name in zip(axes.get_yticklabels(), totals.index, strict=True):
        tick.set(fontweight="bold" if name == results.subject_name else "normal")
    places = np.arange(len(totals))
    for phase, marker in (("forward", ">"), ("backward", "<")):
        times = table[table.phase == phase].set_index("variant").device_us.reindex(totals.index)
        if (table.phase == "backward").any():
            axes.scatter(times, places, marker=marker, s=30, color="none", edgecolors="#555555", label=phase)
    for role, colour, label in (("variant", BLUE, "total"), ("peer", ORANGE, "total, peer")):
        if (chosen := totals.role == role).any():
            axes.scatter(totals.device_us[chosen], places[chosen], s=60, color=colour, label=label, zorder=3)
    if totals.limit_us.notna().any():
        axes.axvline(totals.limit_us.max(), color=GREEN, linestyle="--", label="limit of the total")
        axes.scatter(totals.limit_us.max(), 0, s=0)  # a line alone does not widen a log axis
    blanks = totals.status.map({"ok": "right, not timed"}).fillna("")
    right_labels(
        axes, [f"{number(us)} µs" if us >= 0 else blanks[name] for name, us in totals.device_us.items()]
    )
    legend_above(axes, "center", 0.5, columns=5)
    return figure


def _one_case_claim(results: Results) -> str:
    name, lines = results.subject_name, results.summary().query("status != 'not recorded'")
    if lines.empty:
        return f"{name} is not recorded"
    line = with_shown_statuses(lines).iloc[0]
    if line.status == NOT_COMPILED:
        return f"{name} {NOT_COMPILED.upper()}"
    if line.status not in ("ok", "unchecked"):
        return f"{name} {'has' if line.status == 'crashed' else 'is'} {line.status.upper()}"
    if pd.isna(line.device_us):
        return f"{name} is right, and was not timed"
    others = {results.baseline: line.speedup} if name != results.baseline else {}
    others[line.best_peer] = line.vs_best_peer
    facts = [f"{ratio(gain)} the speed of {other}" for other, gain in others.items() if gain > 0]
    share = f", {line.share_of_limit:.0%} of the limit" if line.share_of_limit > 0 else ""
    return f"{name} takes {number(line.device_us)} µs{share}\n{', '.join(facts)}".strip()


def _many_cases_claim(results: Results, summary: pd.DataFrame) -> str:
    name, summary = results.subject_name, summary[summary.status != "not recorded"]
    if failures := sorted(summary.status[summary.status.isin(FAILED)], reverse=True):
        how = " or ".join(dict.fromkeys(failures))
        return f"{name}: {how.upper()} in {len(failures):,} of {len(summary):,} cases"
    beside_peer = summary[summary.vs_best_peer > 0]
    if beside_peer.empty:
        return f"{results.op}: total time of {name}, by case"
    gains, peers = beside_peer.vs_best_peer, list(beside_peer.best_peer.unique())
    who = peers[0] if len(peers) == 1 else f"each case's best peer ({first_few(peers)})"
    mean = ratio(statistics.geometric_mean(gains))
    return f"{name} has {mean} the speed of {who}\n(geometric mean; {ratio(gains.min())} at worst)"


def _by_case(results: Results, table: pd.DataFrame, caption: str) -> Plot:
    totals = table[table.phase == "total"]
    points = totals.drop_duplicates(POINT)
    roles = dict(zip(totals.variant, totals.role, strict=True))
    timed = list(totals.dropna(subset="device_us").variant.unique())
    subject, summary = results.subject_name, with_shown_statuses(results.summary())
    figure = Plot(_title(results, _many_cases_claim(results, summary)), 2.1 + 0.32 * len(points), caption)
    names = [f"{clipped(case_name(row.label, row.case), 48)}, {row.dtype}" for row in points.itertuples()]
    axes = _time_axes(figure, names, totals)

    places = np.arange(len(points))
    others = [name for name in timed if name not in (subject, results.baseline)]
    variants = [name for name in others if roles[name] == "variant"]
    peers = [name for name in others if roles[name] == "peer"]
    styles = [(name, GREY, "s") for name in timed if name == results.baseline != subject]
    styles += [(name, SKY, ".") for name in variants]
    styles += [(name, *style) for name, style in zip(peers, itertools.cycle(PEER_STYLES))]
    for name, colour, marker in [*styles, (subject, BLUE, "o")]:
        rows = points[POINT].merge(totals[totals.variant == name], how="left", on=POINT)
        label = literal(name) if marker != "." else "other variants" if name == variants[0] else None
        axes.scatter(rows.device_us, places, color=colour, marker=marker, s=36, label=label, zorder=3)
        wrong = rows.status == "wrong"
        axes.scatter(rows.device_us[wrong], places[wrong], color=RED, marker="x", s=90, zorder=4)
    if (totals.status == "wrong").any():
        axes.scatter([], [], color=RED, marker="x", label="wrong")
    if points.limit_us.notna().any():
        axes.scatter(points.limit_us, places, color=GREEN, marker="|", s=220, label="limit", zorder=2)
    lines = points[POINT].merge(summary, how="left", on=POINT).fillna({"status": "not run"})
    verdicts = [
        ratio(line.vs_best_peer) if line.vs_best_peer > 0 else line.status for line in lines.itertuples()
    ]
    if "caveat" in lines:
        verdicts = [
            ", ".join(filter(None, parts)) for parts in zip(verdicts, lines.caveat.fillna(""), strict=True)
        ]
    right_labels(axes, verdicts)
    legend_above(axes, "right", 1.1, columns=4)
    return figure


def plot_kernels(results: Results, variant: str) -> Plot:
    """Draw the kernels that one variant ran, in order, for results that hold one case."""
    kernels = results.kernels[lambda table: table.variant == variant]
    rows = [row for row in results.rows if row.variant == variant]
    if kernels.empty and len(rows) == 1 and (by_events(rows) or not rows[0].timings):
        why = NEEDS_CUPTI if by_events(rows) else untimed(rows)
        return Plot(f"The kernels of {variant} cannot be shown", 1.3, f"{why} {results.provenance}".strip())
    if len(kernels[POINT].drop_duplicates()) != 1:
        raise ValueError(
            f"There must be one case with a kernel list for {variant!r}. Narrow them with select()."
        )
    largest = kernels.loc[kernels.device_us.idxmax()]
    share = largest.device_us / kernels.device_us.sum()
    caption = f"{largest.case} {largest['dtype']}. {results.provenance}"
    if by_events(rows):
        caption = f"One pass is left out, since it was timed without CUPTI. {caption}"
    figure = Plot(
        f"{variant}: {largest['name']} is {share:.1%} of the time", 1.6 + 0.34 * len(kernels), caption
    )
    names = [
        f"{row.phase}: {row.name}" + (f" ({row.calls:g} calls)" if row.calls != 1 else "")
        for row in kernels.itertuples()
    ]
    axes = _time_axes(figure, names, kernels)
    colours = [BLUE if kind == "kernel" else RED for kind in kernels.kind]
    axes.scatter(kernels.device_us, range(len(kernels)), color=colours, s=60, zorder=3)
    for label, kind in zip(axes.get_yticklabels(), kernels.kind, strict=True):
        label.set(color=INK if kind == "kernel" else RED)
    right_labels(axes, [f"{number(us)} µs" for us in kernels.device_us])
    return figure


def _time_axes(figure: Plot, names: list[str], table: pd.DataFrame) -> Axes:
    """Return axes with a row for each name and time across, on a log scale if it spans decades."""
    axes = tidy(figure.subplots())
    left_labels(axes, names)
    axes.grid(color=GRID)
    methods = set(table.method.dropna()) if "method" in table else set()
    what = "wall time" if methods == {"wall"} else "CUDA event time" if methods == {"events"} else "GPU time"
    low, high = table.device_us.min(), table.device_us.max()
    if high > 12 * low > 0:
        axes.set(xscale="log", xlabel=f"{what}, µs (log scale)")
        round_ticks(axes.xaxis, low, high)
    else:
        axes.set(xlim=(0, 1.06 * high if high > 0 else 1), xlabel=f"{what}, µs")
        plain_ticks(axes.xaxis)
    return axes
