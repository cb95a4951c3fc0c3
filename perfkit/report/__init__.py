"""Figures and tables from results. The only room that imports matplotlib."""
