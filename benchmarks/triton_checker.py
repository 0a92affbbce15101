"""The CPU time of Triton kernels in Triton's interpreter, under the checker, and unchecked.

Needs Triton and PyTorch, but no GPU. The time to compile is left out.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np
import triton
import triton.language as tl
from timing import print_table

import ferrule
import ferrule.foreign
from ferrule import lang as T


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    i = tl.program_id(0) * n + column
    row = tl.load(x + i, column < n, float("-inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + i, powers / tl.sum(powers), column < n)


@triton.jit
def matmul(a, b, out, N: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, N, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * N + k[None, :], k[None, :] < N, 0.0)
        sums += tl.dot(left, tl.load(b + k[:, None] * N + columns, k[:, None] < N, 0.0))
    tl.store(out + rows * N + columns, sums)


@triton.jit
def attention(q, k, v, out, N: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.program_id(1) * N * D + tl.arange(0, BLOCK)[:, None] * D + tl.arange(0, D)[None, :]
    query = tl.load(q + tile + tl.program_id(0) * BLOCK * D)
    top, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, N, BLOCK):
        scores = tl.dot(query, tl.trans(tl.load(k + tile + start * D))) * 0.125
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(tl.float16), tl.load(v + tile + start * D), mixed * fade[:, None])
    tl.store(out + tile + tl.program_id(0) * BLOCK * D, mixed / total[:, None])


VECTOR, ROWS = T.Buffer(("n",)), T.Buffer((512, "n"))
MATRIX, HEADS = T.Buffer((512, 512), "float16"), T.Buffer((4, 512, 64), "float16")


def run_add(x: VECTOR, y: VECTOR, out: VECTOR):
    add[(1024,)](x, y, out, x.shape[0], BLOCK=1024)


def run_softmax(x: ROWS, out: ROWS):
    softmax[(512,)](x, out, x.shape[1], BLOCK=1024)


def run_matmul(a: MATRIX, b: MATRIX, out: MATRIX):
    matmul[(8, 8)](a, b, out, 512, BLOCK=64, DEPTH=32)


def run_attention(q: HEADS, k: HEADS, v: HEADS, out: HEADS):
    attention[(8, 4)](q, k, v, out, 512, 64, BLOCK=64)


CASES = {
    "add, 2^20 float32": (run_add, 3, (1 << 20,), "float32"),
    "softmax, 512 x 1024 float32": (run_softmax, 2, (512, 1024), "float32"),
    "softmax, 512 x 781 float32": (run_softmax, 2, (512, 781), "float32"),
    "matmul, 512^3 float16": (run_matmul, 3, (512, 512), "float16"),
    "attention, 4 x 512 x 64 float16": (run_attention, 4, (4, 512, 64), "float16"),
}


def arrays(count, shape, dtype):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for _ in range(count)]


def milliseconds(function, arguments, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return 1e3 * min(times)


def interpret():
    import torch

    results = []
    for function, *layout in CASES.values():
        tensors = [torch.from_numpy(x) for x in arrays(*layout)]
        results.append((milliseconds(function, tensors, 1), tensors[-1].flatten()[::997].tolist()))
    print(json.dumps(results))


def main():
    # Idle threads spin, which would count as CPU time.
    os.environ.update(FERRULE_NUM_THREADS="1", OMP_NUM_THREADS="1")
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    interpreted = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    rows = []
    for (name, (function, *layout)), (slow, sample) in zip(CASES.items(), interpreted, strict=True):
        times = []
        for check in (True, False):
            given = arrays(*layout)
            compiled = ferrule.compile(T.prim_func(function), target="cpu", check=check)
            compiled(*given)
            np.testing.assert_allclose(given[-1].ravel()[::997], sample, rtol=1e-2, atol=1e-3)
            times.append(milliseconds(compiled, given, 5))
        rows.append((name, slow, times[0], slow / times[0], times[1]))
    print_table(("Kernel", "Interpreter, ms", "Checked, ms", "Ratio", "Unchecked, ms"), rows)


if __name__ == "__main__":
    interpret() if triton.knobs.runtime.interpret else main()
