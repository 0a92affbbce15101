"""8-bit activations, against a float64 product of operands that are rounded here."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from arrays import to_device, to_numpy
from ml_dtypes import bfloat16, float8_e4m3fn
from quantized import E4M3
from tile.forms import AMPERE, HOPPER, Form, small

import ferrule
from ferrule import lang as T
from ferrule.ops import W8A8MatmulPlugin, quantized_matmul
from ferrule.ops.matmul.epilogue import AnyFloats
from ferrule.ops.matmul.w8a8 import kernel
from ferrule.plugins.exporting.export import Use

LEVELS = {"fp8": E4M3[:127], "int8": np.arange(129.0)}
SCALINGS = [("fp8", None, "token"), ("fp8", (128, 128), "group"), ("int8", None, "token")]
ALL_SCALINGS = [
    (format, block, scale)
    for format, block in [("fp8", None), ("fp8", "tensor"), ("fp8", (256, 128)), ("int8", None)]
    for scale in ("token", "group", 0.013)
]
# A GPU also runs what older ones get: FP8 by `mma.sync`, and before that through float16.
GPUS = [
    pytest.param(x, marks=pytest.mark.gpu("sm_90a") if x != "cuda" else pytest.mark.gpu)
    for x in ("cuda", "compute_89", "compute_80")
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def creator(place, format, c_type):
        if place in ("cpu", "cuda"):
            return W8A8MatmulPlugin
        if place.startswith("sm"):
            return ferrule.emulated(W8A8MatmulPlugin, place, check=True)
        fields = ferrule.quantize(np.ones((1, 1)), format=format).plugin_for(format)[1]
        uses = [Use(W8A8MatmulPlugin(**fields, output_dtype="float32"), ("float32", c_type))]
        path = tmp_path_factory.mktemp(place) / "lib.so"
        return ferrule.hosts.tensorrt.open_library(
            ferrule.hosts.tensorrt.export(uses, path, archs=[place]).path
        ).creators[0]

    def run(place, w, scale, x, c=None, **settings):
        device = "cpu" if place[:2] in ("cp", "sm") else "cuda"
        fields = w.plugin_for(w.format, scale)[1] | settings
        if place.startswith("compute"):
            x, fields = np.float32(x), fields | {"output_dtype": "float32"}
        plugin = creator(place, w.format, "absent" if c is None else c.dtype.name)(**fields)
        return to_numpy(plugin(*(to_device(a, device) for a in (x, c) if a is not None)))

    return run


def rounded(x, format, scale):
    """Each value goes to the nearer level, and a tie to the even one."""
    levels, result = LEVELS[format], np.empty(x.shape)
    size = 128 if scale == "group" else max(x.shape[-1], 1)
    for k in range(0, x.shape[-1], size):
        part = np.float32(x[..., k : k + size])
        own = abs(part).max(-1, keepdims=True) / np.float32(448 if format == "fp8" else 127)
        own = np.where(own < 2.0**-126, np.nextafter(own, np.float32(1)), own)
        step = np.float32(own if isinstance(scale, str) else scale)
        fraction, exponent = np.frexp(step)
        with np.errstate(over="ignore"):
            scaled = np.ldexp(abs(part), -exponent) * (1 / fraction)
        middles = (levels[1:] + levels[:-1]) / 2
        low, high = (np.searchsorted(middles, scaled, side) for side in ("left", "right"))
        codes = np.copysign(levels[np.where(low % 2, high, low)], part)
        result[..., k : k + size] = (codes.clip(max=127) if format == "int8" else codes) * step
    return result


@cache
def weight(n, k, format, block):
    rng = np.random.default_rng(0)
    sizes = np.exp2(rng.uniform(-3, 3, (n // 64 + 1, k // 64 + 1))).repeat(64, 0).repeat(64, 1)
    return ferrule.quantize(rng.normal(size=(n, k)) * sizes[:n, :k], format=format, block=block)


def in_float64(w):
    """Unlike `dequantize`, this does not round what is subnormal in float32."""
    fields, (n, k) = w.plugin_for(w.format)[1], w.shape
    codes = fields["weight"].view(float8_e4m3fn if w.format == "fp8" else np.int8).reshape(n, k)
    rows, columns, scales = (
        fields["group_rows"],
        fields["group_size"] or max(k, 1),
        fields["scales"],
    )
    at = np.arange(n)[:, None] // rows * -(-k // columns) + np.arange(k) // columns
    return np.float64(codes) * scales.reshape(-1)[at % max(scales.size, 1)]


def assert_agrees(place, y, x, w, scale, alpha=1.0, added=0.0, kept_bits=10):
    left, right = rounded(x, w.format, scale), float(np.float32(alpha)) * in_float64(w).T
    # FP8 tensor cores cut each of a group's 128 products 13 bits below the largest term.
    sums = 2.0**-kept_bits if w.format == "fp8" and place in ("cuda", "compute_89") else 2.0**-20
    sums += x.shape[-1] // 128 * 2.0**-25  # Each group's is rounded into a float32.
    own = {"float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}[y.dtype.name]
    expected = left @ right + added
    allowed = sums * (abs(left) @ abs(right)) + own * (abs(expected) + abs(added))
    allowed += x.shape[-1] * 2.0**-132  # The product of two scales may be subnormal.
    assert y.shape == expected.shape
    assert (abs(np.float64(y) - expected) <= allowed).all()


@pytest.mark.parametrize("place", ["cpu", *GPUS])
def test_ragged_shapes_with_each_scaling(run, place):
    rng = np.random.default_rng(1)
    shapes = [(1, 1, 1), (3, 260, 333), (0, 5, 16), (2, 0, 16), (2, 5, 0)]
    if place != "cpu":
        shapes += [(17, 99, 20200), (250, 4104, 264), (600, 2048, 256), (2050, 2056, 400)]
        shapes += [(250, 14330, 140), (4090, 4090, 140)]
    for format, block, scale in SCALINGS if place == "cpu" else ALL_SCALINGS:
        for i, (m, n, k) in enumerate(shapes):
            x = (rng.normal(size=(m, k)) * np.exp2(np.arange(k) // 100 % 3)).astype(
                [np.float16, bfloat16, np.float32][i % 3]
            )
            w = weight(n, k, format, block)
            y = run(place, w, scale, x, alpha=0.5)
            assert_agrees(place, y[:: m // 50 + 1], x[:: m // 50 + 1], w, scale, 0.5)


@pytest.mark.parametrize("place", ["cpu", "sm_90a", *GPUS])
@pytest.mark.parametrize(("format", "block", "scale"), [*SCALINGS, ("int8", None, 0.013)])
def test_zeros_outliers_and_what_is_not_finite(run, place, format, block, scale):
    w, x = (
        weight(20, 200, format, block),
        np.float32(np.random.default_rng(2).normal(size=(8, 200))),
    )
    x[0], x[1, 5], x[2], x[3, 150:] = 0, 1e6, x[2] * 1e-30, 0
    x[5, 199], x[6, 0], x[7, 130] = np.nan, np.inf, -np.inf
    y = np.concatenate([run(place, w, scale, rows) for rows in (x[:4], x[4:])])
    assert not y[0].any()
    assert_agrees(place, y[:5], x[:5], w, scale)
    assert np.isnan(y[5:]).all()


# The sizes of x, of the weights, and alpha. The result's is always ordinary.
EXTREMES = [
    (1e36, 1e-36, 1.0),
    (1e-36, 1e36, 1.0),
    (1e-41, 1e36, 1.0),
    (1e-44, 1e37, 1.0),
    (1e37, 1e-41, 1.0),
    (1e-16, 1e-16, 1.0),
    (1e17, 1e17, 1.0),
    (1e30, 1e30, 1e-36),
    (1e-30, 1e-30, -1e36),
    (1e36, 1e-36, 1e30),
    (1e36, 1e-36, 1e-30),
    (1e-36, 1e36, 1e30),
    (1e-36, 1e36, 1e-30),
]


@pytest.mark.parametrize("place", ["cpu", *GPUS])
def test_scales_from_both_ends_of_float32_meet_in_an_ordinary_result(run, place):
    rng = np.random.default_rng(6)
    m, n = (3, 130) if place == "cpu" else (300, 520)
    x, matrix, c = (rng.normal(size=shape) for shape in [(m, 300), (n, 300), (m, n)])
    for (format, block, scale), (of_x, of_w, alpha) in product(ALL_SCALINGS, EXTREMES):
        w = ferrule.quantize(matrix * of_w, format=format, block=block)
        scale = scale if isinstance(scale, str) else max(scale * of_x, 2.0**-126)
        own, size = np.float32(x * of_x), of_x * of_w * alpha
        added = (c * size).astype(bfloat16) if place in ("cpu", "cuda") and alpha < 1 else None
        y = run(place, w, scale, own, added, alpha=alpha, beta=float(added is not None))
        assert_agrees(place, y, own, w, scale, alpha, 0.0 if added is None else np.float64(added))
        if isinstance(scale, str) and added is None:  # Nor is x rounded more coarsely than usual.
            exact = alpha * np.float64(own) @ in_float64(w).T
            assert np.linalg.norm(y - exact) < 0.04 * np.linalg.norm(exact)


@pytest.mark.parametrize("place", ["cpu", "sm_90a", *GPUS])
def test_extremes_side_by_side_do_not_disturb_each_other(run, place):
    """Results that are really too large or too small have neighbours that are not."""
    rng, sizes = np.random.default_rng(7), np.array([1e36, 1.0, 1e-36])
    x, matrix = rng.normal(size=(2, 3, 384))
    for scale in ("token", "group"):
        w = ferrule.quantize(matrix * sizes[:, None], format="fp8")
        own = np.float32(x * sizes[::-1, None])
        y = run(place, w, scale, own)
        assert (abs(y[2, 0]), y[0, 2]) == (np.inf, 0)
        for i in range(3):
            row = ferrule.quantize(matrix[i : i + 1] * sizes[i], format="fp8")
            assert_agrees(place, y[i : i + 1, i : i + 1], own[i : i + 1], row, scale)
    w = ferrule.quantize(matrix * sizes.repeat(128), format="fp8", block=(128, 128))
    own = np.float32(x / sizes.repeat(128))
    assert_agrees(place, run(place, w, "group", own), own, w, "group")


@pytest.mark.parametrize("place", ["sm_90a", *GPUS])
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_a_gpu_rounds_tokens_of_any_length_and_type_alike(run, place, format):
    """Rows are aligned or not, and the longest take several turns. The largest value moves."""
    rng = np.random.default_rng(9)
    lengths = (136, 2051) if place == "sm_90a" else (136, 2051, 16392, 70001, 70008)
    for k, dtype in product(lengths, (np.float32, np.float16, bfloat16)):
        x, w = rng.normal(size=(3, k)), weight(8, k, format, None)
        x[0, 0], x[1, -1], x[2, k // 2] = -9, 20, -30
        x = x.astype(dtype)
        assert_agrees(place, run(place, w, "token", x, output_dtype="float32"), x, w, "token")


@pytest.mark.parametrize("place", ["cpu", *GPUS])
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_ties_go_to_even_and_a_stored_scale_saturates(run, place, format):
    levels = LEVELS[format]
    x = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2, [1000, 3e38]])
    x, w = np.float32([x, -x]), ferrule.quantize(np.eye(len(x)) * 127 * 448, format=format)
    np.testing.assert_array_equal(run(place, w, 1.0, x) / (127 * 448), rounded(x, format, 1.0))


@pytest.mark.parametrize("place", GPUS)
@pytest.mark.parametrize(("format", "block", "scale"), SCALINGS)
def test_long_sums_of_one_sign_lose_nothing_more_than_short_ones(run, place, format, block, scale):
    """Left in Hopper's tensor cores, such a sum of FP8 falls short. Each shape has other tiles."""
    rng = np.random.default_rng(3)
    for m, n, k in [
        (2, 8, 2**17 + 8192),
        (16384, 64, 8192),
        (16384, 224, 8192),
        (16384, 256, 8192),
    ]:
        w = ferrule.quantize(rng.random((n, k), np.float32) + 30, format=format, block=block)
        x = np.tile(np.float16(rng.random((2, k)) + 30), (m // 2, 1))
        y = run(place, w, scale, x, output_dtype="float32")
        assert_agrees(place, y[-2:], x[-2:], w, scale, kept_bits=11)


@pytest.mark.parametrize("place", ["cpu", GPUS[0]])
def test_any_c_and_any_output_type(run, place):
    rng, w = np.random.default_rng(4), weight(24, 130, "int8", None)
    x = np.float16(rng.normal(size=(2, 2, 130)))
    for shape in [(), (24,), (2, 2, 24), (2, 1, 24), (2, 1)]:
        for output in ("float32", "float16", "bfloat16"):
            c = rng.normal(size=shape).astype(bfloat16)
            y = run(place, w, "token", x, c, alpha=-0.5, beta=2.0, output_dtype=output)
            assert y.dtype.name == output
            assert_agrees(place, y, x, w, "token", -0.5, 2 * np.float64(c))
    ignored = np.full((2, 2, 24), np.nan, bfloat16)
    assert_agrees(place, run(place, w, "token", x, ignored), x, w, "token")


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "block", "scale"), SCALINGS)
def test_a_saved_engine_and_inductor_run_it_on_a_gpu(tmp_path, format, block, scale):
    torch, w = pytest.importorskip("torch"), weight(136, 300, format, block)
    network, plugin = ferrule.Network(), W8A8MatmulPlugin(**w.plugin_for(format, scale)[1])
    given = network.add_input("x", "float16", ("rows", 300))
    network.add_output("y", network.add_plugin(plugin, given))
    ferrule.build(network, {"rows": (1, 64, 600)}, device="cuda").save(tmp_path / "plan")
    context = ferrule.Engine.load(tmp_path / "plan", device="cuda").context()
    compiled = torch.compile(
        lambda x: quantized_matmul(x, w, activations=format, activation_scale=scale),
        fullgraph=True,
        dynamic=True,
    )
    for rows in (3, 600):
        x = np.float16(np.random.default_rng(8).normal(size=(rows, 300)))
        for y in (context.run({"x": x})["y"], compiled(torch.from_numpy(x).cuda())):
            assert_agrees("cuda", to_numpy(y), x, w, scale)


