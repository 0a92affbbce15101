"""Scalar and thread-level code in a tile kernel, and the kernel in a plugin."""

import numpy as np
import pytest
from backends import every_backend
from tile.forms import AMPERE, CPU, HOPPER, forms, small

import ferrule
from ferrule import lang as T
from ferrule import tile


@T.jit
def tallies(x: T.Buffer, sums: T.Buffer, total: T.Buffer, out: T.Buffer):
    for row in tile.blocks(len(x), warps=2):
        v = tile.load(x, (row, 0), 128)
        sums[row, 0] += v.sum()
        T.cuda.atomic_add(total.ptr_to([0]), v.max())
        old = T.cuda.atomic_add(sums.ptr_to([row, 1]), 2)
        tile.store(out, (row, 0), v * old + sums[row, 0])
        sums[row, 0] -= 1


@forms(CPU, AMPERE)
def test_without_a_thread_index_scalar_code_runs_once_for_a_tile(form):
    form.compare(tallies, (small((3, 100)), small((3, 2)), small(1), small((3, 100), seed=1)))


@T.jit
def through_shared_memory(x: T.Buffer, out: T.Buffer):
    for m in tile.blocks(len(x), 64):
        thread, shared = T.thread_id(), T.alloc_shared((64, 16), "float32")
        tile.store(shared, (0, 0), tile.load(x, (m, 0), (64, 16)) @ tile.load(x, (0, 0), (16, 16)))
        if thread < 64:
            for column in range(1, 16):
                shared[thread, column] += shared[thread, column - 1]
        tile.store(out, (m, 0), tile.load(shared, (0, 0), (64, 16)))


@forms(slow=[CPU, AMPERE, HOPPER])
def test_threads_work_on_a_tile_in_shared_memory(form):
    x = small((200, 16), "float16")
    _, out = form.run(through_shared_memory, x, small((200, 16)))
    np.testing.assert_array_equal(out, (x.astype("float32") @ x[:16]).cumsum(axis=1))


@T.jit
def gram(x: T.Buffer(("m", "k"), None), y: T.Buffer(("m", "m"), None)):
    for m, n in tile.blocks(y.shape, (64, 64)):
        sums = tile.zeros((64, 64))
        for k in range(0, x.shape[1], 16):
            sums += tile.load(x, (m, k), (64, 16)) @ tile.load(x, (n, k), (64, 16)).T
        tile.store(y, (m, n), sums)


@ferrule.plugin(namespace="tile_tests")
class Gram:
    x = ferrule.Input("float16")

    def outputs(self, x):
        return ferrule.TensorSpec((x.shape[0], x.shape[0]), x.dtype)

    def enqueue(self, x, y):
        gram(x, y)


@every_backend
def test_in_a_plugin(backend):
    x = small((72, 24), "float16")
    np.testing.assert_array_equal(backend.run_checked(Gram, x), x @ x.T)


@ferrule.plugin(namespace="tile_tests")
class FirstProducts:
    """As many rows of a product as the first element says."""

    x = ferrule.Input("float16")

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.shape[0])
        return ferrule.TensorSpec((count, 16), "float32"), count

    def enqueue(self, x, y, count):
        for _ in tile.blocks(1):
            count[()] = T.int32(x.view(-1)[0])
        for m in tile.blocks(x.shape[0], 64):
            product = tile.load(x, (m, 0), (64, 16)) @ tile.load(x, (0, 0), (16, 16))
            if m < count[()]:
                tile.store(y, (m + tile.arange(64), 0), product)


@pytest.mark.slow
@every_backend
def test_an_output_whose_size_depends_on_data(backend):
    x = small((200, 16), "float16")
    x[0, 0] = 128
    y, _ = backend.run_checked(FirstProducts, x)
    np.testing.assert_array_equal(y, x[:128].astype("float32") @ x[:16])
