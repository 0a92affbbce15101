"""A linear layer with a bias and ReLU, on tensor cores."""

import numpy as np

import ferrule
from ferrule import Config, tile
from ferrule import lang as T

HOPPER_TILES = ((128, 256), (256, 128), (256, 160), (128, 192))


def on_hopper(target, x):
    return target.arch == "sm_90a" and x.dtype != "float32"


def suits_float32(target, x, BK):
    """On Hopper a depth of 32 would spill registers."""
    depth = 16 if target.arch == "sm_90a" else 32
    return x.dtype == "float32" and depth == BK


def duration(y, rows, columns):
    """Tiles run in waves of 132, and each takes as long as its products and its loads."""
    tiles = T.ceildiv(y.shape[0], rows) * T.ceildiv(y.shape[1], columns)
    return T.ceildiv(tiles, 132) * (rows * columns + 32 * (rows + columns))


def is_quickest(x, y, BM, BN):
    has_aligned_rows = x.shape[1] % 8 == 0  # Otherwise threads copy them, in place of TMA.
    quickest = min(duration(y, *shape) for shape in (*HOPPER_TILES, (128, 128)))
    return has_aligned_rows and duration(y, BM, BN) == quickest


@ferrule.tune(
    *(
        Config(BM=m, BN=n, BK=64, WARPS=8, when=on_hopper, prefer=is_quickest)
        for m, n in HOPPER_TILES
    ),
    Config(BM=128, BN=128, BK=64, WARPS=4, when=lambda x: x.dtype != "float32"),
    Config(BM=128, BN=128, BK=16, WARPS=8, when=suits_float32),
    Config(BM=128, BN=128, BK=32, WARPS=8, when=suits_float32),
)
@T.jit
def linear_relu(
    x: T.Buffer,
    w: T.Buffer,
    bias: T.Buffer,
    y: T.Buffer,
    BM: T.constexpr,
    BN: T.constexpr,
    BK: T.constexpr,
    WARPS: T.constexpr,
):
    for m, n in tile.blocks(y.shape, (BM, BN), warps=WARPS):
        sums, biases = tile.zeros((BM, BN)), tile.load(bias, n, BN)
        for k in range(0, x.shape[1], BK):
            sums += tile.load(x, (m, k), (BM, BK)) @ tile.load(w, (n, k), (BN, BK)).T
        tile.store(y, (m, n), T.max(sums + biases, 0))


@ferrule.plugin(namespace="example")
class LinearRelu:
    """relu(x @ w.T + bias)."""

    x = ferrule.Input("float16", "bfloat16", "float32", ndim=2)
    w = ferrule.Input(like="x", ndim=2)
    bias = ferrule.Input(like="x", ndim=1)

    def outputs(self, x, w, bias):
        fits = (w.shape[1] == x.shape[1]) & (bias.shape[0] == w.shape[0])
        ferrule.require(fits, f"w {w.shape} must fit x {x.shape} and bias {bias.shape}")
        return ferrule.TensorSpec((x.shape[0], w.shape[0]), x.dtype)

    def enqueue(self, x, w, bias, y):
        linear_relu(x, w, bias, y)

    def reference(self, x, w, bias):
        x64, w64, bias64 = (array.astype(np.float64) for array in (x, w, bias))
        return np.fmax(x64 @ w64.T + bias64, 0).astype(x.dtype)

    @staticmethod
    def examples(rng):
        for m, n, k in ((130, 72, 136), (33, 70, 45)):
            shapes = (m, k), (n, k), (n,)
            yield {}, tuple(rng.standard_normal(shape).astype(np.float16) for shape in shapes)


if __name__ == "__main__":
    ones = np.ones((2, 100), np.float32)
    print(LinearRelu()(ones, ones, np.float32([1, -200])))
