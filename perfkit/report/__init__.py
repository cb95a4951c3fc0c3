"""Figures and Markdown from results. No other package imports matplotlib."""

from perfkit.plumbing.tables import readable
from perfkit.report.checks import plot_check, plot_tolerance
from perfkit.report.depth import plot_backends, plot_divergence
from perfkit.report.explanations import plot_explanations
from perfkit.report.export import export_comparison, export_results
from perfkit.report.hardware import plot_limits, plot_multiprocessors
from perfkit.report.heatmap import plot_gain_map
from perfkit.report.profile import plot_profile
from perfkit.report.several import export_comparisons, export_overview
from perfkit.report.snapshots import plot_speed_changes
from perfkit.report.speedups import plot_comparison
from perfkit.report.style import Plot, export_figure
from perfkit.report.times import plot_kernels, plot_results
from perfkit.report.tuning import export_tuning, plot_tuning

__all__ = [
    "Plot",
    "export_comparison",
    "export_comparisons",
    "export_figure",
    "export_overview",
    "export_results",
    "export_tuning",
    "plot_backends",
    "plot_check",
    "plot_comparison",
    "plot_divergence",
    "plot_explanations",
    "plot_gain_map",
    "plot_kernels",
    "plot_limits",
    "plot_multiprocessors",
    "plot_profile",
    "plot_results",
    "plot_speed_changes",
    "plot_tolerance",
    "plot_tuning",
    "readable",
]
