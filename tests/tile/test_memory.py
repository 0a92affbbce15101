"""Loads fill and stores clip, wherever a tile lies and however its buffer does."""

import numpy as np
import pytest
from arrays import to_device, to_numpy
from tile.forms import AMPERE, CPU, HOPPER, forms, small

from ferrule import lang as T
from ferrule import tile


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@T.jit
def edges(x: T.Buffer, out: T.Buffer, plane: T.int32, row: T.int64, column: T.int32):
    for _ in tile.blocks(1, warps=2):
        tile.store(out, (0, 0, 0), tile.load(x, (plane, row, column), (8, 32), fill=1))
        tile.store(out[1], (row, column), tile.load(x, (0, 0, 0), (8, 32)))


@forms(CPU, AMPERE)
@pytest.mark.parametrize("dtype", ["float16", *slow("int8", "float64", "bool")])
def test_corners_anywhere(form, dtype):
    corners = [(0, 0, 0), (1, -3, -16), (1, 5, 3), (2, 0, 0), (-1, 0, 0), (0, 1 << 32, 0)]
    corners += [(0, 0, 2**31 - 1), (0, -(2**62), -(2**31))]
    shapes = [(2, 9, 48), (2, 7, 21), (2, 0, 16)]
    calls = [
        (small(shape, dtype), small((2, 8, 32), dtype), *corner)
        for shape in shapes
        for corner in corners
    ]
    form.compare(edges, *calls, offsets=(0, 1))


@T.jit
def views(x: T.Buffer, out: T.Buffer):
    for i in tile.blocks(2, warps=1):
        turned = tile.load(x.permute(2, 0, 1), (i, 0, 1), (4, 8))
        tile.store(
            out[i, 0].permute(1, 0), (0, 0), turned + tile.load(x[:, ::2, i], (0, 0), (4, 8))
        )
        tile.store(out[i, 1, 1:, 2:7], (0, 0), tile.load(x[1:, 1:, 4:], (0, 0, 0), (4, 8)))


@forms(CPU, slow=[AMPERE])
def test_strided_and_permuted_views(form):
    form.compare(views, (small((3, 9, 12)), small((2, 2, 8, 8))))


@T.jit
def gathers(x: T.Buffer, rows: T.Buffer, out: T.Buffer):
    for _ in tile.blocks(1, warps=1):
        picks = tile.load(rows, 0, 128, fill=-1)
        tile.store(out, (0, 0, 0), tile.load(x, (picks, 0), (128, 4), fill=2))
        tile.store(out, (1, picks, 4), tile.load(x, (0, 0), (128, 4)))
        tile.atomic_add(out, (2, picks // 4, 0), tile.load(x, (0, 0), (128, 4)))
        # A tile of one axis has one element in each row.
        tile.store(out[3].permute(1, 0), (0, 0), tile.load(x, (picks, 0), 128))
        tile.store(out[3].permute(1, 0), (1, 0), tile.load(x[0], picks, 128))


@forms(CPU, AMPERE)
def test_gathered_and_scattered_rows(form):
    rows = np.random.default_rng(0).permutation(120) - 5
    form.compare(gathers, (small((100, 128)), rows, small((4, 110, 8))))


@T.jit
def in_place(x: T.Buffer, turns: T.int32):
    for row in tile.blocks(len(x), 32):
        for _turn in range(turns):
            old = tile.load(x, (row, 0), (32, 32))
            tile.store(x, (row, 0), old.T)
            new = old @ tile.load(x, (row, 1), (32, 32))
            tile.store(x, (row, 0), new.astype("int32") % 5)


@forms(slow=[CPU, AMPERE, HOPPER])
def test_a_buffer_that_is_read_and_written(form):
    form.compare(in_place, (small((50, 32), "float16"), 3))


@T.jit
def transposing(x: T.Buffer, y: T.Buffer):
    for row in tile.blocks(len(x), 32):
        tile.store(y, (row, 0), tile.load(x, (row, 0), (32, 32)).T)


@forms(AMPERE)
def test_one_tensor_as_both_input_and_output(form):
    x = small((32, 32))
    tensor = to_device(x, form.device)
    form.compile(transposing, x, x)(tensor, tensor)
    np.testing.assert_array_equal(to_numpy(tensor), x.T)


@T.jit
def moving(x: T.Buffer, out: T.Buffer):
    start = 0
    for turn in range(3):
        for _ in tile.blocks(1, warps=1):
            tile.store(out, (turn, 0), tile.load(x, start, 128))
        start += 3


@forms(AMPERE)
def test_a_corner_that_the_host_moves_between_launches(form):
    form.compare(moving, (small(128), small((3, 128))))
