"""Softmax along rows. Each row is read once, and stays in a CTA's registers."""

import math

import numpy as np

import ferrule
from ferrule import Config, tile
from ferrule import lang as T


@ferrule.tune(
    Config(ROWS=4, WIDTH=1024, WARPS=4, when=lambda x: x.shape[1] <= 1024),
    Config(ROWS=1, WIDTH=4096, WARPS=4, when=lambda x: x.shape[1] <= 4096),
    Config(ROWS=1, WIDTH=16384, WARPS=16),
)
@T.jit
def softmax(x: T.Buffer, y: T.Buffer, ROWS: T.constexpr, WIDTH: T.constexpr, WARPS: T.constexpr):
    for row in tile.blocks(len(x), ROWS, warps=WARPS):
        values = tile.load(x, (row, 0), (ROWS, WIDTH), fill=-math.inf).astype("float32")
        powers = T.cuda.fast_exp2((values - values.max(1, keepdims=True)) * math.log2(math.e))
        tile.store(y, (row, 0), powers * (1 / powers.sum(1, keepdims=True)))


@ferrule.plugin(namespace="example")
class Softmax:
    """The softmax of each row."""

    x = ferrule.Input("float32", "float16", ndim=2)

    def outputs(self, x):
        ferrule.require(x.shape[1] <= 16384, f"a row has at most 16384 values, not {x.shape[1]}")
        return x

    def enqueue(self, x, y):
        softmax(x, y)

    def reference(self, x):
        wide = x.astype(np.float64)
        powers = np.exp(wide - wide.max(axis=1, keepdims=True, initial=-np.inf))
        return (powers / powers.sum(axis=1, keepdims=True)).astype(x.dtype)
