"""The built-in operators: a function for direct calls, and a plugin for every host."""

from ferrule.ops.matmul.call import quantized_matmul
from ferrule.ops.matmul.plugin import QuantizedMatmulPlugin
from ferrule.ops.non_zero import NonZeroPlugin, nonzero, nonzero_padded

__all__ = [
    "NonZeroPlugin",
    "QuantizedMatmulPlugin",
    "nonzero",
    "nonzero_padded",
    "quantized_matmul",
]
