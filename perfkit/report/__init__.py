"""Figures and tables from results. The only room that imports matplotlib."""

from perfkit.report.hardware import plot_limits, plot_multiprocessors
from perfkit.report.heatmap import plot_gain_map
from perfkit.report.style import export_figure
from perfkit.report.tables import readable
from perfkit.report.times import plot_kernels, plot_results

__all__ = [
    "export_figure",
    "plot_gain_map",
    "plot_kernels",
    "plot_limits",
    "plot_multiprocessors",
    "plot_results",
    "readable",
]
