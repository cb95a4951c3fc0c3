"""Divergence and profile of a whole model. The only room that imports onnx and onnxruntime."""

from perfkit.models.backend import Backend
from perfkit.models.comparing import compare_backends, diverge
from perfkit.models.divergence import Backends, Divergence

__all__ = ["Backend", "Backends", "Divergence", "compare_backends", "diverge"]
