"""`@` for every type, and every way that its factors can lie."""

import math

import numpy as np
import pytest
from tile.forms import AMPERE, CPU, HOPPER, Form, forms, small

from ferrule import lang as T
from ferrule import tile

ADA = "sm_89"


@T.jit
def orientations(a: T.Buffer, b: T.Buffer, out: T.Buffer, SHAPE: T.constexpr, WARPS: T.constexpr):
    for _ in tile.blocks(1, warps=WARPS):
        left, right = (SHAPE[0], SHAPE[2]), (SHAPE[2], SHAPE[1])
        plain = tile.load(a, (0, 0), left) @ tile.load(b, (0, 0), right[::-1]).T
        tile.store(out, (0, 0, 0), plain)
        turned = tile.load(a, (0, 0), left[::-1]).T @ tile.load(b, (0, 0), right)
        tile.store(out, (1, 0, 0), turned)


@pytest.mark.slow
@forms(AMPERE, HOPPER)
@pytest.mark.parametrize(
    ("left", "right", "shape", "warps"),
    [
        ("float16", "float16", (64, 96, 16), 8),
        ("bfloat16", "bfloat16", (128, 48, 48), 4),
        ("float32", "float32", (32, 24, 8), 2),
        ("int8", "uint8", (64, 32, 64), 4),
        ("float8_e5m2", "float8_e4m3fn", (64, 32, 32), 4),
    ],
)
def test_each_type_either_way_round(form, left, right, shape, warps):
    calls = [(small((n, n), left), small((n, n), right, 1), small((2, n, n))) for n in (128, 41)]
    form.compare(orientations, *calls, SHAPE=shape, WARPS=warps)


@forms(CPU, slow=[ADA])
def test_eight_bit_floats(form):
    a, b = small((40, 40), "float8_e4m3fn"), small((40, 40), "float8_e5m2", 1)
    form.compare(orientations, (a, b, small((2, 40, 40))), SHAPE=(32, 16, 32), WARPS=2)


@forms(slow=[AMPERE])
def test_every_eight_bit_float_is_multiplied_exactly(form):
    codes = np.diag(np.arange(256, dtype=np.uint8))
    a, b = codes.view("float8_e4m3fn"), np.eye(256).astype("float8_e5m2")
    for turned in (False, True):  # Each type in turn has every code.
        if turned:
            a, b = np.eye(256).astype("float8_e4m3fn"), codes.view("float8_e5m2")
        *_, out = form.run(diagonal_blocks, a, b, small((256, 32)))
        expected = (b if turned else a).diagonal().astype("float32")
        np.testing.assert_array_equal(out[np.arange(256), np.arange(256) % 32], expected)


@T.jit
def diagonal_blocks(a: T.Buffer, b: T.Buffer, out: T.Buffer):
    for i in tile.blocks(256, 32, warps=1):
        product = tile.load(a, (i, i), (32, 32)) @ tile.load(b, (i, i), (32, 32)).T
        tile.store(out, (i, 0), product)


