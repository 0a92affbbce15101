"""Shifts and dot products of vectors, at each CPU level and on the GPU."""

import itertools

import numpy as np
import pytest
from kernel_support import run

import ferrule
from ferrule import lang as T
from ferrule.ir.target import runnable_cpu_archs

SIGNS = list(itertools.product(("int8", "uint8"), repeat=2))
LANES = (4, 8, 16, 32, 64)
SHIFTED = ("int8", "uint16", "int32", "uint32", "int64")


@pytest.fixture(params=[*runnable_cpu_archs(), pytest.param("cuda", marks=pytest.mark.gpu)])
def level(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setenv("FERRULE_CPU_ARCH", request.param)
    return "cpu"


def test_dot4_is_exact_for_every_sign_and_length(level):
    @T.prim_func
    def kernel(
        a: T.Buffer((64,), "uint8"), b: T.Buffer((64,), "uint8"), out: T.Buffer((4, 5, 16), "int32")
    ):
        for _ in T.parallel(1):
            for (i, (left, right)), (j, lanes) in itertools.product(
                enumerate(SIGNS), enumerate(LANES)
            ):
                x, y = (
                    T.reinterpret(f"{dtype}x{lanes}", side.vload([0], f"uint8x{lanes}"))
                    for dtype, side in ((left, a), (right, b))
                )
                if lanes == 4:
                    out[i, j, 0] = T.dot4(x, y, 2**31 - 1)
                else:
                    out.vstore([i, j, 0], T.dot4(x, y, 2**31 - 1))

    a, b = np.random.default_rng(0).integers(0, 256, (2, 64), np.uint8)
    # These overflow 16 bits in pairs.
    a[:12], b[:12] = np.repeat([255, 128, 255], 4), np.repeat([128, 128, 255], 4)
    *_, out = run(kernel, level, a, b, np.zeros((4, 5, 16), np.int32))
    for (left, right), results in zip(SIGNS, out, strict=True):
        sums = (np.int64(a.view(left)) * b.view(right)).reshape(16, 4).sum(axis=1) + 2**31 - 1
        for lanes, result in zip(LANES, results, strict=True):
            assert result[: lanes // 4].tolist() == sums.astype(np.int32)[: lanes // 4].tolist()


@pytest.mark.parametrize("types", [("uint8", "int8", "int16"), ("int16", "int16", "int32")])
def test_dot2_adds_neighbouring_products(level, types):
    left, right, wide = types
    most = 64 // np.dtype(left).itemsize

    @T.prim_func
    def kernel(
        a: T.Buffer((most,), left), b: T.Buffer((most,), right), out: T.Buffer((2, 32), wide)
    ):
        for _ in T.parallel(1):
            for i, lanes in enumerate((most, most // 2)):
                x, y = (side.vload([0], f"{side.dtype}x{lanes}") for side in (a, b))
                out.vstore([i, 0], T.dot2(x, y, T.cast(7, f"{wide}x{lanes // 2}")))

    rng, limit = np.random.default_rng(0), np.iinfo(right).max
    a, b = rng.integers(0, limit, most, left), rng.integers(-limit, limit, most, right)
    a[:4], b[:4] = np.iinfo(left).max, [limit, limit, -limit, -limit]  # Bytes saturate.
    *_, out = run(kernel, level, a, b, np.zeros((2, 32), wide))
    pairs = (np.int64(a) * b).reshape(-1, 2).sum(axis=1)
    sums = (pairs.clip(np.iinfo(wide).min, np.iinfo(wide).max) + 7).astype(wide).tolist()
    assert out[0, : most // 2].tolist() == sums
    assert out[1, : most // 4].tolist() == sums[: most // 4]


def test_each_lane_shifts_as_a_scalar_does(level):
    @T.prim_func
    def kernel(
        x: T.Buffer((16,), "int64"),
        by: T.Buffer((16,), "int64"),
        out: T.Buffer((5, 2, 16), "int64"),
    ):
        for _ in T.parallel(1):
            for i, dtype in enumerate(SHIFTED):
                a, b = (T.cast(side.vload([0], "int64x16"), f"{dtype}x16") for side in (x, by))
                out.vstore([i, 0, 0], T.cast(a << b, "int64x16"))
                out.vstore([i, 1, 0], T.cast(a >> b, "int64x16"))

    x = np.int64([-77, 77] * 8)
    by = np.int64([0, 1, 7, 7, 8, 8, 15, 16, 31, 31, 32, 32, 63, 64, -1, -1])
    *_, out = run(kernel, level, x, by, np.zeros((5, 2, 16), np.int64))
    for dtype, (left, right) in zip(SHIFTED, out, strict=True):
        pairs = [
            (int(a), int(b) if b >= 0 else 64) for a, b in zip(x.astype(dtype), by, strict=True)
        ]
        wrapped = np.array([(a << b) % 2**64 for a, b in pairs], np.uint64).astype(dtype)
        assert left.tolist() == wrapped.tolist()
        assert right.tolist() == [a >> b for a, b in pairs]


@pytest.mark.parametrize(
    ("a", "b", "sums", "message"),
    [
        ("int32", "int32", "int32", "not int32 and int32"),
        ("int8x8", "uint8x4", "int32", "of one length"),
        ("int8x2", "int8x2", "int32", "4 or more"),
        ("int8x8", "int8x8", "float32x2", "are int32x2, not float32x2"),
    ],
)
def test_dot4_refuses_other_types(a, b, sums, message):
    with pytest.raises(ferrule.KernelError, match=message):

        @T.prim_func
        def kernel(x: T.int32):
            T.dot4(T.cast(x, a), T.cast(x, b), T.cast(x, sums))
