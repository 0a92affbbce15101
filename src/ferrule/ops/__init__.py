"""The built-in operators: a function for direct calls, and a plugin for every host."""

from ferrule.ops._attention import AttentionPlugin, attention
from ferrule.ops._deform_conv2d import DeformConv2dPlugin, deform_conv2d
from ferrule.ops._deformable_attention import DeformableAttentionPlugin, deformable_attention
from ferrule.ops._grid_sample import GridSamplePlugin, grid_sample
from ferrule.ops._nms import DynamicNmsPlugin, NmsPlugin, nms, nms_padded
from ferrule.ops._nonzero import NonZeroPlugin, nonzero, nonzero_padded
from ferrule.ops._roi_align import RoiAlignPlugin, roi_align
from ferrule.ops._scatter_reduce import ScatterReducePlugin, scatter_reduce
from ferrule.ops._unique import UniquePlugin, unique, unique_padded
from ferrule.ops.experts.call import quantized_experts
from ferrule.ops.experts.plugin import QuantizedExpertsPlugin
from ferrule.ops.matmul.call import quantized_matmul
from ferrule.ops.matmul.floats import FloatQuantizedMatmulPlugin
from ferrule.ops.matmul.integers import QuantizedMatmulPlugin
from ferrule.ops.matmul.w8a8.plugin import W8A8MatmulPlugin

__all__ = [
    "AttentionPlugin",
    "DeformConv2dPlugin",
    "DeformableAttentionPlugin",
    "DynamicNmsPlugin",
    "FloatQuantizedMatmulPlugin",
    "GridSamplePlugin",
    "NmsPlugin",
    "NonZeroPlugin",
    "QuantizedExpertsPlugin",
    "QuantizedMatmulPlugin",
    "RoiAlignPlugin",
    "ScatterReducePlugin",
    "UniquePlugin",
    "W8A8MatmulPlugin",
    "attention",
    "deform_conv2d",
    "deformable_attention",
    "grid_sample",
    "nms",
    "nms_padded",
    "nonzero",
    "nonzero_padded",
    "quantized_experts",
    "quantized_matmul",
    "roi_align",
    "scatter_reduce",
    "unique",
    "unique_padded",
]
