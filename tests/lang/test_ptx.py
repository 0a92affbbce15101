"""Each emulated instruction against a model written from the PTX manual, on both devices."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from kernel_support import compile_for_gpu, run

from ferrule import KernelError
from ferrule import lang as T
from ferrule.ir.intrinsics import ptx

N = 256
BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
HALVES = {"f16": np.float16, "bf16": BF16}


def rng():
    return np.random.default_rng(0)


def run_each(device, cases):
    """Run instructions with one result on columns of raw bits. Gives a row of bits for each."""
    names = list(cases)
    operands = np.zeros((len(names), 4, N), np.uint64)
    for rows, columns in zip(operands, cases.values(), strict=True):
        for row, column in zip(rows, columns, strict=False):
            row[:] = column if isinstance(column, int) else column.view(f"u{column.itemsize}")

    def operand(bits, kind, given):
        if isinstance(kind, ptx.Immediate):
            return given
        return T.reinterpret(str(kind), T.cast(bits, f"uint{kind.bits}"))

    @T.prim_func
    def kernel(x: T.Buffer(operands.shape, "uint64"), out: T.Buffer((len(names), N), "uint64")):
        T.device_entry()
        i = T.thread_id([N])
        for case, name in enumerate(names):
            found = ptx.find_instruction(name)
            result = T.local_scalar(str(found.outputs[0]))
            kinds = enumerate(zip(found.inputs, cases[name], strict=True))
            T.ptx[name](result, *[operand(x[case, k, i], *pair) for k, pair in kinds])
            out[case, i] = T.reinterpret(f"uint{result.dtype.bits}", result)

    _, out = run(kernel, device, operands, np.zeros((len(names), N), np.uint64))
    return dict(zip(names, out, strict=True))


def bits_of(word, width):
    return [word >> i & 1 for i in range(width)]


def word_of(bits):
    return sum(bit << i for i, bit in enumerate(bits))


def signed(word, width):
    return word - (word >> width - 1 << width)


def prmt(a, b, c):
    source, result = (a | b << 32).to_bytes(8, "little"), []
    for nibble in (c >> 4 * i & 15 for i in range(4)):
        result.append(source[nibble] if nibble < 8 else 255 * (source[nibble - 8] > 127))
    return int.from_bytes(result, "little")


def bfe(width, is_signed):
    def model(a, start, length):
        bits, start, length = bits_of(a, width), start & 255, length & 255
        fill = bits[min(start + length, width) - 1] if is_signed and length else 0
        return word_of((bits[start : start + length] + [fill] * width)[:width])

    return model


def bfi(width):
    def model(a, b, start, length):
        bits, start, length = bits_of(b, 600), start & 255, length & 255
        bits[start : start + length] = bits_of(a, length)
        return word_of(bits[:width])

    return model


def dp4a(left, right):
    def model(a, b, c):
        x, y = (np.uint32([word]).view(kind).astype(int) for word, kind in ((a, left), (b, right)))
        return (int(x @ y) + c) % 2**32

    return model


def test_bit_instructions(device):
    generator = rng()
    a, b, c = generator.integers(0, 2**32, (3, N), np.uint32)
    wide, other = generator.integers(0, 2**64, (2, N), np.uint64)
    start, length = generator.integers(0, 70, (2, N), np.uint32)
    a[:2], start[2:4], length[4:8] = (0, 2**32 - 1), (255, 32), (0, 255, 32, 64)
    cases = {
        "lop3.b32": ((a, b, c, 0xEA), lambda a, b, c, _: a & b | c),
        "and.b32": ((a, b), lambda a, b: a & b),
        "prmt.b32": ((a, b, c), prmt),
        "bfe.u32": ((a, start, length), bfe(32, False)),
        "bfe.s32": ((a, start, length), bfe(32, True)),
        "bfe.u64": ((wide, start, length), bfe(64, False)),
        "bfe.s64": ((wide, start, length), bfe(64, True)),
        "bfi.b32": ((a, b, start, length), bfi(32)),
        "bfi.b64": ((wide, other, start, length), bfi(64)),
        "shf.l.wrap.b32": ((a, b, start), lambda a, b, n: (b << n % 32 | a >> 32 - n % 32) % 2**32),
        "shf.r.wrap.b32": ((a, b, start), lambda a, b, n: (b << 32 - n % 32 | a >> n % 32) % 2**32),
        "shf.l.clamp.b32": (
            (a, b, start),
            lambda a, b, n: a if n > 31 else (b << n | a >> 32 - n) % 2**32,
        ),
        "shf.r.clamp.b32": (
            (a, b, start),
            lambda a, b, n: b if n > 31 else (b << 32 - n | a >> n) % 2**32,
        ),
        "brev.b32": ((a,), lambda a: word_of(bits_of(a, 32)[::-1])),
        "brev.b64": ((wide,), lambda a: word_of(bits_of(a, 64)[::-1])),
        "popc.b64": ((wide,), int.bit_count),
        "clz.b32": ((a,), lambda a: 32 - a.bit_length()),
        "mul.hi.u32": ((a, b), lambda a, b: a * b >> 32),
        "mul.hi.s64": ((wide, other), lambda a, b: (signed(a, 64) * signed(b, 64) >> 64) % 2**64),
        "dp4a.s32.s32": ((a, b, c), dp4a(np.int8, np.int8)),
        "dp4a.u32.s32": ((a, b, c), dp4a(np.uint8, np.int8)),
        "dp4a.u32.u32": ((a, b, c), dp4a(np.uint8, np.uint8)),
    }
    found = run_each(device, {name: columns for name, (columns, _) in cases.items()})
    for name, (columns, model) in cases.items():
        rows = zip(*(np.broadcast_to(column, N).tolist() for column in columns), strict=True)
        assert found[name].tolist() == [model(*row) for row in rows], name


def test_reductions_over_a_warp(device):
    x = rng().integers(-(2**31), 2**31, N, np.int32)
    cases = {
        "add.s32": (np.add, x),
        "min.s32": (np.minimum, x),
        "max.u32": (np.maximum, x.view(np.uint32)),
        "xor.b32": (np.bitwise_xor, x),
        "or.b32": (np.bitwise_or, x & x >> 7 & x >> 13 & x >> 19 & 0xFFF),
    }
    found = run_each(device, {f"redux.sync.{k}": (v, 2**32 - 1) for k, (_, v) in cases.items()})
    for (function, column), row in zip(cases.values(), found.values(), strict=True):
        expected = function.reduce(column.reshape(-1, 32), 1).astype(np.uint32)
        np.testing.assert_array_equal(row, expected.repeat(32))


def nearest(exact, dtype):
    """The value of a 16-bit float type that is closest to a fraction, with ties to even."""
    guess = int(np.array(float(exact)).astype(dtype).view(np.uint16))
    codes = np.uint16([code for code in (guess - 1, guess, guess + 1) if code % 2**15 < 2**15 - 1])
    best = min(codes, key=lambda x: (abs(Fraction(float(x.view(dtype))) - exact), x % 2))
    return best.view(dtype)


def assert_same_floats(found_bits, expected, name):
    found = found_bits.astype(f"u{expected.nbytes // N}").view(expected.dtype)
    np.testing.assert_array_equal(found.astype(float), expected.astype(float), name)


@pytest.mark.parametrize("kind", HALVES)
def test_packed_half_arithmetic(device, kind):
    dtype, generator = HALVES[kind], rng()
    a, b, c = (
        generator.normal(size=(3, 2 * N)) * 2.0 ** generator.integers(-12, 6, (3, 2 * N))
    ).astype(dtype)
    # The product is a tie, which only the tiny addend breaks.
    a[0], b[0], c[0] = (
        1 + ml_dtypes.finfo(dtype).eps,
        1.5,
        -ml_dtypes.finfo(dtype).smallest_subnormal,
    )
    exact = [[Fraction(float(x)) for x in column] for column in (a, b, c)]
    fused = np.array([nearest(x * y + z, dtype) for x, y, z in zip(*exact, strict=True)])
    odd = b.copy()
    odd[:3] = np.nan, np.inf, -np.inf
    models = {
        "add": ((a, odd), a + odd),
        "sub.rn": ((a, odd), a - odd),
        "mul": ((a, odd), a * odd),
        "fma.rn": ((a, b, c), fused),
        "min": ((a, odd), np.fmin(a, odd)),
        "max": ((a, odd), np.fmax(a, odd)),
        "neg": ((odd,), -odd),
        "abs": ((odd,), abs(odd)),
    }
    cases, expected = {}, {}
    for op, (columns, result) in models.items():
        pair, single = f"{op}.{kind}x2", f"{op}.{kind}"
        cases[pair], expected[pair] = [x.view(np.uint32) for x in columns], result
        cases[single], expected[single] = [x[:N] for x in columns], result[:N]
    for name, found in run_each(device, cases).items():
        assert_same_floats(found, expected[name], name)


def test_conversions(device):
    generator = rng()
    a, b = (generator.normal(size=(2, N)) * 2.0 ** generator.integers(-12, 12, (2, N))).astype(
        np.float32
    )
    a[:8] = 0.5, 1.5, -2.5, 1e30, -1e30, 1 + 2**-11, -0.0, np.inf
    pairs, codes = np.stack([b, a], 1).ravel(), np.arange(2 * N).astype(np.uint8)
    integers = generator.integers(-(2**31), 2**31, N, np.int32)
    fraction, exponent = np.frexp(a.astype(float))
    with np.errstate(all="ignore"):
        cases = {
            "cvt.rn.f16x2.f32": ((a, b), pairs.astype(np.float16)),
            "cvt.rn.bf16x2.f32": ((a, b), pairs.astype(BF16)),
            "cvt.rn.satfinite.e4m3x2.f32": ((a, b), pairs.clip(-448, 448).astype(E4M3)),
            "cvt.rn.satfinite.e5m2x2.f32": ((a, b), pairs.clip(-57344, 57344).astype(E5M2)),
            "cvt.rn.f16x2.e4m3x2": ((codes.view(np.uint16),), codes.view(E4M3).astype(np.float16)),
            "cvt.rn.f16x2.e5m2x2": ((codes.view(np.uint16),), codes.view(E5M2).astype(np.float16)),
            "cvt.rn.f16.f32": ((a,), a.astype(np.float16)),
            "cvt.rn.bf16.f32": ((a,), a.astype(BF16)),
            "cvt.f32.f16": ((a.astype(np.float16),), np.float32(a.astype(np.float16))),
            "cvt.f32.bf16": ((a.astype(BF16),), np.float32(a.astype(BF16))),
            "cvt.rna.tf32.f32": (
                (a,),
                np.float32(
                    np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, a)), exponent - 11)
                ),
            ),
            "cvt.rni.sat.s8.f32": ((a,), np.int32(np.rint(a).clip(-128, 127))),
            "cvt.rzi.u8.f32": ((a,), np.int32(np.trunc(a).clip(0, 255))),
            "cvt.rpi.s16.f32": ((a,), np.int16(np.ceil(a).clip(-(2**15), 2**15 - 1))),
            "cvt.rmi.s32.f32": ((a,), np.int32(np.floor(a, dtype=float).clip(-(2**31), 2**31 - 1))),
            "cvt.rn.f32.s32": ((integers,), np.float32(integers)),
            "cvt.rn.f32.u32": ((integers,), np.float32(integers.view(np.uint32))),
        }
    for name, found in run_each(device, {name: x for name, (x, _) in cases.items()}).items():
        assert_same_floats(found, cases[name][1], name)


def test_approximate_functions(device):
    x = rng().uniform(0.1, 3, N).astype(np.float32)
    models = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "sqrt": np.sqrt}
    models |= {"rsqrt": lambda x: x**-0.5, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    cases = {f"{name}.approx.f32": (x,) for name in models}
    *rows, flushed = run_each(device, cases | {"ex2.approx.ftz.f32": (x - 135,)}).values()
    for (name, model), row in zip(models.items(), rows, strict=True):
        tolerance = 1e-3 if name == "tanh" else 2e-6
        np.testing.assert_allclose(np.uint32(row).view(np.float32), model(x), tolerance, tolerance)
    assert not flushed.any()


TYPES = {**HALVES, "tf32": np.float32, "f32": np.float32, "e4m3": E4M3, "e5m2": E5M2}
TYPES |= {"s8": np.int8, "u8": np.uint8, "s32": np.int32}
MULTIPLIES = [
    *[(k, total, "f16", "f16") for k in (8, 16) for total in ("f32", "f16")],
    *[(k, "f32", "bf16", "bf16") for k in (8, 16)],
    *[(k, "f32", "tf32", "tf32") for k in (4, 8)],
    *[(16, "s32", "s8", "s8"), (32, "s32", "s8", "u8"), (32, "s32", "u8", "s8")],
    (32, "f32", "e4m3", "e5m2"),
]


def fragments(matrix, columns_per_lane):
    """The words that each lane holds: the matrix is cut into tiles of 8 rows, column by column."""
    tiles = matrix.reshape(len(matrix) // 8, 8, -1, 4, columns_per_lane).transpose(1, 3, 2, 0, 4)
    return np.ascontiguousarray(tiles).reshape(32, -1).view(np.uint32)


def test_matrix_multiplies(device):
    generator, expected, counts = rng(), [], []
    words = np.zeros((len(MULTIPLIES), 32, 10), np.uint32)
    for row, (k, total, left, right) in zip(words, MULTIPLIES, strict=True):
        a, b, c = (
            generator.integers(0 if kind == "u8" else -6, 7, shape).astype(TYPES[kind])
            for kind, shape in ((left, (16, k)), (right, (8, k)), (total, (16, 8)))
        )
        parts = [fragments(a, 4 // a.itemsize), fragments(b, 4 // b.itemsize), fragments(c, 2)]
        counts.append([part.shape[1] for part in parts])
        row[:, : sum(counts[-1])] = np.hstack(parts)
        expected.append(fragments((a.astype(float) @ b.astype(float).T + c).astype(c.dtype), 2))

    @T.prim_func
    def kernel(x: T.Buffer(words.shape, "uint32")):
        T.device_entry()
        lane = T.lane_id([32])
        for case, (k, total, left, right) in enumerate(MULTIPLIES):
            mine = x[case, lane]
            factors = counts[case][0] + counts[case][1]
            sums = mine.view("float32" if total == "f32" else "uint32")
            d = [sums[factors + i] for i in range(counts[case][2])]
            name = f"mma.sync.aligned.m16n8k{k}.row.col.{total}.{left}.{right}.{total}"
            T.ptx[name](*d, *[mine[i] for i in range(factors)], *d)

    (found,) = run(kernel, device, words)
    for case, row, (a, b, c), wanted in zip(MULTIPLIES, found, counts, expected, strict=True):
        sums = (
            np.ascontiguousarray(x).view(TYPES[case[1]]) for x in (row[:, a + b :][:, :c], wanted)
        )
        np.testing.assert_array_equal(*sums, str(case))


def test_matrix_loads_and_stores(device):
    forms = [(count, suffix) for count in (1, 2, 4) for suffix in ("", ".trans")]

    @T.prim_func
    def kernel(
        x: T.Buffer((32, 8), "uint16"),
        loaded: T.Buffer((7, 32, 4), "uint32"),
        stored: T.Buffer((6, 32, 8), "uint16"),
    ):
        T.device_entry()
        lane = T.thread_id([32])
        source, target = T.alloc_shared((32, 8), "uint16"), T.alloc_shared((6, 32, 8), "uint16")
        source.vstore([lane, 0], x.vload([lane, 0], "uint16x8"))
        for case, (count, suffix) in enumerate(forms):
            target.vstore([case, lane, 0], T.uint16x8(0))
            T.cuda.warp_sync()
            words = [loaded[case, lane, i] for i in range(count)]
            shape = f"sync.aligned.m8n8.x{count}{suffix}.shared.b16"
            T.ptx.ldmatrix[shape](*words, source.ptr_to([31 - lane, 0]))
            words = [loaded[case, lane, i] for i in range(count)]
            T.ptx.stmatrix[shape](target.ptr_to([case, lane, 0]), *words)
            T.cuda.warp_sync()
            stored.vstore([case, lane, 0], target.vload([case, lane, 0], "uint16x8"))
        T.ptx.movmatrix.sync.aligned.m8n8.trans.b16(loaded[6, lane, 0], loaded[0, lane, 0])

    x = np.arange(1, 257, dtype=np.uint16).reshape(32, 8)
    outputs = np.zeros((7, 32, 4), np.uint32), np.zeros((6, 32, 8), np.uint16)
    _, loaded, stored = run(kernel, device, x, *outputs)
    for case, (count, suffix) in enumerate(forms):
        tiles = [tile.T if suffix else tile for tile in x[::-1].reshape(4, 8, 8)[:count]]
        np.testing.assert_array_equal(loaded[case, :, :count], fragments(np.hstack(tiles), 2))
        np.testing.assert_array_equal(stored[case], x[::-1] * (np.arange(32) < 8 * count)[:, None])
    np.testing.assert_array_equal(loaded[6], loaded[1])


def test_asynchronous_copies(device):
    @T.prim_func
    def kernel(x: T.Buffer((17, 16), "uint8"), out: T.Buffer((4, 17, 16), "uint8")):
        T.device_entry()
        tx = T.thread_id([17])
        stage = T.alloc_shared((4, 17, 16), "uint8")
        for row in range(4):
            stage.vstore([row, tx, 0], T.uint8x16(255))
        policy = T.local_scalar("uint64")
        T.ptx.createpolicy.fractional.L2__evict_first.b64(policy)
        source, to = x.ptr_to([tx, 0]), [stage.ptr_to([row, tx, 0]) for row in range(4)]
        T.ptx.cp.async_.cg.shared__cta.global_.L2__128B(to[0], source, 16)
        T.ptx.cp.async_.commit_group()
        T.ptx["cp.async.cg.shared.global.L2::cache_hint"](to[1], source, 16, tx, policy)
        T.ptx["cp.async.ca.shared.global"](to[2], T.ptx.addr(source, 4), 4)
        T.ptx["cp.async.ca.shared.global"](to[3], source, 8, pred=tx % 2 == 0)
        T.ptx.cp.async_.commit_group()
        T.ptx.cp.async_.wait_group(1)
        out.vstore([0, tx, 0], stage.vload([0, tx, 0], "uint8x16"))
        T.ptx.cp.async_.wait_all()
        for row in range(1, 4):
            out.vstore([row, tx, 0], stage.vload([row, tx, 0], "uint8x16"))

    x = rng().integers(1, 255, (17, 16), np.uint8)
    expected = np.full((4, 17, 16), 255, np.uint8)
    expected[0], expected[1], expected[2, :, :4] = x, np.tril(x, -1), x[:, 4:8]
    expected[3, ::2, :8] = x[::2, :8]
    np.testing.assert_array_equal(run(kernel, device, x, np.zeros_like(expected))[1], expected)


TRANSFERS = [
    ("ld.global.nc.L1::no_allocate.L2::256B.v4.b32", "st.global.v4.b32", "uint32", 4),
    ("ld.global.cg.nc.v2.f64", "st.global.cs.v2.f64", "float64", 2),
    ("ld.global.cv.v2.f32", "st.weak.global.wt.v2.f32", "float32", 2),
    ("ld.volatile.global.v2.b16", "st.volatile.global.v2.b16", "uint16", 2),
    ("ld.global.acquire.sys.u64", "st.global.release.sys.u64", "uint64", 1),
    ("ld.relaxed.cta.global.L1::evict_last.s8", "st.relaxed.gpu.b32", "int32", 1),
    ("ld.u8", "st.global.L1::no_allocate.b8", "uint32", 1),
]


def test_loads_and_stores(device):
    @T.prim_func
    def kernel(x: T.Buffer((16,), "uint8"), out: T.Buffer((len(TRANSFERS) + 1, 16), "uint8")):
        T.device_entry()
        T.thread_id([1])
        T.ptx.prefetch.global_.L2(x.data)
        for case, (load, store, dtype, count) in enumerate(TRANSFERS):
            words = T.alloc_local((count,), dtype)
            T.ptx[load](*words, x.data)
            T.ptx[store](out.ptr_to([case, 0]), *words)
        stage, pair = T.alloc_shared((2,), "float32"), T.alloc_local((2,), "float16x2")
        T.ptx.st.shared.v2.f32(stage.data, 1.0, 2)
        T.ptx.fence.acq_rel.cta()
        T.ptx.membar.gl()
        T.ptx.ld.shared.v2.b32(*pair, stage.data)
        out.view("float16x2")[len(TRANSFERS), 0] = pair[1]

    x = np.arange(200, 216, dtype=np.uint8)
    expected = np.zeros((len(TRANSFERS) + 1, 16), np.uint8)
    for row, size in zip(expected, (16, 16, 8, 4, 8, 1, 1, 0), strict=True):
        row[:size] = x[:size]
    expected[5, 1:4], expected[-1, :4] = 255, np.float32([2]).view(np.uint8)
    np.testing.assert_array_equal(run(kernel, device, x, np.zeros_like(expected))[1], expected)


UPDATES = [
    ("global.add.s32", np.int32, lambda old, x: old + x),
    ("relaxed.gpu.add.u64", np.uint64, lambda old, x: old + x),
    ("global.release.sys.add.f32", np.float32, lambda old, x: old + x),
    ("global.add.f64", np.float64, lambda old, x: old + x),
    ("global.add.noftz.f16x2", np.float16, lambda old, x: old + x),
    ("global.add.noftz.bf16", BF16, lambda old, x: old + x),
    ("global.min.s64", np.int64, np.minimum),
    ("global.max.u32", np.uint32, np.maximum),
    ("global.and.b32", np.uint32, np.bitwise_and),
    ("global.or.b64", np.uint64, np.bitwise_or),
    ("global.xor.b32", np.uint32, np.bitwise_xor),
    ("global.inc.u32", np.uint32, lambda old, x: np.where(old >= x, 0, old + 1)),
    ("global.dec.u32", np.uint32, lambda old, x: np.where((old == 0) | (old > x), x, old - 1)),
]


def test_atomic_instructions(device):
    generator = rng()
    pairs = [
        generator.integers(-3, 4, (2, 256 // np.dtype(t).itemsize)).astype(t) for _, t, _ in UPDATES
    ]
    # The rows are what `atom` updates, what `red` updates, the operands, and atom's results.
    memory = np.stack([np.stack([old, old, x, 0 * x]).view(np.uint8) for old, x in pairs])

    @T.prim_func
    def kernel(x: T.Buffer(memory.shape, "uint8"), out: T.Buffer((3,), "uint32")):
        T.device_entry()
        i = T.thread_id([128])
        for case, (name, _, _) in enumerate(UPDATES):
            rows = x[case].view(str(ptx.find_instruction(f"atom.{name}").outputs[0]))
            if i < rows.shape[1]:
                T.ptx.atom[name](rows[3, i], rows.ptr_to([0, i]), rows[2, i])
                T.ptx.red[name](rows.ptr_to([1, i]), rows[2, i])
        cell = T.shared_scalar("uint32")
        if i == 0:
            cell = 5
            T.ptx.atom.acq_rel.cta.shared.cas.b32(out[0], T.address_of(cell), 4, 6)
            T.ptx.atom.shared.cas.b32(out[0], T.address_of(cell), 5, 7)
            T.ptx.atom.acquire.cta.shared.exch.b32(out[1], T.address_of(cell), 8)
            out[2] = cell

    found, out = run(kernel, device, memory, np.zeros(3, np.uint32))
    for rows, (name, dtype, model), (old, x) in zip(found, UPDATES, pairs, strict=True):
        np.testing.assert_array_equal(
            rows.view(dtype), [model(old, x), model(old, x), x, old], name
        )
    assert out.tolist() == [5, 7, 8]


def test_every_example_is_an_instruction():
    assert all(map(ptx.find_instruction, ptx.example_instructions()))


def test_an_instruction_that_the_target_lacks_is_located():
    @T.prim_func
    def kernel(x: T.Buffer((1,), "uint32")):
        T.device_entry()
        T.thread_id([1])
        T.ptx.add.bf16x2(x[0], x[0], x[0])

    with pytest.raises(KernelError, match=r"(?s)needs sm_90.*T\.ptx\.add\.bf16x2"):
        compile_for_gpu(kernel, "sm_80")
