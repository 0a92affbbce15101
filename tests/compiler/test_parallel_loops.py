import numpy as np
import pytest
from arrays import to_device, to_numpy

import ferrule
from ferrule import lang as T


@T.prim_func
def number_odd_places(y: T.Buffer((T.int64("n"),), "int32")):
    for i in T.parallel(1, y.size, 2):
        if i == 3:
            continue
        y[i] = i


@T.prim_func
def through_shared_memory(y: T.Buffer(("n",), "int32")):
    for i in T.parallel(y.size):
        own = T.alloc_shared((1,), "int32")
        own[0] = i
        y[i] = own[0]


@pytest.mark.parametrize("size", [0, 1, 2, 512, 1027])
def test_each_iteration_runs_once(device, size):
    y, expected = to_device(np.zeros(size, np.int32), device), np.arange(size)
    ferrule.compile(number_odd_places, target=device)(y)
    np.testing.assert_array_equal(to_numpy(y), expected * (expected % 2) * (expected != 3))


@pytest.mark.parametrize(
    ("kernel", "threads"), [(number_odd_places, 256), (through_shared_memory, 1)]
)
def test_iterations_share_a_gpu_block_unless_they_would_notice(kernel, threads):
    source = ferrule.compile(kernel, target="cuda", arch="sm_90a").inspect_source()
    assert f"__launch_bounds__({threads})" in source
