"""Rewrites the nodes of an ONNX model as built-in plugins."""
