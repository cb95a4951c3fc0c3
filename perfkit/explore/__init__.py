"""Widgets over a sweep. No other package imports ipywidgets."""

from perfkit.explore.panel import Explorer, explore

__all__ = ["Explorer", "explore"]
