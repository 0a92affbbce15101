"""Slices, views and lanes whose bounds are only known at run time."""

import itertools

import numpy as np
import pytest
from kernel_support import define, run

import ferrule
from ferrule import ExecutionError
from ferrule import lang as T

SLICES = [
    lambda x, a, b: x[0, a:b],
    lambda x, a, b: x[1, a : a + 4],
    lambda x, a, b: x[1][a:],
    lambda x, a, b: x[0, :b:2],
    lambda x, a, b: x[1, 4:b],
    lambda x, a, b: x[0, a:-1:3],
    lambda x, a, b: x[1, -4:9][a:b],
    lambda x, a, b: x[a:b, 2],
    lambda x, a, b: x[0, a % 8 : b & 7],
    lambda x, a, b: x[0, 5:2],
]


@pytest.mark.parametrize("shape", [(2, 6), (2, T.int64("n"))], ids=["fixed", "symbolic"])
def test_slices_select_what_numpys_do(device, shape):
    bounds = np.int32(list(itertools.product([-(2**31), *range(-8, 9), 2**31 - 5], repeat=2)))

    @T.prim_func
    def kernel(
        x: T.Buffer(shape, "int32"),
        ends: T.Buffer(bounds.shape, "int32"),
        out: T.Buffer((len(bounds), len(SLICES), 7), "int32"),
    ):
        for row in T.parallel(len(ends)):
            for case, cut in enumerate(SLICES):
                view = cut(x, ends[row, 0], ends[row, 1])
                out[row, case, 6] = len(view)
                for i in range(len(view)):
                    out[row, case, i] = view[i]

    x = np.arange(1, 13, dtype=np.int32).reshape(2, 6)
    expected = np.zeros((len(bounds), len(SLICES), 7), np.int32)
    *_, found = run(kernel, device, x, bounds, expected.copy())
    for (row, (a, b)), (case, cut) in itertools.product(enumerate(bounds), enumerate(SLICES)):
        view = cut(x, a, b)
        expected[row, case, : len(view)], expected[row, case, 6] = view, len(view)
    np.testing.assert_array_equal(found, expected)


def test_a_window_has_a_constant_length_where_one_is_needed(device):
    @T.prim_func
    def kernel(x: T.Buffer((6,), "int32"), out: T.Buffer((3,), "int32"), start: T.int32):
        T.device_entry()
        T.thread_id([1])
        window = x[start : start + 4]
        first, *_, last = window
        out[0] = first * 10 + last
        out[1] = window.view(2, 2)[1, 0]
        for i in T.unroll(len(window)):
            out[2] += window[i]

    def run_and_notice(start):
        run(kernel, device, x, out, start)
        run(kernel, device, x, out, 0)  # A GPU's failure is reported by the next call.

    x, out = np.arange(6, dtype=np.int32), np.zeros(3, np.int32)
    assert run(kernel, device, x, out, 2)[1].tolist() == [25, 4, 14]
    with pytest.raises(ExecutionError, match=r"test_slices.py:\d+: a slice is cut short"):
        run_and_notice(3)


def test_a_template_sees_a_windows_constant_length(device):
    @T.jit
    def number(window: T.Buffer):
        for _ in T.parallel(1):
            for i in T.unroll(len(window)):
                window[i] = i + 1

    @T.prim_func
    def kernel(x: T.Buffer((3,), "int32"), start: T.int32):
        number(x[start : start + 2])

    assert run(kernel, device, np.zeros(3, np.int32), 1)[0].tolist() == [0, 1, 2]
    with pytest.raises(ferrule.ArgumentError, match=r"shape \(2,\), but has shape \(1,\)"):
        run(kernel, device, np.zeros(3, np.int32), 2)


def test_negative_lanes_count_from_the_end(device):
    @T.prim_func
    def kernel(out: T.Buffer((8, 8), "int32")):
        T.device_entry()
        row = T.thread_id([8])
        v = T.vector(1, 2, 3, 4)
        out[row, 4], out[row, 5] = v[row - 4], v[-1]
        v[row - 4] = 0
        out.vstore([row, 0], v)

    expected = np.zeros((8, 8), np.int32)
    for row in range(8):
        v = [1, 2, 3, 4]
        expected[row, 4:6] = v[row - 4], v[-1]
        v[row - 4] = 0
        expected[row, :4] = v
    np.testing.assert_array_equal(run(kernel, device, np.zeros_like(expected))[0], expected)


# Each stays inside the tensor, but is wrong when i is 4.
STRAYS = [
    "x[0][i][0] = 1",
    "x[0, i, :][0] = 1",
    "x[:, i, 0][0] = 1",
    "x[0, i].view(2, 2).permute(1, 0)[0, 0] = 1",
    "x[0, 0, i : i + 2][0] = 1",
    "T.cuda.atomic_add(x[0, i].ptr_to([0]), 1)",
    "x[0, 0, 0] = v[i]",
    "v[i] = 1",
    "x[0, 0].view(i - 1, 2)[0, 0] = 1",
    "x[0, 0].view(-1, i - 1)[0, 0] = 1",
]


def test_the_checker_holds_an_index_to_its_own_axis():
    head = """\
@T.prim_func
def kernel(x: T.Buffer((2, 4, 4), "int32"), case: T.int32, i: T.int32):
  T.device_entry()
  T.thread_id([1])
  v, unused = T.vector(1, 2, 3, 4), x[i + 9]
"""
    cases = "".join(f"  if case == {case}: {line}\n" for case, line in enumerate(STRAYS))
    call = ferrule.compile(define(head + cases)["kernel"], check=True)
    x = np.zeros((2, 4, 4), np.int32)
    for case in range(len(STRAYS)):
        call(x, case, 3)
        with pytest.raises(ExecutionError, match=f">:{case + 6}:"):
            call(x, case, 4)


def test_a_row_that_is_passed_to_a_kernel_must_exist(device):
    @T.prim_func
    def clear(row: T.Buffer((3,), "int32")):
        for i in T.parallel(3):
            row[i] = 0

    @T.prim_func
    def kernel(x: T.Buffer((2, 2, 3), "int32"), i: T.int32):
        clear(x[0, i])

    assert run(kernel, device, np.ones((2, 2, 3), np.int32), 1)[0].sum() == 9
    with pytest.raises(ferrule.ArgumentError, match="index 2 of an axis whose extent is 2"):
        run(kernel, device, np.ones((2, 2, 3), np.int32), 2)


def test_a_loop_that_fills_a_list_needs_the_whole_slice():
    @T.prim_func
    def kernel(x: T.Buffer((3,), "int32"), start: T.int32):
        for _ in T.parallel(1):
            seen = []
            for item in x[start : start + 2]:
                seen.append(item)
            x[0] = sum(seen) + len(seen)

    assert run(kernel, "cpu", np.int32([1, 2, 3]), 1)[0][0] == 7
    with pytest.raises(ExecutionError, match="a slice is cut short"):
        run(kernel, "cpu", np.int32([1, 2, 3]), 2)