@T.jit
def in_blocks(a: T.Buffer, b: T.Buffer, table: T.Buffer, out: T.Buffer, SHAPE: T.constexpr):
    scales = table.view(-1, 200)  # Rows that are plainly aligned come with the factors' stages.
    for m, n in tile.blocks(out.shape, SHAPE):
        sums = tile.zeros(SHAPE)
        for k in range(0, a.shape[1], 32):
            rows = tile.load(scales, (k // 32, m), SHAPE[0])
            columns = tile.load(scales, (k // 32 + 1, n), SHAPE[1])
            product = tile.load(a, (m, k), (SHAPE[0], 32)) @ tile.load(b, (n, k), (SHAPE[1], 32)).T
            sums += product * (rows[:, None] + columns + tile.arange(SHAPE[1]))
        if m > 0:
            tile.store(out, (m, n), sums)
        else:
            tile.store(out, (m, n), -sums)


@forms(slow=[HOPPER])
@pytest.mark.parametrize("shape", [(128, 128), pytest.param((64, 256), marks=pytest.mark.gpu)])
def test_a_large_product_is_scaled_and_added_in_pieces(form, shape):
    arguments = a, b, table, _ = (
        *(small((rows, 96), "int8") for rows in (150, 200)),
        *map(small, [(4, 200), (150, 200)]),
    )
    scales = table[:3, :150, None] + table[1:, None] + np.arange(200) % shape[1]
    parts = (np.float64(x).reshape(-1, 3, 32) for x in (a, b))
    expected = np.einsum("igk,jgk,gij->ij", *parts, scales)
    expected[: shape[0]] *= -1
    executable = form.compile(in_blocks, *arguments, SHAPE=shape)
    for offset in (0, 1):
        np.testing.assert_array_equal(
            form.call(executable, *arguments, offset=offset)[-1], expected
        )


@T.jit
def promoted_runs(a: T.Buffer, b: T.Buffer, out: T.Buffer):
    for m, n in tile.blocks(out.shape, (64, 32), stages=2):
        sums, left = tile.zeros((64, 32)), tile.load(a, (m, 0), (64, 32))
        for turns in range(4):  # The inner loop has no turn at first.
            for k in range(turns * 32, 0, -32):
                sums += left @ tile.load(b, (n, k), (32, 32)).T
            sums += left @ tile.load(b, (n, 0), (32, 32)).T
        tile.store(out, (m, n), sums)


@forms(slow=[HOPPER])
def test_a_loop_that_promotes_shares_its_stages(form):
    a, b = small((128, 32), "float8_e4m3fn"), small((96, 128), "float8_e4m3fn")
    form.compare(promoted_runs, (a, b, small((128, 96))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 3, 7), "float16"), ((1, 24, 40), "int8"), ((9, 1, 1), "float32")]
)
def test_the_cpu_multiplies_any_shapes(shape, dtype):
    arguments = small((40, 40), dtype), small((40, 40), dtype, 1), small((2, 40, 40))
    Form(CPU).compare(orientations, arguments, SHAPE=shape, WARPS=4)


@forms(slow=[CPU, AMPERE])
def test_float32_keeps_its_accuracy_and_its_infinities(form):
    a, b = np.random.default_rng(0).standard_normal((2, 16, 64), "float32")
    a[1, 2], a[2, 3], a[3, :2], b[4, 2], b[5, 2] = math.inf, math.nan, (math.inf, -math.inf), 0, 1
    *_, out = form.run(orientations, a, b, small((2, 16, 16)), SHAPE=(16, 16, 64), WARPS=1)
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,jk", a.astype("float64"), b.astype("float64"))
    np.testing.assert_allclose(out[0], expected, rtol=0, atol=1e-5)


def squared(v):
    return v @ v + v


@T.jit
def squares(x: T.Buffer, out: T.Buffer):
    for _ in tile.blocks(1):
        tile.store(out, (0, 0), squared(tile.load(x, (0, 0), (64, 64))))


@forms(AMPERE, slow=[CPU, HOPPER])
def test_one_tile_as_both_factors(form):
    form.compare(squares, (small((64, 64), "float16"), small((64, 64))))


@T.jit
def four_products(x: T.Buffer, out: T.Buffer):
    for _ in tile.blocks(1):
        sums = tile.zeros((128, 128))
        for k in T.unroll(4):
            sums += tile.load(x, (0, k), (128, 128)) @ tile.load(x, (k, 0), (128, 128)).T
        tile.store(out, (0, 0), sums)


@pytest.mark.slow
def test_on_the_cpu_products_share_the_room_for_their_factors():
    Form(CPU).compare(four_products, (small((128, 128), "float16"), small((128, 128))))


@T.jit
def chained(x: T.Buffer, w: T.Buffer, out: T.Buffer, WARPS: T.constexpr):
    for m in tile.blocks(len(x), 64, warps=WARPS):
        gate, up = tile.zeros((64, 32)), tile.zeros((64, 32))
        for k in range(0, x.shape[1], 32):
            part = tile.load(x, (m, k), (64, 32))
            gate += part @ tile.load(w, (0, k), (32, 32)).T
            up += part @ tile.load(w, (k, 32), (32, 32))
        hidden = tile.where(gate > 0, up, 0).astype(x.dtype)
        result = hidden @ (tile.load(w, (0, 0), (32, 64)) - 1)
        result += (tile.load(w, (0, 0), (64, 32)) * 2) @ hidden.T
        tile.store(out, (m, 0), result.T - result.max(axis=0))


@forms(slow=[CPU, AMPERE, HOPPER])
@pytest.mark.parametrize("warps", [4, 8])
def test_dual_chained_and_computed_products(form, warps):
    x, w = small((100, 72), "float16"), small((72, 72), "float16")
    form.compare(chained, (x, w, small((100, 64))), WARPS=warps)
