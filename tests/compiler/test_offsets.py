import re

import numpy as np

import ferrule
from ferrule import lang as T


@T.prim_func
def reverse(x: T.Buffer((T.int64("n"),), "int32")):
    for _ in T.parallel(1):
        staged = T.alloc_local((64,), "int32")
        for place in range(x.shape[0]):
            staged[place] = x[place]
        for i in range(x.shape[0]):
            x[i] = staged[x.shape[0] - 1 - i]


def test_a_cpu_does_not_narrow_the_index_of_a_small_array():
    kernel, x = ferrule.compile(reverse, "cpu"), np.arange(50, dtype=np.int32)
    assert re.search(r"staged\w*\[place\w*\] =", kernel.inspect_source())
    kernel(x)
    assert x.tolist() == list(range(49, -1, -1))
