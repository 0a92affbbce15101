"""Layer normalisation of rows of any length, with a helper function and a heuristic."""

import numpy as np
import triton
import triton.language as tl

import ferrule


@triton.jit
def load_part(row, column, columns, IS_EVEN: tl.constexpr):
    part = tl.load(row + column) if IS_EVEN else tl.load(row + column, column < columns, other=0)
    return part.to(tl.float32)


@triton.heuristics({"IS_EVEN": lambda args: args["columns"] % args["BLOCK"] == 0})
@triton.jit
def layer_norm_kernel(
    x, gain, bias, y, columns, epsilon, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr
):
    x += tl.program_id(0) * columns
    y += tl.program_id(0) * columns
    lane = tl.arange(0, BLOCK)
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        sums += load_part(x, start + lane, columns, IS_EVEN)
    mean = tl.sum(sums) / columns
    for start in range(0, columns, BLOCK):
        centred = load_part(x, start + lane, columns, IS_EVEN) - mean
        squares += tl.where(start + lane < columns, centred * centred, 0.0)
    factor = tl.rsqrt(tl.sum(squares) / columns + epsilon)
    for start in range(0, columns, BLOCK):
        column = start + lane
        result = (load_part(x, column, columns, IS_EVEN) - mean) * factor
        result *= load_part(gain, column, columns, IS_EVEN)
        tl.store(y + column, result + load_part(bias, column, columns, IS_EVEN), column < columns)


@ferrule.plugin(namespace="acme_triton")
class LayerNorm:
    x = ferrule.Input("float32", "float16", ndim=2)
    gain = ferrule.Input(like="x", ndim=1)
    bias = ferrule.Input(like="x", ndim=1)
    epsilon: float = 1e-5

    def outputs(self, x, gain, bias):
        fits = (gain.size == x.shape[1]) & (bias.size == x.shape[1])
        ferrule.require(fits, f"x {x.shape} needs a gain and a bias for each column")
        return x

    def enqueue(self, x, gain, bias, y):
        layer_norm_kernel[(x.shape[0],)](x, gain, bias, y, x.shape[1], self.epsilon, BLOCK=1024)

    def reference(self, x, gain, bias):
        wide, count = x.astype(np.float64), max(x.shape[1], 1)
        centred = wide - wide.sum(-1, keepdims=True) / count
        deviation = np.sqrt((centred**2).sum(-1, keepdims=True) / count + self.epsilon)
        return (centred / deviation * gain + bias).astype(x.dtype)
