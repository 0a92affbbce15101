"""Plugins in ONNX Runtime."""

from ferrule.hosts.onnxruntime.exporting import export

__all__ = ["export"]