@T.jit
def in_tiles(
    x: T.Buffer, w: T.Buffer, table: T.Buffer, y: T.Buffer, TILING: T.constexpr, GROUPS: T.constexpr
):
    scales, blocks = table.view(-1, 264)[:2], table.view(-1, 2, 4)
    result = AnyFloats(y.view(-1).view("uint8"), 0)
    left, right = (
        (x, scales, len(x) > 0, scales[1:]),
        (w, blocks, scales, table[0, :].view("int32")),
    )
    kernel.multiply_in_tiles(
        kernel.Problem(*left, *right, len(x) > 0, scales, result), TILING, GROUPS
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "tiling", "dtype", "has_groups"),
    [
        (HOPPER, kernel.HOPPER_TILINGS[-1], "float8_e4m3fn", True),
        (HOPPER, kernel.HOPPER_TILINGS[2], "float8_e4m3fn", True),
        (HOPPER, kernel.HOPPER_TILINGS[-1], "int8", False),
        (HOPPER, kernel.HOPPER_TILINGS[2], "float8_e4m3fn", False),
        (HOPPER, kernel.HOPPER_TILINGS[1], "int8", False),
        (AMPERE, kernel.MMA_TILINGS[-1], "float8_e4m3fn", True),
    ],
)
def test_the_tiles_that_only_large_products_reach_pass_the_checker(arch, tiling, dtype, has_groups):
    x, w, table = small((130, 256), dtype), small((2, 264, 128), dtype), small((2, 264))
    table[0, :3] = 1  # These also say that there are rests.
    arguments = x, w, table, small((130, 264))
    *_, y = Form(arch).run(in_tiles, *arguments, TILING=tiling, GROUPS=has_groups)
    sums = np.einsum("mgk,gnk->gmn", np.float64(x).reshape(130, 2, 128), np.float64(w))
    blocks = table.reshape(-1, 2, 4)[np.arange(264) // 128, :, 0].T
    sums *= table[:, :130, None] * blocks[:, None] if has_groups else 1
    scaled = sums.sum(0) * table[0] * table[1, :130, None] * table[1] ** 2
    np.testing.assert_array_equal(y, scaled + table[0])


def test_the_function_keeps_its_options_apart():
    w, x = weight(9, 200, "fp8", (128, 128)), np.float32(np.random.default_rng(5).random((2, 200)))
    for given, scale in [(None, "group"), ("token", "token"), (0.01, 0.01), (None, "group")]:
        y = quantized_matmul(x, w, activations="fp8", activation_scale=given)
        assert_agrees("cpu", y, x, w, scale)
        fields = w.plugin_for("fp8", given)[1]
        assert_agrees("cpu", W8A8MatmulPlugin(**fields).reference(x), x, w, scale)


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"format": "fp8"}, ("int8", None), "need int8 weights, but these are fp8"),
        ({"format": "int8"}, ("fp8", None), "need fp8 weights, but these are int8"),
        ({"format": "int4"}, ("int8", None), "these are int4"),
        ({"format": "mxfp4"}, ("fp8", None), "these are mxfp4"),
        ({"format": "nvfp4"}, ("fp8", None), "these are nvfp4"),
        ({"symmetric": False}, ("int8", None), "without zero points"),
        ({"group_size": 128}, ("int8", None), "not for 1 x 128 weights"),
        ({"format": "fp8", "block": (128, 64)}, ("fp8", None), "not for 128 x 64 weights"),
        ({}, (True, None), "activations is 'fp8', 'int8' or None"),
        ({}, (None, 0.5), "needs activations="),
        *(({}, ("int8", x), "activation_scale is") for x in ("row", 0, -1.0, 1e-40, 1e39, np.nan)),
    ],
)
def test_other_pairings_are_refused(made, options, message):
    w, (activations, scale) = ferrule.quantize(np.ones((4, 256)), **made), options
    with pytest.raises(ferrule.ArgumentError, match=message):
        quantized_matmul(np.ones((1, 256)), w, activations=activations, activation_scale=scale)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 128}, "a block is whole rows"),
        ({"group_rows": 0}, "a block is whole rows"),
        ({"group_rows": 2}, "expected 2 scales"),
        ({"out_features": 5}, "not 5 rows"),
        ({"activation_group_size": 64}, "0 or 128"),
        ({"activation_group_size": 128, "activation_scale": 1.0}, "with no groups"),
        *(({"activation_scale": x}, "activation_scale is 0") for x in (-1.0, np.inf, np.nan)),
    ],
)
def test_the_plugin_refuses_fields_that_do_not_fit(changes, message):
    fields = ferrule.quantize(np.ones((4, 256))).plugin_for("int8")[1]
    with pytest.raises(ferrule.FerruleError, match=message):
        W8A8MatmulPlugin(**fields | changes)
