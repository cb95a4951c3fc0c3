"""A tuning's figure and its report."""

import ast
import dataclasses
import math
import os
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm

from perfkit.compare import compare
from perfkit.plumbing.words import clipped, number, plural
from perfkit.report.description import Tables
from perfkit.report.export import as_csv
from perfkit.report.folder import write_export
from perfkit.report.heatmap import ink_on
from perfkit.report.markdown import bullets, code, fenced, page, table, text
from perfkit.report.rerun import listed_cases
from perfkit.report.scales import plain_ticks, round_ticks
from perfkit.report.style import BLUE, GREY, INK, ORANGE, RED, Plot, images, literal, tidy
from perfkit.results.private import publishable, without_real_paths
from perfkit.tune import Tuning
from perfkit.tune.ranking import ranked
from perfkit.tune.space import value_text

_MOST_CELLS = 12  # along a side of a heat map, for a number to fit in each
_LONGEST_CODE = 10_000  # characters of a list in the code that runs it again


def plot_tuning(tuning: Tuning, case: int | None = None) -> Plot:
    """Draw a heat map for two knobs, and otherwise a panel for each knob with a dot for each setting."""
    if case is not None and case not in range(len(tuning.cases)):
        raise ValueError(f"case is a position in best, from 0 to {len(tuning.cases) - 1}, not {case!r}.")
    cases, caption = tuning.cases if case is None else [tuning.cases[case]], tuning.sweep.provenance
    if tuning.is_unsettled or not (times := ranked(cases)):
        advice = " plot(0) draws the first case." if case is None and ranked(cases[:1]) else ""
        return Plot(f"{tuning.sweep.op}: no times to show\n{tuning.headline}{advice}", 1.5, caption)
    failed: dict[str, str] = {
        name: row.shown_status for rows in cases for name, row in rows.items() if row.status != "ok"
    }
    (best, least_us), most_us = next(iter(times.items())), max(times.values())
    title = f"{tuning.sweep.op}: {best} is the fastest of {plural(len(tuning.settings), 'setting')}"
    if len(times) > 1 and least_us:
        title += f", and the slowest right one takes {most_us / least_us:,.1f}× as long"
    point = tuning.summary.iloc[case or 0]
    where = f"{point['case']} {point['dtype']}" if len(cases) == 1 else f"Summed over {len(cases):,} cases"
    varied = [knob for knob, values in tuning.space.items() if len(values) > 1] or list(tuning.space)
    is_grid = len(varied) == 2 and all(len(tuning.space[knob]) <= _MOST_CELLS for knob in varied)
    figure = Plot(title, 4.8 if is_grid else 2 + 2.2 * math.ceil(len(varied) / 3), f"{where}. {caption}")
    (_heat_map if is_grid else _panels)(figure, tuning, varied, times, failed)
    return figure


def _places(tuning: Tuning, knob: str) -> tuple[list[str], dict[str, int]]:
    """Return the labels along a knob's axis, and each setting's place on it."""
    texts = [value_text(value) for value in tuning.space[knob]]
    places = {name: texts.index(value_text(setting[knob])) for name, setting in tuning.settings.items()}
    return [literal(clipped(label, 16)) for label in texts], places


def _heat_map(
    figure: Plot, tuning: Tuning, knobs: list[str], times: dict[str, float], failed: dict[str, str]
) -> None:
    axes = tidy(figure.subplots())
    (across, columns), (up, rows) = (_places(tuning, knob) for knob in knobs)
    cells = np.full((len(up), len(across)), np.nan)
    cells[[rows[name] for name in times], [columns[name] for name in times]] = list(times.values())
    least_us = min(times.values()) or 1
    scale = LogNorm(least_us, max(*times.values(), 2.5 * least_us))
    mesh = axes.pcolormesh(cells, norm=scale, cmap="Blues_r", edgecolors="white", linewidth=0.5)
    bar = figure.colorbar(mesh, label="time, µs (a blank cell was ruled out)", pad=0.02)
    round_ticks(bar.ax.yaxis, least_us, max(times.values()))
    for name in [*times, *failed]:
        words = number(times[name]) if name in times else failed[name].replace(" ", "\n")
        colour = ink_on(mesh.cmap(scale(times[name]))) if name in times else RED
        label = axes.text(
            columns[name] + 0.5, rows[name] + 0.5, words, ha="center", va="center", color=colour
        )
        label.set(size=9 if len(across) < 9 else 7, in_layout=False)
        if name == next(iter(times)):
            label.set(color=INK, weight="bold", bbox={"facecolor": ORANGE, "edgecolor": "none", "pad": 2})
    for side, labels, knob in ((axes.xaxis, across, knobs[0]), (axes.yaxis, up, knobs[1])):
        side.set_ticks(np.arange(len(labels)) + 0.5, labels)
        side.set_label_text(literal(knob))


