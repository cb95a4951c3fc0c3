"""Flags in, exit status out: 0 all is well, 1 a variant is wrong or crashed, or a regression, 2 bad input."""

from perfkit.cli.commands import app

__all__ = ["app"]
