"""Types, promotion, conversions and mathematics."""

import math
import mmap

import ml_dtypes
import numpy as np
import pytest
from kernel_support import define, run

import ferrule
from ferrule import lang as T


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("i8 + i16", "int16"),
        ("u8 + i16", "int16"),
        ("i32 + u32", "uint32"),
        ("u32 + i64", "int64"),
        ("flag + u8", "uint8"),
        ("flag + flag", "int32"),
        ("flag & flag", "bool"),
        ("i64 + f16", "float16"),
        ("f16 + bf16", "float16"),
        ("f16 + f32", "float32"),
        ("i8 + 1", "int32"),
        ("u32 + 0xFFFFFFFF", "uint32"),
        ("u32 & ~3", "uint32"),
        ("i32 + 2**31", "int64"),
        ("f16 * 2", "float16"),
        ("f16 * 2.0", "float32"),
        ("f64 * 0.1", "float64"),
        ("i32 / 2.0", "float32"),
        ("i32 >> u32", "int32"),
        ("T.exp(i32)", "float32"),
        ("T.popcount(i64)", "int32"),
        ("i32 < f16", "bool"),
        ("T.Broadcast(f16, 4) * f32", "float32x4"),
        ("T.vector(i8, 2)", "int32x2"),
        ("T.float32(T.int8x4(i8))", "float32x4"),
    ],
)
def test_the_type_of_a_result(expression, dtype):
    names = ["i8", "u8", "i16", "i32", "u32", "i64", "f16", "bf16", "f32", "f64"]
    found = []
    source = f"""
        @T.prim_func
        def kernel(flag: T.bool, {", ".join(f"{name}: T.{name}" for name in names)}):
            T.device_entry()
            T.thread_id([1])
            found.append(({expression}).dtype)
    """
    define(source, found=found)
    assert found == [dtype]


def test_division_of_negatives_is_the_same_when_folded(device):
    a, b = [-7, 7, -7], [2, -2, -2]

    @T.prim_func
    def kernel(x: T.Buffer((2, 3), "int32"), out: T.Buffer((4, 3), "int32")):
        T.device_entry()
        T.thread_id([1])
        for i in T.unroll(3):
            out[0, i], out[1, i] = x[0, i] // x[1, i], x[0, i] % x[1, i]
            out[2, i], out[3, i] = T.int32(a[i]) // b[i], T.int32(a[i]) % b[i]

    _, out = run(kernel, device, np.int32([a, b]), np.zeros((4, 3), np.int32))
    assert out.tolist() == [[-4, -4, 3], [1, -1, -1]] * 2


def test_mixed_comparisons_are_exact(device):
    @T.prim_func
    def kernel(out: T.Buffer((9,), "bool"), i: T.int32, u: T.uint64, f: T.float32, nan: T.float32):
        T.device_entry()
        T.thread_id([1])
        odd = -i + 2**24
        results = (
            *(i < T.uint32(u), i != u, u > -1, odd > f, odd > 16777216.5),
            *(T.uint8(u) != -1, T.float16(2048) < 2049, not nan > 0, T.float32(0.1) == 0.1),
        )
        for position, result in enumerate(results):
            out[position] = result

    (out,) = run(kernel, device, np.zeros(9, bool), -1, 2**64 - 1, 2.0**24, math.nan)
    assert out.tolist() == [True] * 9


def test_no_negative_zero_comes_from_nowhere(device):
    @T.prim_func
    def kernel(out: T.Buffer((4,), "float32"), zero: T.int32):
        T.device_entry()
        T.thread_id([1])
        out[0] = T.float32(zero ^ zero) - T.float32(zero)
        out[1] = -T.float64(zero) + 0
        out[2] = 0 - abs(T.float16(zero))
        out[3] = T.int32(out[3] / -4)

    assert run(kernel, device, np.ones(4, np.float32), 0)[0].tobytes() == bytes(16)


