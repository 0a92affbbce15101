"""The 4-bit float and E8M0, which are types of values only."""

import ml_dtypes
import numpy as np
import pytest
from kernel_support import define, run

import ferrule
from ferrule import lang as T
from ferrule.ir.types import parse_dtype

FP4, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu


def samples(dtype):
    """Each value, each tie, their neighbours, and what is out of range: in a multiple of 8."""
    exact = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype("f")
    middles = np.concatenate([exact, exact / 2 + np.roll(exact, 1) / 2])
    specials = np.float32([0, -0.0, -1, 1e-45, 3.4e38, np.inf, -np.inf, np.nan])
    return np.concatenate([middles, *(np.nextafter(middles, to) for to in (0, np.inf)), specials])


def rounded(x, dtype):
    """As ml_dtypes has it, but saturating."""
    with np.errstate(all="ignore"):
        if dtype is FP4:
            return np.nan_to_num(x, nan=6).clip(-6, 6).astype(FP4)
        # ml_dtypes rounds up what is subnormal in float32, so small values are scaled first.
        scale = np.where(x < 1, 2.0**64, 1)
        clipped = np.where(x < 0, np.nan, np.float64(x).clip(2.0**-127, 2.0**127))
        return (np.float64((clipped * scale).astype(E8M0)) / scale).astype(E8M0)


@T.prim_func
def convert(
    x: T.Buffer(("n",)),
    nibbles: T.Buffer(("m",), "uint32"),
    exponents: T.Buffer(("n",), "uint8"),
    back: T.Buffer((5, "n")),
):
    for word in T.parallel(len(nibbles)):
        eight = T.cast(x.vload([word * 8], "float32x8"), "float4_e2m1fnx8")
        nibbles[word] = T.reinterpret("uint32", eight)
        back.vstore([0, word * 8], T.float32x8(T.reinterpret("float4_e2m1fnx8", nibbles[word])))
        for lane in range(8):
            i = word * 8 + lane
            exponents[i] = T.reinterpret("uint8", T.float8_e8m0fnu(x[i]))
            scale = T.reinterpret("float8_e8m0fnu", exponents[i])
            back[1, i], back[2, i] = scale, eight[lane] * scale
            back[3, i] = T.float4_e2m1fn(x[i]) + eight[lane]
            back[4, i] = T.int32(T.bool(eight[lane])) + 2 * T.int32(T.bool(scale))


def test_every_value_and_tie_converts_both_ways(device):
    x = np.concatenate([samples(FP4), samples(E8M0)])
    outputs = (
        np.zeros(len(x) // 8, np.uint32),
        np.zeros(len(x), np.uint8),
        np.zeros((5, len(x)), "f"),
    )
    _, nibbles, exponents, back = run(convert, device, x, *outputs)
    codes, scales = rounded(x, FP4), rounded(x, E8M0)
    pairs = codes.view(np.uint8).reshape(-1, 2)
    np.testing.assert_array_equal(nibbles.view(np.uint8), pairs[:, 0] | pairs[:, 1] << 4)
    np.testing.assert_array_equal(exponents, scales.view(np.uint8))
    codes, scales = np.float32(codes), np.float32(scales)
    with np.errstate(over="ignore"):
        wanted = (
            codes,
            scales,
            codes * scales,
            np.float32(rounded(2 * codes, FP4)),
            2 + (codes != 0),
        )
    np.testing.assert_array_equal(back, wanted)


@pytest.mark.parametrize("dtype", [FP4, E8M0])
def test_constants_round_alike(dtype):
    x, ours = samples(dtype), parse_dtype(dtype.__name__)
    assert [repr(ours.convert(float(value))) for value in x] == [
        repr(float(value)) for value in rounded(x, dtype)
    ]


@pytest.mark.parametrize(
    ("parameter", "statement"),
    [
        ("x: T.Buffer((8,), 'float4_e2m1fn')", "pass"),
        ("x: T.float8_e8m0fnu", "pass"),
        ("x: T.Buffer((8,), 'uint8')", "x.view('float4_e2m1fn')"),
        ("x: T.int32", "T.alloc_local((2,), 'float8_e8m0fnux4')"),
    ],
)
def test_memory_cannot_have_these_types(parameter, statement):
    source = f"@T.prim_func\ndef kernel({parameter}):\n    T.device_entry()\n    {statement}\n"
    with pytest.raises(ferrule.KernelError, match="a type of values, not of memory"):
        ferrule.compile(define(source)["kernel"], "cpu")
