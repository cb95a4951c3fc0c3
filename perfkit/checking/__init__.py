"""Check a kernel's outputs and gradients for correctness. docs/checking.md states the rule."""

from perfkit.checking.finite_differences import gradcheck
from perfkit.checking.judge import Judge, check
from perfkit.checking.precision import Tolerance, tolerance
from perfkit.checking.result import Check

__all__ = ["Check", "Judge", "Tolerance", "check", "gradcheck", "tolerance"]
