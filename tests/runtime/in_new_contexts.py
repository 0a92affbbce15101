"""Uses the same objects in one CUDA context after another: in_new_contexts.py DRIVER LIBRARY."""

import ctypes
import gc
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from networks import Sum
from sample_plugins import Lookup, RowSums, TwoSides

import ferrule
from ferrule import lang as T
from ferrule import loading
from ferrule.hosts.tensorrt import hosting

driver = ctypes.CDLL(sys.argv[1])
is_real = sys.argv[1] == "libcuda.so.1"  # The fake one's kernels do nothing.
assert driver.cuInit(0) == 0


@contextmanager
def created():
    context = ctypes.c_void_p()
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    yield
    assert driver.cuCtxDestroy_v2(context) == 0


@contextmanager
def primary():
    yield
    assert driver.cuDevicePrimaryCtxReset_v2(0) == 0


@contextmanager
def current_primary():
    """As the CUDA runtime leaves it: still current after the reset."""
    context = ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    with primary():
        yield


@T.prim_func
def double(x: T.Buffer((2,), "float32")):
    T.device_entry()
    i = T.thread_id([2])
    assert x[i] >= 0, "it is negative"
    x[i] *= 2


def on_gpu(values, dtype=np.float32):
    return ferrule.Tensor.from_numpy(np.array(values, dtype), "cuda")


def expect(found, wanted):
    found = found if isinstance(found, np.ndarray) else found.numpy()
    assert not is_real or found.tolist() == wanted, found


def allocations():
    return 0 if is_real else ctypes.c_int.in_dll(driver, "allocations").value


def make_engine():
    network = ferrule.Network()
    found = network.add_plugin(Lookup(table=[1, 2, 3]), network.add_input("x", "int32", (2,)))
    constant = network.add_constant(np.float32([10, 20]), name="b")
    network.add_output("y", network.add_plugin(Sum(), found, constant))
    network.add_output("b", constant)
    return ferrule.build(network, {}, device="cuda", time_tactics=False)


library = Path(sys.argv[2])
creators = [
    Lookup,
    *loading.open_library(library).creators,
    *hosting.open_library(library).creators,
]
lookups = [creator(table=[1, 2, 3]) for creator in creators]
kernel, sums, sides = ferrule.compile(double, "cuda"), RowSums(), TwoSides()
with created():
    engine = make_engine()
    context, left_behind = engine.context(), [on_gpu([1])]


def use_everything():
    kept = on_gpu([5, 6])
    kernel(x := on_gpu([1, 2]))
    expect(x, [2, 4])
    for lookup in lookups:
        x, before = on_gpu([2, 0], np.int32), allocations()
        expect(lookup(x), [9, 1])
        assert is_real or allocations() - before >= 3  # The result, the table and its squares.
        expect(lookup.clone()(x), [9, 1])
    rows = on_gpu([[1, 2], [3, 4]])
    for tactic in sums.tactics(rows, device="cuda"):  # One has a workspace.
        expect(sums(rows, tactic=tactic), [3, 7])
    if is_real:
        expect(sides(on_gpu([-3, 2]))[0], [-3])
        kernel(on_gpu([-1, 1]))
        with pytest.raises(ferrule.ExecutionError, match="it is negative"):
            ferrule.synchronize()
    for each in (context, engine.context()):
        for _ in range(5):  # Enough for it to make a graph.
            results = each.run({"x": np.int32([2, 0])})
            expect(results["y"], [19, 21])
            assert results["b"].tolist() == [10, 20]
        each.synchronize()

    # The dead contexts' memory is not freed again, at addresses that now belong to others.
    left_behind[:] = [on_gpu([1]), engine.context()]
    gc.collect()
    assert kept.numpy().tolist() == [5, 6]


for scope in (created, created, primary, primary, current_primary, current_primary, created):
    with scope():
        use_everything()
    context.synchronize()
with created():
    use_everything()
    with created():
        use_everything()
    expect(lookups[0](on_gpu([1], np.int32)), [4])
with pytest.raises(ferrule.FerruleError, match="its CUDA context was destroyed"):
    left_behind[0].numpy()
lookups = context = engine = left_behind = None
gc.collect()
