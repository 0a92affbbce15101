"""Control flow, helpers and the order of evaluation."""

import numpy as np
import pytest
from kernel_support import run

from ferrule import ExecutionError
from ferrule import lang as T


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def test_loops_follow_pythons_range(device):
    @T.prim_func
    def kernel(bounds: T.Buffer(("n", 3), "int32"), out: T.Buffer(("n", 2), "int64")):
        T.device_entry()
        case = T.thread_id([bounds.shape[0]])
        for i in range(bounds[case, 0], bounds[case, 1], bounds[case, 2]):
            out[case, 0] += 1
            out[case, 1] += i
            bounds[case, 1] = 0

    top = 2**31 - 1
    cases = [(0, 8, 3), (8, 0, -1), (8, 0, 1), (-5, 5, 4), (top - 5, top, 4), (-top, top, 2**30)]
    _, out = run(kernel, device, np.int32(cases), zeros(len(cases), 2, dtype=np.int64))
    assert out.tolist() == [[len(range(*case)), sum(range(*case))] for case in cases]


def test_parallel_loops_and_membership_follow_pythons_range(device):
    ranges = [range(0, 10**9, 5), range(9, -4, -3), range(2, 2), range(7)]

    @T.prim_func
    def kernel(
        far: T.int32,
        four: T.uint32,
        steps: T.Buffer((4,), "int32"),
        found: T.Buffer((16, 4), "bool"),
    ):
        for i in T.parallel(-far, far, 2**30):
            steps[(T.int64(i) + far) >> 30] = round(i)  # Not by way of a float.
        for _ in T.parallel(four, four // 2):
            steps[0] = 0
        for i in T.parallel(-5, 11):
            for column, numbers in enumerate(ranges):
                found[i + 5, column] = i in numbers

    top = 2**31 - 1
    steps, found = run(kernel, device, top, 4, zeros(4), zeros(16, 4, dtype=bool))
    assert steps.tolist() == list(range(-top, top, 2**30))
    assert found.tolist() == [[i in numbers for numbers in ranges] for i in range(-5, 11)]


def search(n, out, unroll, grid):
    """Runs both as Python and as a kernel's helper."""
    for i in range(2, n):
        if n % i == 0:
            out[0] = i
            break
    else:
        out[0] = -1
    for i in unroll(6):
        if i == n % 4:
            continue
        if i > n % 7:
            break
        out[1] += [3, 1, 4, 1, 5, 9][i]
    else:
        out[1] += 100
    for i, j in grid(3, 4):
        if i * 4 + j == n:
            break
        if j == 1:
            continue
        out[2] += i + j
    a, b = n, 12
    while b:
        a, b = b, a % b
    else:
        out[3] = a
    for weight, shift in ((2, 1), (3, 2)):
        out[4] += weight * (n >> shift)
    out[5] = (n % 3 or 7) + (n % 2 and 5) + (10 if 2 <= n < 9 != n + 1 else 20) + (n in (1, 4))
    out[6] = min(n, 5, 9 - n) + max([n, 3]) + abs(4 - n) + sum(n * k for k in range(3)) + n**3
    low, high = (n, 6) if n < 6 else (6, n)
    for i in reversed(range(low, high, 2)):
        out[4] = out[4] * 2 + i
    for i in reversed(range(n % 3)):
        out[4] = out[4] * 2 + i
    for i in reversed(unroll(3)):
        out[4] = out[4] * 2 + 2**i + n**i
    if n > 10:
        return
    out[7] = any(n == k for k in (2, 3)) + 2 * all([n > 1, n < 6]) + divmod(n, 4)[1]


def test_control_flow_matches_python(device):
    helper = T.inline(search)

    @T.prim_func
    def kernel(out: T.Buffer((16, 8), "int32")):
        T.device_entry()
        n = T.thread_id([16])
        helper(n, out[n], T.unroll, T.grid)

    expected = zeros(16, 8)
    for n in range(16):
        search(n, expected[n], range, np.ndindex)
    np.testing.assert_array_equal(run(kernel, device, zeros(16, 8))[0], expected)


def order(cell, out, bump):
    """`bump()` adds one to cell[0] and returns the old value."""
    out[0] = cell[0] * 100 + bump() * 10 + cell[0]
    saved = [cell[0], cell[0] + 1]
    bump()
    out[1] = saved[0] * 10 + saved[1]
    cell[0] += bump()
    out[2] = cell[0]
    out[3] = cell[0] > 99 and bump() > 0
    out[4] = cell[0] > 0 or bump() > 0
    out[5] = bump() if cell[0] < 99 else bump() + bump()
    out[6] = 0 < bump() < 5 < bump()
    while bump() < 14:
        out[7] += saved[0]
    cell[0], out[8] = 50, cell[0]
    first = cell[0]
    kept = (first, first * 2)
    for _ in range(2):
        out[9] += kept[0] + kept[1]
        first += 1


def test_operands_are_evaluated_in_pythons_order(device):
    helper = T.inline(order)

    @T.prim_func
    def kernel(cell: T.Buffer((1,), "int32"), out: T.Buffer((10,), "int32")):
        T.device_entry()
        T.thread_id([1])
        helper(cell, out, lambda: T.cuda.atomic_add(cell.ptr_to([0]), 1))

    cell, expected = [1], [0] * 10

    def bump():
        cell[0] += 1
        return cell[0] - 1

    order(cell, expected, bump)
    assert [x.tolist() for x in run(kernel, device, np.int32([1]), zeros(10))] == [cell, expected]


@T.inline
def clamp(x, low=0, high=6.5):
    if x < low:
        return low
    if x > high:
        return high
    return x


@T.inline
def first_above(values, limit):
    for i in range(len(values)):
        if values[i] > limit:
            return i, values[i]
    return -1, 0


@T.inline
def power(x, n):
    if n == 0:
        return 1
    x = x + 0
    return x * power(x, n - 1)


@T.inline
def add_twice(total, term):
    total += term
    total += term


def plain_helper(values):
    before = values[0]
    values[0] = 7
    return before + values[0]


@T.meta_class
class Ring:
    def __init__(self, size):
        self.size = size
        self.slots = T.alloc_local((size,), "int32")
        self.head = T.local_scalar("int32")
        self.head = 0

    @T.inline
    def push(self, value):
        self.slots[self.head] = value
        self.head = (self.head + 1) % self.size


def test_helpers(device):
    @T.prim_func
    def kernel(x: T.Buffer((4,), "float32"), out: T.Buffer((14,), "float32")):
        T.device_entry()
        T.thread_id([1])
        for i in range(3):
            out[i] = clamp(x[i])
        out[3], out[4] = first_above(x, 2)
        out[5] = first_above(x, 100)[0]
        out[6] = power(x[1], 3)
        total = 1
        add_twice(total, total)
        out[7] = total
        doubled = T.meta_var(total * 2)
        total = 10
        out[8] = doubled
        out[9] = plain_helper(x)
        ring = Ring(2)
        for value in range(3):
            ring.push(value + 5)
        out[10], out[11] = ring.slots

        def count():
            nonlocal total
            total += 1
            return total

        out[12] = count() * 100 + count()
        width = 2
        scratch: T.f32[width]
        scratch[width - 1] = 3  # noqa: F821
        out[13] = scratch[1]  # noqa: F821

    _, out = run(kernel, device, np.float32([-1, 2.5, 9, 0]), zeros(14, dtype=np.float32))
    assert out.tolist() == [0, 2.5, 6.5, 1, 2.5, -1, 2.5**3, 4, 20, 6, 7, 6, 1112, 3]


def test_expressions_of_any_depth(device):
    def mix(x):
        for step in range(300):
            x = (x * x + step) % 1009
        return x

    @T.prim_func
    def kernel(x: T.Buffer((4,), "int32")):
        tx = T.launch_thread("threadIdx.x", 4)
        x[tx] = mix(x[tx])

    x = np.int32([1, 2, 30, 400])
    np.testing.assert_array_equal(run(kernel, device, x)[0], mix(x))


def test_host_code_chooses_and_repeats_launches(device):
    @T.prim_func
    def kernel(out: T.Buffer(("n",), "int32"), rounds: T.int32):
        if rounds == 0:
            return
        for turn in range(rounds):
            for i in T.parallel(1, out.shape[0], 2):
                if i == 3:
                    continue
                out[i] += turn
        for block in T.thread_binding(2, thread="blockIdx.x"):
            for tx in T.thread_binding(1, thread="threadIdx.x"):
                out[2 * block + tx] = -1

    assert run(kernel, device, zeros(6), 4)[0].tolist() == [-1, 6, -1, 0, 0, 6]
    assert run(kernel, device, zeros(6), 0)[0].tolist() == [0] * 6


def test_a_failed_assert_names_its_line_and_hangs_no_barrier(device):
    @T.prim_func
    def kernel(x: T.Buffer((64,), "int32"), n: T.int32):
        assert n >= 0, f"{n} is not a count of {x.dtype}"
        T.device_entry()
        tx = T.thread_id([64])
        assert x[tx] < 5, "x is too large"
        T.cuda.cta_sync()
        x[tx] = n

    def run_and_notice(*arguments):
        # A GPU's failure is reported by the first call after it has happened.
        run(kernel, device, *arguments)
        run(kernel, device, zeros(64), 0)

    with pytest.raises(ExecutionError, match=r"test_statements.py:\d+: x is too large"):
        run_and_notice(np.arange(64, dtype=np.int32), 1)
    with pytest.raises(ExecutionError, match="-1 is not a count of int32"):
        run_and_notice(zeros(64), -1)
    assert run(kernel, device, zeros(64), 3)[0].tolist() == [3] * 64


def test_a_step_of_zero_fails():
    @T.prim_func
    def kernel(x: T.Buffer((1,), "int32"), outer: T.int32, inner: T.int32):
        for _ in T.parallel(0, 1, outer):
            for i in reversed(range(0, 4, inner)):
                x[0] += i

    assert run(kernel, "cpu", zeros(1), 1, 3)[0] == 3
    for steps in (0, 1), (1, 0):
        with pytest.raises(ExecutionError, match=r"statements.py:\d+: the step of a loop cannot"):
            run(kernel, "cpu", zeros(1), *steps)
