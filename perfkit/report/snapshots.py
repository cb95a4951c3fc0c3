"""Plot the change in each run's time between two snapshots."""

from typing import Any

import pandas as pd
from matplotlib.ticker import FuncFormatter

from perfkit.report.style import GRID, INK, VERDICT_COLOURS, Plot, literal, tidy


def plot_speed_changes(table: pd.DataFrame, title: str, caption: str) -> Plot:
    """Draw each run's change in time against its noise. `table` is `Changes.df`."""
    judged = table[table.speedup.notna()].reset_index()
    if judged.empty:
        return Plot(
            "No run's speed was judged, so there is nothing to plot. The table says why.", 0.8, caption
        )
    figure = Plot(title, 2.0 + 0.3 * len(judged), caption)
    axes = tidy(figure.subplots())
    axes.use_sticky_edges = False
    change, noise = judged.after_ms / judged.before_ms - 1, judged.noise_ms / judged.before_ms
    axes.barh(judged.index, 2 * noise, 0.7, left=-noise, color=GRID, label="could be chance")
    axes.axvline(0, color=INK, lw=0.8)
    for verdict, rows in judged.groupby("speed"):
        marker: dict[str, Any] = {"mfc": "white", "mew": 1.5} if verdict == "inconclusive" else {}
        axes.plot(
            change[rows.index], rows.index, "o", color=VERDICT_COLOURS[verdict], label=verdict, **marker
        )
    axes.set_yticks(judged.index, map(literal, judged.run))
    axes.set(xlabel="change in time (to the right is slower)", ylim=(len(judged) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:+.0%}" if share else "0"))
    axes.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
