"""The checker's time and memory on a tiled matmul, against Numba's CUDA simulator.

Needs Numba, but no GPU. The argument is the size for the simulator, which is too slow for 256.
"""

import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
from timing import print_table

import ferrule
from ferrule import lang as T
from ferrule.runtime import devices

TILE = 16


@T.prim_func
def matmul(a: T.Buffer(("n", "n")), b: T.Buffer(("n", "n")), c: T.Buffer(("n", "n"))):
    n = a.shape[0]
    T.device_entry()
    bx, by = T.cta_id([n // TILE, n // TILE])
    tx, ty = T.thread_id([TILE, TILE])
    row, column = by * TILE + ty, bx * TILE + tx
    left, right = T.alloc_shared((TILE, TILE)), T.alloc_shared((TILE, TILE))
    total = 0.0
    for start in range(0, n, TILE):
        left[ty, tx] = a[row, start + tx]
        right[ty, tx] = b[start + ty, column]
        T.cuda.cta_sync()
        for i in range(TILE):
            total += left[ty, i] * right[i, tx]
        T.cuda.cta_sync()
    c[row, column] = total


@T.prim_func
def touch(x: T.Buffer((T.int64("n"),)), blocks: T.int32):
    T.device_entry()
    x[T.cta_id([blocks]) * 256 + T.thread_id([256])] += 1.0


def simulated():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    global cuda  # The simulator swaps this name in the kernel's globals.
    from numba import cuda, float32

    @cuda.jit
    def kernel(a, b, c):
        tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
        row, column = cuda.blockIdx.y * TILE + ty, cuda.blockIdx.x * TILE + tx
        left = cuda.shared.array((TILE, TILE), float32)
        right = cuda.shared.array((TILE, TILE), float32)
        total = 0.0
        for start in range(0, a.shape[0], TILE):
            left[ty, tx] = a[row, start + tx]
            right[ty, tx] = b[start + ty, column]
            cuda.syncthreads()
            for i in range(TILE):
                total += left[ty, i] * right[i, tx]
            cuda.syncthreads()
        c[row, column] = total

    return lambda a, b, c: kernel[(len(a) // TILE,) * 2, (TILE, TILE)](a, b, c)


def seconds(run, size, repeats):
    a, b = np.random.default_rng(0).random((2, size, size), np.float32)
    times = []
    for _ in range(repeats):
        c, start = np.zeros_like(a), time.perf_counter()
        run(a, b, c)
        times.append(time.perf_counter() - start)
        np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    return statistics.median(times)


def added_mebibytes(touched):
    """The growth of a new process's peak, for a kernel that updates a part of a 1 GiB tensor."""
    command = [sys.executable, __file__, "--touch", str(touched)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def measure_touching(mebibytes):
    kernel, x = ferrule.compile(touch, check=True), np.ones(1 << 28, np.float32)
    kernel(x, 1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    kernel(x, mebibytes << 10)
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


def main(size=48):
    checked, simulator = ferrule.compile(matmul, check=True), simulated()
    import numba

    print(f"{devices.describe(devices.CPU).name}; Numba {numba.__version__}")
    rows = []
    for n in sorted({size, 256}):
        ours, theirs = seconds(checked, n, 5), seconds(simulator, n, 1) if n == size else None
        rows.append((f"{n} x {n} x {n}", ours, theirs, theirs and theirs / ours))
    print_table(("Matmul", "check=True (s)", "Numba's simulator (s)", "Ratio"), rows)
    print_table(("MiB updated", "MiB of shadow"), [(n, added_mebibytes(n)) for n in (1, 4, 16)])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--touch"]:
        measure_touching(int(sys.argv[2]))
    else:
        main(*map(int, sys.argv[1:]))