def _panels(
    figure: Plot, tuning: Tuning, knobs: list[str], times: dict[str, float], failed: dict[str, str]
) -> None:
    across = 2 if len(knobs) == 4 else min(len(knobs), 3)
    panels = figure.subplots(math.ceil(len(knobs) / across), across, sharey=True, squeeze=False)
    (best, least_us), most_us = next(iter(times.items())), max(times.values())
    shifts = np.random.default_rng(0).uniform(-0.2, 0.2, len(tuning.settings)) * (len(knobs) > 1)
    shift = dict(zip(tuning.settings, shifts, strict=True))
    for axes, knob in zip(map(tidy, panels.flat), knobs, strict=False):
        labels, places = _places(tuning, knob)
        fastest = dict.fromkeys(range(len(labels)), math.nan)
        fastest |= {places[name]: time_us for name, time_us in reversed(times.items())}
        axes.scatter([places[n] + shift[n] for n in times], list(times.values()), 10, GREY, label="a setting")
        axes.plot(list(fastest.values()), "o-", color=BLUE, ms=4, label="the fastest with this value")
        axes.scatter(
            places[best], least_us, 160, ORANGE, marker="*", edgecolors=INK, zorder=3, label="the best"
        )
        if failed:
            top, xs = axes.get_xaxis_transform(), [places[name] + shift[name] for name in failed]
            axes.plot(xs, [0.97] * len(xs), "x", color=RED, ms=5, transform=top, label="failed (no time)")
        step = math.ceil(len(labels) * across / 24)
        is_crowded = len(labels[::step]) * max(map(len, labels)) * across > 70
        axes.set_xticks(range(0, len(labels), step), labels[::step], rotation=45 if is_crowded else 0)
        axes.set(xlabel=literal(knob), xlim=(-0.5, len(labels) - 0.5), yscale="log")
        axes.set_ylabel("time, µs" if axes in panels[:, 0] else "")
    for axes in panels.flat[len(knobs) :]:
        axes.remove()
    first, room = panels[0, 0], max(most_us / (least_us or 1), 2) ** 0.1
    first.set_ylim((least_us or 0.1) / room, (most_us or 1) * room**2)
    if most_us < 4 * least_us:  # too narrow for the ticks of a log scale
        first.set_yscale("linear")
        plain_ticks(first.yaxis)
    else:
        round_ticks(first.yaxis, least_us, most_us)
    legend = first.legend(ncols=4, frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1))
    legend.set_in_layout(False)
    first.set_title(" ", pad=12)  # which keeps room for the legend


def export_tuning(tuning: Tuning, folder: str | os.PathLike[str]) -> Path:
    """Write the export in `folder`, and return it."""
    settings = {without_real_paths(name): setting for name, setting in tuning.settings.items()}
    tuning = dataclasses.replace(tuning, sweep=publishable(tuning.sweep), settings=settings)
    results, summary = tuning.results, tuning.summary
    verdict, _, details = tuning.headline.partition(": ")
    opening = [f"## {text(f'{results.op}: {results.subject or tuning.variant}')}"]
    opening += [f"**{verdict}:** {text(details, 800)}", *(text(note, 500) for note in tuning.notes)]
    opening.append(text(results.provenance, 700))
    lines = (
        [[text(cell) if isinstance(cell, str) else cell for cell in line]]
        for line in summary.to_numpy(object)
    )
    sections = [table("The best setting for each case", list(summary), lines, "settings.csv")]
    if tuning.winner:
        comparison = compare(results)
        tables = Tables(comparison)
        times = tables.times(gated=True)
        sections.append(times and dataclasses.replace(times, title=f"Time of {text(comparison.subject)}"))
        sections += [tables.peer_and_limit(), tables.accuracy(), tables.throughput()]
        sections += [tables.environment(), tables.kernels()]
    sections.append(bullets("Settings that failed", tuning.failures, "settings.csv"))
    report = page("\n\n".join(opening), filter(None, sections), f"### To run it again\n\n{_rerun(tuning)}")
    files = {"report.md": report.encode(), "results.json": results.as_json().encode()}
    files["settings.csv"] = as_csv(tuning.df.map(without_real_paths))
    if tuning.winner:
        files |= images(plot_tuning(tuning), "space")
    return write_export(folder, files, "report")


def _rerun(tuning: Tuning) -> str:
    results, space = tuning.sweep, tuning.space
    parts = {"space": repr(space), "cases": listed_cases(results)}
    options = f"variant={tuning.variant!r}, cache={results.cache!r}"
    options += "" if results.environment.gpu else ", device='cpu'"
    if len(tuning.settings) < math.prod(map(len, space.values())):
        parts["allowed"] = repr([tuple(setting.values()) for setting in tuning.settings.values()])
        options += ", constraints=lambda **setting: tuple(setting.values()) in allowed"
    own = [name for name, source in parts.items() if len(source) > _LONGEST_CODE or not _is_literal(source)]
    if "allowed" in own:
        options = options.partition(", constraints=")[0] + ", constraints=constraints"
    lines = [
        "import perfkit as pk",
        "",
        *(f"{name} = {source}" for name, source in parts.items() if name not in own),
    ]
    call = f"pk.tune(op, space, cases, {options}).export('rerun')"
    lines.append(f"with pk.emulate():\n    {call}" if results.emulated else call)
    yours = "".join(f" and your own `{name.replace('allowed', 'constraints')}`" for name in own)
    lead = f"With `op` as the `pk.Op` named {code(results.op)}{yours}:"
    return f"{lead}\n\n{fenced(without_real_paths(chr(10).join(lines)), 'python')}"


def _is_literal(source: str) -> bool:
    try:
        ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return False
    return True
