"""Tiles are values, with Python's and NumPy's meaning."""

import math

import numpy as np
import pytest
from tile.forms import AMPERE, CPU, HOPPER, Form, forms, small

from ferrule import ExecutionError, tile
from ferrule import lang as T


@T.jit
def assignments(x: T.Buffer, out: T.Buffer, turns: T.int32):
    for _ in tile.blocks(1, warps=2):
        a, b = tile.load(x, (0, 0), (8, 8)), tile.load(x, (8, 0), (8, 8))
        first, kept = a, [a * 2, b.T]
        for turn in range(turns):
            a, b = b, a + b
            if turn == 2:
                continue
            old = a
            a = a + a.T
            if turn == 4:
                break
            b = b.T
            b -= old
        again = tile.load(x, (1, 0), (8, 8))
        again = again * again
        before = again
        again = tile.load(x, (2, 0), (8, 8))
        scale = turns
        scaled = [first * scale]
        scale += 5
        same = first
        first += 1
        first = first.sum(axis=0)
        for number, value in enumerate(
            [a, b, *kept, scaled[0], same, first[None] + scale, before - again]
        ):
            tile.store(out, (number, 0, 0), value)


@forms(CPU, AMPERE)
def test_an_assignment_changes_one_name_and_no_other(form):
    form.compare(assignments, *((small((16, 8)), small((8, 8, 8)), turns) for turns in (0, 1, 7)))


@T.meta_class
class Holder:
    def __init__(self, value):
        self.value = value


@T.jit
def helpers(x: T.Buffer, out: T.Buffer, turns: T.int32):
    for _ in tile.blocks(1, warps=1):
        total = tile.zeros((4, 8))

        @T.inline
        def add(value, limit):
            nonlocal total
            if limit > 2:
                return
            value = value + 1
            total += value

        @T.inline
        def split(value):
            for _turn in range(turns):
                value = value * 2
            return value, value.sum(axis=1, keepdims=True)

        late = lambda: total * 3  # noqa: B023, E731
        part = tile.load(x, (0, 0), (4, 8))
        holder = Holder(total + part)
        for turn in range(turns):
            add(part, turn)
        for step in T.unroll(3):
            if step == turns:
                break
            total = total - step * part
        doubled, sums = split(part)
        chosen = part
        if turns > 1:
            chosen = total
        for number, value in enumerate([part, total, late(), holder.value, doubled - sums, chosen]):
            tile.store(out, (number, 0, 0), value)


@forms(CPU, slow=[AMPERE])
def test_helpers_closures_and_fields(form):
    form.compare(helpers, *((small((4, 8)), small((6, 4, 8)), turns) for turns in (0, 2, 5)))


@T.jit
def reductions(x: T.Buffer, out: T.Buffer, SHAPE: T.constexpr, WARPS: T.constexpr):
    for _ in tile.blocks(1, warps=WARPS):
        v = tile.load(x, (0, 0, 0), SHAPE)
        tile.store(out, (0, 0, 0, 0), v.sum(axis=0) + v.max(axis=1, keepdims=True))
        tile.store(out, (1, 0, 0, 0), v.min(axis=-1)[..., None] + v.sum(axis=(0, 2))[:, None])
        tile.store(out, (2, 0, 0, 0), v.T + v.max() - (v > 0).sum())


@forms(CPU, AMPERE)
@pytest.mark.parametrize(
    ("shape", "warps", "dtype"),
    [
        ((4, 6, 16), 4, "float32"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ((3, 5, 7), 3, "int8"),
                ((1, 1, 2048), 16, "float16"),
                ((64, 1, 2), 2, "float64"),
                ((2, 32, 4), 6, "int64"),
            ]
        ),
    ],
)
def test_reductions_along_each_axis(form, shape, warps, dtype):
    out = small((3, *(min(max(shape), 70),) * 3), "float64")
    form.compare(reductions, (small(shape, dtype), out), SHAPE=shape, WARPS=warps)


@T.jit
def extremes(x: T.Buffer, out: T.Buffer):
    for _ in tile.blocks(1):
        v = tile.load(x, (0, 0), (4, 256), fill=math.nan)
        tile.store(out, (0, 0), v.max(axis=1))
        tile.store(out, (1, 0), v.min(axis=1))
        tile.store(out, (2, 0), (v != v).max(axis=1) & ~(v > 0).max(axis=1))


@forms(CPU, slow=[AMPERE])
def test_extremes_prefer_any_number_to_nan(form):
    x = np.full((4, 200), math.nan, "float16")
    x[1, 199], x[2, 7], x[3] = -math.inf, math.inf, small(200)
    form.compare(extremes, (x, small((3, 4))))


@T.jit
def mapped(x: T.Buffer, table: T.Buffer, out: T.Buffer):
    for row in tile.blocks(len(x), 4, warps=2):

        @T.inline
        def steps(number, column):
            count = T.int32(0)
            while number > 0:
                count += table[column]
                number = number - 1
            return count + bias  # noqa: B023

        bias = T.int32(1)
        counts = tile.map(steps, tile.load(x, (row, 0), (4, 16)), tile.arange(16))
        bias += 10
        tile.store(out, (row, 0), counts * bias)


@forms(CPU, slow=[AMPERE])
def test_a_mapped_function_may_loop_and_read(form):
    form.compare(mapped, (small((6, 16), "int32"), small(16, "int32"), small((6, 16), "int32")))


@T.jit
def checking(x: T.Buffer, out: T.Buffer):
    for row in tile.blocks(len(x), 64):

        @T.inline
        def checked(number):
            assert number < 1000, "too large"
            return number + 1

        v = tile.load(x, (row, 0), (64, 16)) @ tile.load(x, (0, 0), (16, 16))
        tile.store(out, (row, 0), tile.map(checked, v))


@pytest.mark.slow
@pytest.mark.parametrize("form", [Form(CPU), Form(HOPPER)], ids=lambda form: form.name)
def test_an_assert_in_a_mapped_function(form):
    x, out = small((300, 16), "float16"), small((300, 16))
    form.compare(checking, (x, out))
    x[70] = 1000
    with pytest.raises(ExecutionError, match="too large"):
        form.run(checking, x, out)


@T.jit
def corners(out: T.Buffer):
    for plane, row, column in tile.blocks(out.shape, (1, 2, 4), warps=1):
        tile.atomic_add(out, (plane, row, column), tile.full((2, 4), plane + row + column, "int32"))


@forms(CPU, slow=[AMPERE])
def test_every_tile_of_the_grid_runs_once(form):
    shapes = [(2, 37, 9), (1, 1, 1), (0, 4, 4), (3, 0, 4)]
    form.compare(corners, *((small(shape, "int32"),) for shape in shapes))


@T.jit
def printing(x: T.Buffer):
    for row in tile.blocks(1):
        v = tile.load(x, (row, 0), (2, 16))
        print("row", row, v.sum(axis=1), (v > 20).max(axis=1))
        print(v)


@forms(CPU, slow=[HOPPER])
def test_printing_happens_once_for_a_tile(form, capfd):
    x = np.arange(32, dtype="float32").reshape(2, 16)
    form.run(printing, x)
    assert capfd.readouterr().out == (
        "row 0 [120.0, 376.0] [False, True]\n"
        "[[0.0, 1.0, 2.0, ..., 13.0, 14.0, 15.0],\n"
        " [16.0, 17.0, 18.0, ..., 29.0, 30.0, 31.0]]\n"
    )
