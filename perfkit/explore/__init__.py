"""Widgets over a sweep. The only room that imports ipywidgets."""

from perfkit.explore.panel import Explorer, explore

__all__ = ["Explorer", "explore"]
