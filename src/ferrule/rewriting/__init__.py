"""Rewrites the matmuls of an ONNX model as quantized plugins."""