def test_the_last_byte_of_a_tensor_past_two_gigabytes(device):
    @T.prim_func
    def kernel(x: T.Buffer(("rows", "columns"), "uint8"), row: T.int32, column: T.int32):
        T.device_entry()
        T.thread_id([1])
        x[row, column] = 1
        x.view(-1)[row * x.shape[1] + column - 1] = 2
        x[row][column - 2] = 3

    shape = (65537, 32768)
    if device == "cpu":
        # Only the pages that are touched take memory.
        x = np.frombuffer(mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE), np.uint8).reshape(
            shape
        )
    else:
        import torch

        x = torch.zeros(shape, dtype=torch.uint8, device="cuda")
    ferrule.compile(kernel, target=device)(x, shape[0] - 1, shape[1] - 1)
    assert x.reshape(-1)[2_147_516_415 - 3 :].tolist() == [0, 3, 2, 1]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_narrow_float_converts_both_ways(device, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))

    @T.prim_func
    def kernel(
        x: T.Buffer(("n",), name),
        wide: T.Buffer(("n",), "float32"),
        y: T.Buffer((3, "n"), "float32"),
        narrow: T.Buffer((3, "n"), name),
    ):
        T.device_entry()
        i = T.cta_id([len(x) // 256]) * 256 + T.thread_id([256])
        wide[i] = x[i]
        for row in range(3):
            narrow[row, i] = y[row, i]

    x = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        exact = x.astype(np.float32)
        ties = exact / 2 + np.roll(exact, 1) / 2
        y = np.stack([ties, np.nextafter(ties, np.float32(0)), exact * np.float32(1.3)])
        largest = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
        expected = y.clip(-largest, largest).astype(dtype)
        _, wide, _, narrow = run(
            kernel, device, x, np.zeros_like(exact), y, np.zeros_like(expected)
        )
        np.testing.assert_array_equal(wide, exact)
        np.testing.assert_array_equal(narrow.astype(np.float32), expected.astype(np.float32))


SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh floor ceil trunc"
UNARY = {
    **{name: getattr(np, name) for name in f"{SAME_NAME} round fabs isnan isinf isfinite".split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "nearbyint": np.rint,
}
BINARY = {
    **{name: getattr(np, name) for name in ("pow", "atan2", "fmod", "hypot", "copysign")},
    "min": np.fmin,
    "max": np.fmax,
}


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float16", 1e-3), ("float32", 1e-6), ("float64", 1e-14)]
)
def test_mathematics(device, name, tolerance):
    count = len(UNARY) + len(BINARY) + 2

    @T.prim_func
    def kernel(x: T.Buffer((2, 32), name), out: T.Buffer((count, 32), name)):
        T.device_entry()
        i = T.thread_id([32])
        a, b = x[0, i], x[1, i]
        results = [getattr(T, f)(a) for f in UNARY] + [getattr(T, f)(a, b) for f in BINARY]
        for row, result in enumerate([*results, T.fma(a, b, a), T.ldexp(a, T.int64(i) - 28)]):
            out[row, i] = result

    x = np.random.default_rng(0).uniform(-3, 3, (2, 32)).astype(name)
    x[0, :6] = [0, 0.5, 2.5, -1.5, np.inf, np.nan]
    _, out = run(kernel, device, x, np.zeros((count, 32), name))
    a, b = x.astype(float)
    with np.errstate(all="ignore"):
        expected = {f: UNARY[f](a) for f in UNARY} | {f: BINARY[f](a, b) for f in BINARY}
        expected |= {"fma": a * b + a, "ldexp": np.ldexp(a, np.arange(32) - 28)}
        for found, (function, values) in zip(out, expected.items(), strict=True):
            smallest = np.finfo(name).smallest_subnormal
            np.testing.assert_allclose(
                found, values.astype(name), tolerance, smallest, err_msg=function
            )


def test_bits_limits_and_lanes(device):
    @T.prim_func
    def kernel(out: T.Buffer((16,), "float64"), x: T.int32, one: T.float32):
        T.device_entry()
        T.thread_id([1])
        v = T.vector(one, 2, 3, 4)
        v[x & 3] = 9
        first, *_, last = v
        results = (
            *(T.popcount(x), T.clz(T.int16(x & 255)), T.ctz(T.int64(x)), T.clz(T.uint8(1))),
            *(T.reinterpret("int32", one), T.cuda.uint_as_float(T.cuda.float_as_uint(one) + 1)),
            *(T.min_value("float16"), T.max_value("int8"), T.infinity("float32")),
            *(T.nextafter(one, 0), T.cuda.fdividef(one, 4), round(one * 2.5) + int(one * 1.9)),
            *(v[x & 3], first + last, T.Shuffle([v, v * 2], [5]), T.Shuffle([v], [3, 0])[1]),
        )
        for position, result in enumerate(results):
            out[position] = result

    (out,) = run(kernel, device, np.zeros(16), -6, 1.0)
    assert out.tolist() == [
        *(30, 8, 1, 7, 0x3F800000, 1 + 2**-23, -65504, 127, math.inf),
        *(1 - 2**-24, 0.25, 3, 9, 5, 4, 1),
    ]


def test_fast_exp2_is_within_two_ulp(device):
    @T.prim_func
    def kernel(x: T.Buffer(("n",)), y: T.Buffer(("n",))):
        for i in T.parallel(len(x)):
            y[i] = T.cuda.fast_exp2(x[i])

    special = [-np.inf, -1e30, -126.5, -126, 0, 127.999, 128, 1e30, np.inf, np.nan]
    x = np.float32([*special, *np.random.default_rng(0).uniform(-126, 128, 5000)])
    _, y = run(kernel, device, x, np.empty_like(x))
    with np.errstate(over="ignore"):
        expected = np.where(x < -126, 0, np.exp2(np.float64(x))).astype(np.float32)
    np.testing.assert_allclose(y, expected, rtol=2**-22)
