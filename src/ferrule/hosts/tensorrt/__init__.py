"""Plugins in TensorRT, and TensorRT's plugins in Ferrule."""

from ferrule.hosts.tensorrt.exporting import export
from ferrule.hosts.tensorrt.hosting import open_library
from ferrule.hosts.tensorrt.networks import add_plugin
from ferrule.onnx_files.plugin_nodes import make_node

__all__ = ["add_plugin", "export", "make_node", "open_library"]
