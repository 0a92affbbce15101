"""Parameters, templates, and kernels that launch kernels."""

from __future__ import annotations

import inspect
import subprocess
import sys

import numpy as np
import pytest
from kernel_support import run

from ferrule import ArgumentError
from ferrule import lang as T


@T.jit
def affine(
    x: T.Buffer((N,), DTYPE),  # noqa: F821
    bias: T.Optional(T.Buffer((N,), DTYPE)),  # noqa: F821
    *,
    N: T.constexpr,
    DTYPE: T.constexpr = "float32",
    SCALE: T.constexpr = 2,
):
    T.device_entry()
    tx = T.thread_id([N])
    x[tx] *= SCALE
    if bias is not None:
        x[tx] += bias[tx]


def test_specializing(device):
    x = np.int16([1, 2, 3])
    assert run(affine.specialize(N=3, DTYPE=T.int16), device, x, x)[0].tolist() == [3, 6, 9]
    assert run(affine.specialize(N=3, bias=None), device, np.float32(x))[0].tolist() == [2, 4, 6]


def test_equal_constants_give_the_same_kernel():
    assert affine.specialize(N=4) is affine.specialize(N=4, DTYPE=T.float32, SCALE=2)
    kernels = [affine.specialize(N=4, SCALE=scale) for scale in (1, 1.0, True, 0.0, -0.0)]
    assert len(set(kernels)) == 5


@pytest.mark.parametrize(
    ("constants", "text"),
    [
        ({}, "needs a value for the constant `N`"),
        ({"N": 4, "SCAL": 1}, "did you mean `SCALE`"),
        ({"N": 4, "x": None}, "`x` is a run-time parameter"),
    ],
)
def test_wrong_constants(constants, text):
    with pytest.raises(ArgumentError, match=text):
        affine.specialize(**constants)


def test_postponed_annotations_see_the_enclosing_function_and_other_parameters(device):
    columns = 3

    @T.prim_func
    def kernel(x: T.Buffer((n, columns), "int32"), y: T.Buffer(("n + 1",), "int32"), n: T.int32):  # noqa: F821
        T.device_entry()
        row = T.thread_id([n])
        y[row + 1] = x[row, 2]

    x, y = np.arange(6, dtype=np.int32).reshape(2, 3), np.zeros(3, np.int32)
    assert run(kernel, device, x, y, 2)[1].tolist() == [0, 2, 5]
    with pytest.raises(ArgumentError, match="and n is 1"):
        run(kernel, device, x, y, 1)


@T.jit
def accumulate(x: T.Buffer(("rows", "columns"), None), total: T.Buffer, weight: T.int32):
    if weight == 0:
        return
    T.device_entry()
    row = T.thread_id([rows])  # noqa: F821
    for column in range(x.shape[1]):
        total[row] += x[row, column] * weight


@T.prim_func
def store_lanes(out: T.Buffer((2,), "int64"), lanes: T.int64x2):
    T.device_entry()
    tx = T.thread_id([2])
    out[tx] += lanes[tx]


def test_host_code_launches_other_kernels(device):
    @T.prim_func
    def kernel(x: T.Buffer((2, "n", 3), "int8"), y: T.Buffer(("m",), "int64"), weight: T.int64):
        accumulate(x, y, 0)
        accumulate(x, y, weight)
        accumulate(x[1], y[1:3], weight=1000)
        store_lanes(y[:2], T.vector(weight, -x.shape[1]))

    x = np.arange(12, dtype=np.int8).reshape(2, 2, 3)
    _, y = run(kernel, device, x, np.zeros(4, np.int64), 2)
    assert y.tolist() == [6 + 2, 24 + 21000 - 2, 42 + 30000, 60]
    with pytest.raises(ArgumentError, match="`weight` is int32, which cannot hold 4294967296"):
        run(kernel, device, x, y, 2**32)


def test_every_function_of_the_language_is_documented():
    for module in (T, T.cuda):
        functions = [x for name in module.__all__ if inspect.isfunction(x := getattr(module, name))]
        assert [function.__name__ for function in functions if not function.__doc__] == []
    assert list(inspect.signature(T.popcount).parameters) == ["bits"]


def test_importing_the_language_does_not_import_numpy():
    code = "import sys, ferrule.lang; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
