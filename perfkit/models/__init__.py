"""Divergence and profile of a whole model. The only room that imports onnx and onnxruntime."""
