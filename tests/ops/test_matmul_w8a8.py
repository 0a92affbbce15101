"""8-bit activations, against a float64 product of operands that are rounded here."""

from functools import cache

import numpy as np
import pytest
from arrays import to_device, to_numpy
from ml_dtypes import bfloat16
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
        step = np.float32(np.maximum(own, 2.0**-126) if isinstance(scale, str) else scale)
        scaled, middles = abs(part) * (1 / step), (levels[1:] + levels[:-1]) / 2
        low, high = (np.searchsorted(middles, scaled, side) for side in ("left", "right"))
        codes = np.copysign(levels[np.where(low % 2, high, low)], part)
        result[..., k : k + size] = (codes.clip(max=127) if format == "int8" else codes) * step
    return result


@cache
def weight(n, k, format, block):
    rng = np.random.default_rng(0)
    sizes = np.exp2(rng.uniform(-3, 3, (n // 64 + 1, k // 64 + 1))).repeat(64, 0).repeat(64, 1)
    return ferrule.quantize(rng.normal(size=(n, k)) * sizes[:n, :k], format=format, block=block)


def assert_agrees(place, y, x, w, scale, alpha=1.0, added=0.0):
    left, right = rounded(x, w.format, scale), np.float64(w.dequantize()).T
    # Within a group, FP8 tensor cores keep about 13 bits.
    sums = 2.0**-11 if w.format == "fp8" and place in ("cuda", "compute_89") else 2.0**-20
    sums += x.shape[-1] // 128 * 2.0**-25  # Each group's is rounded into a float32.
    own = {"float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}[y.dtype.name]
    expected = alpha * left @ right + added
    allowed = sums * (abs(left) @ abs(right)) + own * (abs(expected) + abs(added))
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
        assert_agrees(place, run(place, w, scale, x, output_dtype="float32")[-2:], x[-2:], w, scale)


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


@T.jit
def in_tiles(
    x: T.Buffer, w: T.Buffer, table: T.Buffer, y: T.Buffer, TILING: T.constexpr, GROUPS: T.constexpr
):
    scales, blocks = table.view(-1, 264)[:2], table.view(-1, 2, 4)
    result = AnyFloats(y.view(-1).view("uint8"), 0)
    problem = kernel.Problem(x, scales, w, blocks, scales[1:], 1.0, len(x) > 0, scales, result)
    kernel.multiply_in_tiles(problem, TILING, GROUPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "tiling", "dtype", "has_groups"),
    [
        (HOPPER, kernel.HOPPER_TILINGS[-1], "float8_e4m3fn", True),
        (HOPPER, kernel.HOPPER_TILINGS[2], "float8_e4m3fn", False),
        (HOPPER, kernel.HOPPER_TILINGS[1], "int8", False),
        (AMPERE, kernel.MMA_TILINGS[-1], "float8_e4m3fn", True),
    ],
)
def test_the_tiles_that_only_large_products_reach_pass_the_checker(arch, tiling, dtype, has_groups):
    x, w, table = small((130, 256), dtype), small((2, 264, 128), dtype), small((2, 264))
    arguments = x, w, table, small((130, 264))
    *_, y = Form(arch).run(in_tiles, *arguments, TILING=tiling, GROUPS=has_groups)
    sums = np.einsum("mgk,gnk->gmn", np.float64(x).reshape(130, 2, 128), np.float64(w))
    blocks = table.reshape(-1, 2, 4)[np.arange(264) // 128, :, 0].T
    sums *= table[:, :130, None] * blocks[:, None] if has_groups else table[0, :130, None]
    np.testing.assert_array_equal(y, sums.sum(0) * table[1] + table[0])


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
