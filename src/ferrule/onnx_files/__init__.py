"""All that Ferrule knows of ONNX's tensors, nodes and graphs."""
