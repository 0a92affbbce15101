"""Each Triton plugin beside the launch that its kernels would get from Triton alone.

`new(shape, dtype)` makes a tensor for a launch. The plugins' host code has no part in these.
"""

import functools
import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import triton
import triton.language as tl
from foreign import unusual
from triton.tools.tensor_descriptor import TensorDescriptor

EXAMPLES = Path(__file__).parents[2] / "examples" / "triton"


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(f"triton_{name}", EXAMPLES / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def softmax(new, multiprocessors, x):
    (rows, columns), y = x.shape, new(x.shape, "float16")
    block = next(size for size in (256, 1024, 4096) if size >= columns)
    example("softmax").softmax_kernel[(rows,)](
        x, y, columns, columns, BLOCK=block, num_warps=8 if block == 4096 else 4
    )
    return [y]


def layer_norm(new, multiprocessors, x, gain, bias):
    (rows, columns), y = x.shape, new(x.shape, "float16")
    example("layer_norm").layer_norm_kernel[(rows,)](x, gain, bias, y, columns, 1e-5, BLOCK=1024)
    return [y]


def matmul(new, multiprocessors, a, b, configuration=0):
    (m, k), n, kernel = a.shape, b.shape[1], example("matmul").matmul_kernel
    c, meta = new((m, n), "float16"), kernel.configs[configuration].all_kwargs()
    grid = (triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"]))
    kernel.fn[grid](a, b, c, m, n, k, k, 1, n, 1, n, **meta)
    return [c]


def attention(new, multiprocessors, q, k, v):
    (heads, tokens, size), out = q.shape, new(q.shape, "float16")
    scale = float(1 / np.sqrt(np.float32(size)))
    example("attention").attention_kernel[(triton.cdiv(tokens, 64), heads)](
        q, k, v, out, tokens * size, tokens, size, scale,
        BM=64, BN=64, SIZE=64 if size <= 64 else 128, num_stages=2,
    )  # fmt: skip
    return [out]


def persistent_matmul(new, multiprocessors, x, w):
    (m, k), n = x.shape, w.shape[0]
    triton.set_allocator(lambda size, *_: new((size,), "uint8"))
    xs, ws = (TensorDescriptor(each, each.shape, [k, 1], [128, 64]) for each in (x, w))
    y, tiles = new((m, n), "float16"), triton.cdiv(m, 128) * triton.cdiv(n, 128)
    example("persistent_matmul").persistent_kernel[(min(multiprocessors, tiles),)](
        xs, ws, y, m, n, k, BM=128, BN=128, BK=64, num_warps=8
    )
    return [y]


def keep_positive(new, multiprocessors, x):
    """Its first output has the size of its bound."""
    n, kernels = math.prod(x.shape), example("keep_positive")
    grid = (triton.cdiv(n, 2048),)
    counts, kept, total = new(grid, "int32"), new((n,), "float32"), new((), "int32")
    kernels.count_kernel[grid](x, counts, n, BLOCK=2048)
    kernels.place_kernel[grid](x, counts, kept, total, n, BLOCK=2048)
    return [kept, total]


def mixed(new, multiprocessors, x):
    y = new(x.shape, "float32")
    unusual.mixed_kernel[x.shape[0], 1](
        x, None, y, tuple(x.shape), unusual.Line(2.0, -3), True, 5 << 32, 0.5, 1, 7 << 33,
        unusual.negated, tl.float32, launch_cooperative_grid=True, maxnreg=64,
    )  # fmt: skip
    return [y]


def padding(new, multiprocessors, x):
    (rows, columns), y = x.shape, new(x.shape[:1], "int32")
    xs = TensorDescriptor(x, x.shape, [columns, 1], [16, 64], padding="nan")
    unusual.padding_kernel.fn[(triton.cdiv(rows, 16),)](xs, y, rows, ROWS=16)
    return [y]


def early(new, multiprocessors, x):
    y = new(x.shape, "float32")
    unusual.early_kernel[(x.shape[0] // 1024,)](x, y, BLOCK=1024, num_ctas=2, launch_pdl=True)
    return [y]


@dataclass(frozen=True)
class Pair:
    launch: Callable
    plugin_name: str
    dtype: str
    aligned: list  # The inputs' shapes, with which Triton compiles one of the plugin's variants.
    ragged: list
    large: list | None = None  # For timing the examples.

    @property
    def name(self):
        return self.launch.__name__

    @property
    def creator(self):
        return getattr(example(self.name) if self.large else unusual, self.plugin_name)

    def inputs(self, shapes):
        random = np.random.default_rng(0)
        return [random.standard_normal(shape, np.float32).astype(self.dtype) for shape in shapes]


PAIRS = [
    Pair(softmax, "Softmax", "float16", [(48, 2064)], [(7, 131)], [(8192, 4096)]),
    Pair(
        layer_norm, "LayerNorm", "float16",
        [(48, 2048), (2048,), (2048,)], [(7, 1031), (1031,), (1031,)],
        [(8192, 4096), (4096,), (4096,)],
    ),
    Pair(
        matmul, "Matmul", "float16",
        [(144, 208), (208, 272)], [(33, 67), (67, 131)], [(4096, 4096)] * 2,
    ),
    Pair(
        attention, "CausalAttention", "float16",
        [(2, 144, 64)] * 3, [(3, 70, 36)] * 3, [(32, 2048, 128)] * 3,
    ),
    Pair(
        persistent_matmul, "PersistentMatmul", "float16",
        [(144, 208), (272, 208)], [(130, 72), (136, 72)], [(4096, 4096)] * 2,
    ),
    Pair(keep_positive, "KeepPositive", "float32", [(10320,)], [(4099,)], [(1 << 24,)]),
    Pair(mixed, "Mixed", "float32", [(16, 48)], [(3, 37)]),
    Pair(padding, "Padding", "bfloat16", [(48, 40)], [(21, 40)]),
    Pair(early, "Early", "float32", [(4096,)], [(1024,)]),
]  # fmt: skip
