import itertools

import numpy as np
import pytest
from arrays import assert_identical, to_device, to_numpy
from backends import Backend, every_backend

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T
from ferrule.primitives import block_reduce, block_scan, reduce, scan, warp_reduce, warp_scan


def latest(a, b):
    """Associative, but it does not commute."""
    return T.Select(b != 0, b, a)


@T.prim_func
def collectives(x: T.Buffer((96,), "int32"), y: T.Buffer((6, 96), "int32")):
    T.device_entry()
    i = T.thread_id([96])
    y[0, i], y[1, i] = warp_scan(x[i], latest), warp_reduce(x[i], "min")
    y[2, i], y[3, i] = block_scan(x[i], 3, latest)
    y[4, i] = block_scan(x[i], 3, "min", 1000)[0]
    y[5, i] = block_reduce(x[i] + 1000, 3, "min")


def sparse(size):
    random = np.random.default_rng(size)
    return (random.integers(-99, 99, size) * (random.random(size) < 0.2)).astype(np.int32)


def running_latest(x):
    return np.array(list(itertools.accumulate(x.tolist(), lambda a, b: b or a)), x.dtype)


def test_warps_and_blocks(device):
    x, y = sparse(96), to_device(np.zeros((6, 96), np.int32), device)
    ferrule.compile(collectives, target=device, check=device == "cpu")(to_device(x, device), y)
    y, warps = to_numpy(y), x.reshape(3, 32)
    assert_identical(y[0], np.concatenate([running_latest(warp) for warp in warps]))
    assert_identical(y[1], warps.min(1).repeat(32))
    assert y[2].tolist() == [0, *running_latest(x)[:-1]]
    assert set(y[3]) == {running_latest(x)[-1]}
    assert y[4].tolist() == [1000, *np.minimum.accumulate(x)[:-1]]
    assert set(y[5]) == {x.min() + 1000}


@ferrule.plugin(namespace="scan_tests")
class Running:
    x = ferrule.Input("int32", ndim=1)

    def outputs(self, x):
        return x, TensorSpec((), "int32"), TensorSpec((), "int64")

    def enqueue(self, x, filled, last, total):
        def write(index, value):
            filled[index] = value

        scan(x.size, lambda i: x[i], write, identity=T.int32(0), op=latest, total=last)
        reduce(x.size, lambda i: x[i] << 24, total, identity=T.int64(0))


def check_running(backend, size):
    x = sparse(size)
    filled, last, total = backend.run_checked(Running, x)
    assert_identical(filled, running_latest(x))
    assert last == (filled[-1] if size else 0)
    assert total == x.sum(dtype=np.int64) << 24


@every_backend
@pytest.mark.parametrize("size", [0, 1, 2048, 7001])
def test_scan_and_reduce(backend, size):
    check_running(backend, size)


def test_a_chunk_holds_several_tiles(device):
    check_running(Backend(device), 1_100_001)


def test_an_unknown_operation_is_named():
    with pytest.raises(ferrule.KernelError, match="found 'mean'"):

        @T.prim_func
        def wrong(y: T.Buffer((32,), "int32")):
            T.device_entry()
            i = T.thread_id([32])
            y[i] = warp_scan(i, "mean")
