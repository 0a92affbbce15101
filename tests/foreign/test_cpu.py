"""Triton's operations on the CPU, against NumPy. Each kernel has many cases, to save compiles."""

import math

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from foreign.cpu_launches import compile_launch, launch
from triton.language.extra import libdevice

from ferrule.foreign.triton.descriptors import TensorDescriptor

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@triton.jit
def put(out, results):
    """Each tensor goes, flattened, to the start of a row of 64."""
    for row in tl.static_range(len(results)):
        value = results[row]
        flat = tl.reshape(value, (value.numel,))
        tl.store(out + row * 64 + tl.arange(0, value.numel), flat.to(out.dtype.element_ty))


def assert_rows(out, expected, tolerance=0):
    for row, (found, wanted) in enumerate(zip(out, expected, strict=False)):
        wanted = np.ravel(wanted).astype(out.dtype)
        message, found = f"row {row}", found[: wanted.size]
        if tolerance:
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=message)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=message)
    assert not out[len(expected) :].any(), "a row has no expected value"


@triton.jit
def integers(x, y, out):
    i = tl.arange(0, 64)
    a, b = tl.load(x + i), tl.load(y + i)
    u, v, by = a.to(tl.uint32), b.to(tl.uint32), b & 31
    p, q, small, byte = a < 0, b < 0, a.to(tl.int8), a.to(tl.uint8)
    wide = tl.umulhi(a.to(tl.int64).to(tl.uint64), b.to(tl.int64).to(tl.uint64))
    put(out, (a // b, a % b, u // v, u % v, a * b, a >> by, u >> by, a << by, tl.abs(a), -a))
    put(out + 640, (tl.minimum(u, v), tl.maximum(u, v), tl.minimum(a, b), u < v, a <= b, ~a))
    put(out + 1024, (small * small, byte // 3, byte >> 1, p + q, p ^ q, p < q, tl.umulhi(u, v)))
    put(out + 1472, (wide, libdevice.mulhi(a, b), libdevice.popc(a), libdevice.clz(a)))
    put(out + 1728, (libdevice.ffs(a), u.to(tl.float64), p.to(tl.float32), byte.to(tl.float16)))


def test_integers_divide_as_in_c_and_take_their_sign_from_the_operation(rng):
    a = np.int32([-(2**31), 2**31 - 1, 0, -7, 7, -7, *rng.integers(-(2**31), 2**31, 58)])
    b = np.int32([3, -1, 5, 2, -2, -2, *rng.integers(-(2**31), 2**31, 58) >> np.arange(58) % 20])
    out = np.zeros((31, 64), "int64")
    launch(integers, (1,), a, b, out)
    u, v, by, p, q = a.view("uint32"), b.view("uint32"), b & 31, a < 0, b < 0
    small, byte, pairs = a.astype("int8"), a.astype("uint8"), np.int64([a, b]).T.tolist()
    expected = [
        *(np.trunc(a / b), np.fmod(a, b), u // v, u % v, a * b, a >> by, u >> by, a << by),
        *(abs(a), -a, np.minimum(u, v), np.maximum(u, v), np.minimum(a, b), u < v, a <= b, ~a),
        *(small * small, byte // 3, byte >> 1, p ^ q, p ^ q, p < q, np.uint64(u) * v >> 32),
        np.uint64([(x % 2**64) * (y % 2**64) >> 64 for x, y in pairs]),
        np.int64(a) * b >> 32,
        [x.bit_count() for x in u.tolist()],
        [32 - x.bit_length() for x in u.tolist()],
        [(x & -x).bit_length() for x in u.tolist()],
        *(u, p, byte),
    ]
    assert_rows(out, expected)


@triton.jit
def floats(x, y, out):
    i = tl.arange(0, 64)
    a, b = tl.load(x + i), tl.load(y + i)
    keep: tl.constexpr = tl.PropagateNan.ALL
    put(out, (tl.minimum(a, b), tl.maximum(a, b), tl.minimum(a, b, keep), tl.maximum(a, b, keep)))
    put(out + 256, (tl.clamp(a, -1.0, 1.0), tl.clamp(a, -1.0, 1.0, keep), a % b, a / b, tl.abs(a)))
    put(out + 576, (a < b, a <= b, a > b, a >= b, a == b, a != b, a.to(tl.int1), a.to(tl.int32)))
    put(out + 1088, (a.to(tl.float16) * b.to(tl.float16), a.to(tl.bfloat16), a.to(tl.float8e4nv)))
    put(out + 1280, (a.to(tl.bfloat16, "rtz"), a.to(tl.int32, bitcast=True), a.to(tl.uint32)))
    put(out + 1472, (tl.where(a > 0, float("-inf"), 0.1), tl.floor(a), libdevice.round(a)))
    put(out + 1664, (libdevice.rint(a), libdevice.isnan(a), libdevice.signbit(a)))
    put(out + 1856, (libdevice.float2int_rd(a), libdevice.copysign(a, b), libdevice.isinf(a)))


def test_floats_follow_tritons_rules_for_nan_and_rounding(rng):
    a = np.float32([np.nan, 1, np.nan, np.inf, -0.0, 2.5, -3.5, 3e9, *rng.normal(0, 9, 56)])
    b = np.float32([1, np.nan, np.nan, np.inf, 0.0, 2.5, 2, -1, *rng.normal(0, 9, 56)])
    out = np.zeros((32, 64))
    launch(floats, (1,), a, b, out)
    whole = np.nan_to_num(np.float64(a))
    with np.errstate(all="ignore"):
        expected = [
            *(np.fmin(a, b), np.fmax(a, b), np.minimum(a, b), np.maximum(a, b)),
            *(np.fmin(np.fmax(a, -1), 1), np.clip(a, -1, 1), np.fmod(a, b), a / b, abs(a)),
            *(a < b, a <= b, a > b, a >= b, a == b, a != b, a != 0),
            np.trunc(whole).clip(-(2**31), 2**31 - 1),
            np.float16(a) * np.float16(b),
            a.astype(ml_dtypes.bfloat16),
            a.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn),
            (a.view("uint32") & 0xFFFF0000).view("float32"),
            *(a.view("int32"), np.trunc(whole).clip(0, 2**32 - 1)),
            *(np.float32(np.where(a > 0, -np.inf, 0.1)), np.floor(a)),
            *(np.trunc(a + np.copysign(np.float64(0.5), a)), np.rint(a), np.isnan(a)),
            *(np.signbit(a), np.floor(whole).clip(-(2**31), 2**31 - 1)),
            *(np.copysign(a, b), np.isinf(a)),
        ]
    assert_rows(out, expected)


@triton.jit
def functions(x, out):
    a = tl.load(x + tl.arange(0, 64))
    put(out, (tl.exp(a), tl.exp2(a), tl.log(a), tl.log2(a), tl.sqrt(a), tl.rsqrt(a), tl.sin(a)))
    put(out + 448, (tl.cos(a), tl.erf(a), tl.sigmoid(a), tl.fma(a, a, a), tl.sqrt_rn(a)))
    put(out + 768, (libdevice.tanh(a), libdevice.pow(a, a), libdevice.pow(a, 3), tl.div_rn(1.0, a)))
    put(out + 1024, (libdevice.erf(a.to(tl.float64)), libdevice.erfc(a), libdevice.normcdf(a)))
    put(out + 1216, (libdevice.log1p(a), libdevice.fast_expf(a), libdevice.atan2(a, 2.0)))
    put(out + 1408, (libdevice.lgamma(a), libdevice.rcbrt(a), libdevice.ldexp(a, 3)))


def test_mathematical_functions(rng):
    x, out = np.float32(rng.uniform(0.1, 5, 64)), np.zeros((25, 64))
    launch(functions, (1,), x, out)
    a = np.float64(x)
    erf, lgamma = np.vectorize(math.erf), np.vectorize(math.lgamma)
    expected = [
        *(np.exp(a), 2**a, np.log(a), np.log2(a), a**0.5, a**-0.5, np.sin(a), np.cos(a), erf(a)),
        *(1 / (1 + np.exp(-a)), a * a + a, a**0.5, np.tanh(a), a**a, a**3, 1 / a, erf(a)),
        *(1 - erf(a), (1 + erf(a / 2**0.5)) / 2, np.log1p(a), np.exp(a), np.arctan2(a, 2)),
        *(lgamma(a), a ** (-1 / 3), a * 8),
    ]
    assert_rows(out, expected, 1e-6)


@triton.jit
def merge_moments(count, mean, other_count, other_mean):
    total = count + other_count
    return total, (count * mean + other_count * other_mean) / total


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def rearrangements(x, out):
    i = tl.arange(0, 64)
    flat = tl.load(x + i)
    cube, rows, ones = flat.reshape(2, 4, 8), flat.reshape(4, 16), tl.full((4, 16), 1, tl.float32)
    even, odd = tl.split(flat.reshape(32, 2))
    put(out, (cube.permute(2, 0, 1), rows.T.reshape(2, 32).T, tl.join(odd, even), tl.flip(rows, 1)))
    put(out + 256, (tl.sum(cube, 0), tl.max(cube, 1), tl.min(cube, 2), tl.argmax(rows, 1)))
    put(out + 512, (tl.reduce((ones, rows), 1, merge_moments)[1], tl.reduce(rows, 0, larger)))
    put(out + 640, (tl.cumsum(cube, 1), tl.cumsum(rows, 1, reverse=True), tl.sum(rows[None], 0)))
    put(out + 832, (tl.associative_scan((ones * 2, rows), 1, compose)[1], tl.sort(even)))
    put(
        out + 960, (tl.gather(rows, (i.reshape(4, 16) * 7) % 4, 0), tl.sum(rows, 1)[:, None] + rows)
    )
    put(out + 1088, (tl.histogram(flat.to(tl.int32), 8, mask=i < 50), tl.interleave(odd, even)))
    put(out + 1216, (tl.map_elementwise(larger, odd, even), tl.cat(odd, even, can_reorder=True)))


def test_shapes_reductions_and_scans(rng):
    x, out = np.float32(rng.integers(-3, 10, 64)), np.zeros((21, 64), "float32")
    launch(rearrangements, (1,), x, out)
    cube, rows, even, odd = x.reshape(2, 4, 8), x.reshape(4, 16), x[::2], x[1::2]
    powers = 2.0 ** np.arange(16)
    expected = [
        *(
            cube.transpose(2, 0, 1),
            rows.T.reshape(2, 32).T,
            np.stack([odd, even], 1),
            rows[:, ::-1],
        ),
        *(cube.sum(0), cube.max(1), cube.min(2), rows.argmax(1), rows.mean(1), rows.max(0)),
        *(cube.cumsum(1), rows[:, ::-1].cumsum(1)[:, ::-1], rows),
        *((rows / powers).cumsum(1) * powers, np.sort(even)),
        np.take_along_axis(rows, np.arange(64).reshape(4, 16) * 7 % 4, 0),
        rows.sum(1, keepdims=True) + rows,
        *([np.sum(x[:50] == value) for value in range(8)], np.stack([odd, even], 1)),
        *(np.maximum(odd, even), np.concatenate([odd, even])),
    ]
    assert_rows(out, expected)


@triton.jit
def collatz_steps(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@triton.jit
def classify(tensor, n):
    if n % 3 == 0:
        if n % 2 == 0:
            return tensor * 2
        tensor += 5
    elif n == 1:
        return -tensor
    return tensor + 1


@triton.jit
def control_flow(x, y, out):
    n = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    if n == 5:
        return
    i = tl.arange(0, 64)
    a, b, square, moving, total = i, i * 0 + 1, i.reshape(8, 8), i, i * 0
    source, other = x + i, y + i
    for k in range(n, -1, -1):
        a, b, square, moving = b, a + b, square.T + i.reshape(8, 8), moving + k
        total += classify(tl.load(source), k)
        source, other = other, source
    halved = i
    while tl.max(halved) > n:
        halved >>= 1
    chosen = x if n % 2 == 0 else y + 1
    mixed = tl.load(tl.where(i % 2 == 0, x + i, y + i)) + tl.load(chosen)
    put(out + n * 512, (a, square, moving, total, halved, mixed, classify(i, n)))
    tl.store(out + n * 512 + 448, collatz_steps(n + 1))


@pytest.mark.parametrize("check", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_loops_branches_early_returns_and_pointers_that_change_their_tensor(check, rng):
    x, y = np.int32(rng.integers(0, 99, (2, 64)))
    out, i = np.zeros((8, 8, 64), "int32"), np.arange(64)
    launch(control_flow, (4, 2), x, y, out, check=check)

    def classified(tensor, n):
        return {0: tensor * 2, 6: tensor * 2, 3: tensor + 6, 1: -tensor}.get(n, tensor + 1)

    for n, steps in enumerate([0, 1, 7, 2, 5, 8, 16, 3]):
        a, b, square, halved = i, i * 0 + 1, i.reshape(8, 8), i
        for _ in range(n + 1):
            a, b, square = b, a + b, square.T + i.reshape(8, 8)
        while halved.max() > n:
            halved = halved >> 1
        total = sum(classified((x, y)[(n - k) % 2], k) for k in range(n + 1))
        mixed = np.where(i % 2, y, x) + (y[1] if n % 2 else x[0])
        expected = [a, square, i + sum(range(n + 1)), total, halved, mixed, classified(i, n), steps]
        assert_rows(out[n], [] if n == 5 else expected)


@triton.jit
def products(x, small, out):
    i = tl.arange(0, 1024)
    a, narrow = tl.load(x + i), tl.load(small + i).reshape(32, 32)
    batch, rows = a.reshape(2, 16, 32), a.reshape(32, 32)
    halves = tl.dot(rows.to(tl.float16), rows.T.to(tl.float16), out_dtype=tl.float16)
    tl.store(out + i, tl.dot(rows, rows, rows).reshape(1024))
    tl.store(out + 1024 + i, halves.reshape(1024))
    tl.store(out + 2048 + i, tl.dot(narrow, narrow).reshape(1024))
    tl.store(out + 3072 + tl.arange(0, 512), tl.dot(batch, batch.permute(0, 2, 1)).reshape(512))


def test_dot(rng):
    x, small = np.float32(rng.integers(-4, 5, (32, 32))), np.int8(rng.integers(-128, 128, (32, 32)))
    out, batch = np.zeros((4, 1024), "float32"), x.reshape(2, 16, 32)
    launch(products, (1,), x, small, out)
    assert_rows(out, [x @ x + x, x @ x.T, np.int32(small) @ small, batch @ batch.swapaxes(1, 2)])


@triton.jit
def atomics(x, sums, whole, unsigned, lock, guarded, tickets):
    n, i = tl.program_id(0), tl.arange(0, 8)
    a = tl.load(x + n * 8 + i)
    tl.atomic_add(sums + i, a, mask=i < 7, sem="relaxed")
    tl.atomic_max(sums + 8 + i, a)
    tl.atomic_min(sums + 16 + i, a)
    b = a.to(tl.int32)
    tl.atomic_and(whole + i, b | 0x70)
    tl.atomic_or(whole + 8 + i, b & 0x33)
    tl.atomic_xor(whole + 16 + i, b)
    tl.atomic_min(whole + 24 + i, b)
    tl.atomic_max(unsigned + i, b.to(tl.uint32))
    tl.store(tickets + tl.atomic_add(lock + 1, 1), n)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(guarded + i, tl.load(guarded + i) + a)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("check", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_atomics_and_a_lock(check, rng):
    x = np.float32(rng.integers(-99, 99, (40, 8)))
    sums, whole = np.zeros((3, 8), "float32"), np.int32([[-1], [0], [0], [0]]).repeat(8, 1)
    unsigned, lock = np.zeros(8, "uint32"), np.zeros(2, "int32")
    guarded, tickets = np.zeros(8, "float32"), np.zeros(40, "int32")
    launch(atomics, (40,), x, sums, whole, unsigned, lock, guarded, tickets, check=check)
    b = np.int32(x)
    assert_rows(sums, [x.sum(0) * (np.arange(8) < 7), x.max(0), x.min(0)])
    bits = np.bitwise_and.reduce(b | 0x70), np.bitwise_or.reduce(b & 0x33), np.bitwise_xor.reduce(b)
    assert_rows(whole, [*bits, b.min(0)])
    assert_rows(np.int64([unsigned, guarded]), [b.view("uint32").max(0), x.sum(0)])
    assert sorted(tickets) == list(range(40))


@triton.jit
def spinning(flags, totals):
    n = tl.program_id(0)
    while tl.load(flags + n, volatile=True) == 0:
        pass
    tl.atomic_xchg(totals + n + 1, tl.load(totals + n, volatile=True) + n)
    tl.atomic_xchg(flags + n + 1, 1)


@triton.jit
def polling(flags, totals):
    n = tl.program_id(0)
    tl.atomic_poll(flags + n, 1)
    never = tl.atomic_poll(flags, 7, timeout_ns=1000)
    tl.store(totals + n + 1, tl.load(totals + n) + n * tl.atomic_load(flags + n) + never)
    tl.atomic_store(flags + n + 1, 1)


@pytest.mark.parametrize("kernel", [spinning, polling] if RELEASE >= (3, 9) else [spinning])
def test_programs_wait_for_each_other(kernel):
    flags, totals = np.int32([1, *[0] * 20]), np.zeros(21, "int32")
    launch(kernel, (20,), flags, totals)
    np.testing.assert_array_equal(totals[1:], np.arange(20).cumsum())


@triton.jit
def addressing(x, flags, given, strided, out, copy, rows, step):
    i = tl.arange(0, 64)
    made = tl.make_tensor_descriptor(x, (rows, 12), (12, 1), (8, 8))
    put(out, (made.load((4, 8)), given.load((-2, 0)), tl.load(x + i, i < 37, -1.0)))
    put(out + 192, (tl.load(x + 1 + i), tl.load(x + 63 - i), tl.load(flags + i)))
    put(out + 384, (tl.load(x.to(tl.pointer_type(tl.uint8)) + 5 + i), tl.load(x + i // 2)))
    far = (x.to(tl.int64) + 8).to(tl.pointer_type(tl.float32))
    put(out + 512, (tl.load(far + i), tl.load(strided + tl.arange(0, 8) * step)))
    tl.store(flags + i, i % 3 == 0, i >= 32)
    tl.make_tensor_descriptor(copy, (rows, 12), (12, 1), (8, 8)).store((4, 8), given.load((0, 0)))


def test_masks_descriptors_and_casts_of_pointers(rng):
    x, flags = np.float32(rng.normal(size=(10, 12))), rng.random(64) < 0.5
    out, copy, flat, i = np.zeros((10, 64), "float32"), x * 0, x.ravel(), np.arange(64)

    def arguments(x, flags, out, copy):
        given = TensorDescriptor.from_tensor(x, [8, 8], padding="nan")
        values = (x, flags, given, x[2:, 3], out, copy, 10, 12)
        return dict(zip(addressing.arg_names, values, strict=True))

    arrays = [x, flags.copy(), out, copy]
    compile_launch(addressing, (1,), arrays, arguments)(*arrays)
    expected = [
        np.pad(x[4:, 8:], ((0, 2), (0, 4))),
        np.pad(x[:6, :8], ((2, 0), (0, 0)), constant_values=np.nan),
        *(np.where(i < 37, flat[:64], -1), flat[1:65], flat[63::-1], flags),
        *(flat.view("uint8")[5:69], flat[i // 2], flat[2:66], x[2:, 3]),
    ]
    assert_rows(out, expected)
    np.testing.assert_array_equal(arrays[1], np.where(i >= 32, i % 3 == 0, flags))
    np.testing.assert_array_equal(copy, np.pad(x[:6, :4], ((4, 0), (8, 0))))


@triton.jit
def transpose_blocks(x, y, rows, columns):
    source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (0, 0), (16, 8), (1, 0))
    target = tl.make_block_ptr(y, (columns, rows), (rows, 1), (0, 0), (8, 16), (1, 0))
    for _ in range(0, columns, 8):
        block = tl.load(source, boundary_check=(0, 1), padding_option="zero")
        tl.store(target, block.T + tl.sum(block), boundary_check=(0, 1))
        source, target = source.advance((0, 8)), target.advance((8, 0))


@pytest.mark.skipif(RELEASE >= (3, 9), reason="Triton has removed block pointers")
def test_block_pointers(rng):
    x, y = np.int32(rng.integers(0, 99, (11, 19))), np.zeros((19, 11), "int32")
    launch(transpose_blocks, (1,), x, y, 11, 19)
    sums = np.add.reduceat(x.sum(0), [0, 8, 16]).repeat(8)[:19]
    np.testing.assert_array_equal(y, (x + sums).T)


@triton.jit(noinline=True)
def add_to(target, source, n):
    if n < 0:
        return n
    tl.store(target, tl.load(source) + n)
    return n + 1


@triton.jit
def oddities(pair, empty, table, out, SEED: tl.constexpr):
    tl.extra.cuda.gdc_wait()
    x, n = pair
    one, i = tl.arange(0, 1), tl.arange(0, 64)
    single = tl.load(x + one)
    put(out, (tl.cumsum(single, 0) + tl.sum(single), tl.load(empty + i, i < n - 3, 2)))
    add_to(out + 129, out + 128, add_to(out + 128, x, n))
    turns = 0
    for _ in range(n, 0, 2 - n):
        turns += 1
    put(out + 192, (single * turns + single.item(), tl.randint(SEED, one * 0)))
    rows = tl.make_tensor_descriptor(table, (4, 8), (8, 1), (2, 8))
    rows.atomic_add((3, 0), tl.full((2, 8), 5, tl.int32))
    tl.device_assert(n > 0, 'a message) -> i32 loc("with" {')
    tl.extra.cuda.gdc_launch_dependents()


@pytest.mark.slow
def test_single_elements_empty_tensors_tuples_and_calls():
    arrays = [np.int32([10]), np.int32([]), np.ones((4, 8), "int32"), np.zeros((5, 64), "int32")]

    def arguments(x, empty, table, out):
        return {
            "pair": (x, 3),
            "empty": empty,
            "table": table,
            "out": out,
            "SEED": 0,
            "debug": True,
        }

    compile_launch(oddities, (1,), arrays, arguments)(*arrays)
    # On a GPU a run-time step counts only upward. The last is Philox's published answer for zeros.
    assert_rows(arrays[3], [20, [2] * 64, [13, 17], 10, 0x6627E8D5])
    np.testing.assert_array_equal(arrays[2], np.repeat([[1], [1], [1], [6]], 8, 1))


@triton.jit
def centre(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + i)
    tl.store(y + i, row - tl.max(row))


@pytest.mark.slow
def test_a_programs_tensors_may_be_larger_than_a_threads_stack(rng):
    x = rng.normal(size=(2, 1 << 20))
    y = np.zeros_like(x)
    launch(centre, (2,), x, y, BLOCK=1 << 20, check=False)
    np.testing.assert_array_equal(y, x - x.max(1, keepdims=True))


@triton.jit
def chatter(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print('100% "a" \\ b', values)
    tl.device_print("bits", tl.sum(values.to(tl.int32)), hex=True)


def test_device_print(capfd):
    launch(chatter, (1,), np.uint8([200, 7]))
    assert capfd.readouterr().out.splitlines() == [
        'pid (0, 0, 0) idx (0) 100% "a" \\ b: 200',
        'pid (0, 0, 0) idx (1) 100% "a" \\ b: 7',
        "pid (0, 0, 0) idx () bits: 0x000000cf",
    ]
