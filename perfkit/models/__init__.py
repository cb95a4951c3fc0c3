"""Compare, profile and snapshot whole models. Only this package imports onnx and onnxruntime."""

from perfkit.models.divergence.backend import Backend
from perfkit.models.divergence.result import Backends, Divergence
from perfkit.models.divergence.run import compare_backends, diverge

__all__ = ["Backend", "Backends", "Divergence", "compare_backends", "diverge"]
