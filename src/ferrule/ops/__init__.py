"""The built-in operators: a function for direct calls, and a plugin for every host."""

from ferrule.ops.attention import DeformableAttentionPlugin, deformable_attention
from ferrule.ops.distinct import UniquePlugin, unique, unique_padded
from ferrule.ops.grid_sampling import GridSamplePlugin, grid_sample
from ferrule.ops.matmul.call import quantized_matmul
from ferrule.ops.matmul.plugin import QuantizedMatmulPlugin
from ferrule.ops.non_zero import NonZeroPlugin, nonzero, nonzero_padded
from ferrule.ops.scattering import ScatterReducePlugin, scatter_reduce
from ferrule.ops.suppression import NmsPlugin, nms, nms_padded

__all__ = [
    "DeformableAttentionPlugin",
    "GridSamplePlugin",
    "NmsPlugin",
    "NonZeroPlugin",
    "QuantizedMatmulPlugin",
    "ScatterReducePlugin",
    "UniquePlugin",
    "deformable_attention",
    "grid_sample",
    "nms",
    "nms_padded",
    "nonzero",
    "nonzero_padded",
    "quantized_matmul",
    "scatter_reduce",
    "unique",
    "unique_padded",
]
