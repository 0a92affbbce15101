import numpy as np
import pytest

import ferrule
from ferrule import lang as T


@T.prim_func
def mark(passed: T.Buffer((3, 64), "bool"), start: T.int32, limit: T.int32):
    T.device_entry()
    block, thread = T.cta_id([3]), T.thread_id([64])
    if start + block * 64 + thread < limit:
        passed[block, thread] = True


@pytest.mark.parametrize("start", [0, -100, 2**31 - 100])
@pytest.mark.parametrize("limit", [0, 63, 64, 65, 500, 2**31 - 90])
def test_exactly_the_threads_that_pass_the_guard_run(start, limit):
    kernel, passed = ferrule.compile(mark, "cpu"), np.zeros((3, 64), bool)
    assert kernel.inspect_source().count("= true;") == 2
    kernel(passed, start, limit)
    wrapped = (start + np.arange(192)).astype(np.int32)
    np.testing.assert_array_equal(passed.ravel(), wrapped < limit)
