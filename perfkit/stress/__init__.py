"""Search for the input that breaks a kernel. It only chooses the inputs, and the sweep engine checks them."""

from perfkit.stress.result import Finding, Stress
from perfkit.stress.search import stress

__all__ = ["Finding", "Stress", "stress"]
