"""FP8 and FP4 weights. They share the integers' kernels, so these tests are about the formats."""

import numpy as np
import pytest
from arrays import to_device, to_numpy
from backends import Backend
from ml_dtypes import bfloat16, finfo
from quantized import E2M1, E4M3, assert_close, check_floats, float_fields, random_floats

import ferrule
from ferrule.ops import FloatQuantizedMatmulPlugin, quantized_matmul

FORMATS = {8: ["tensor", (1, 0), (128, 128), (5, 192)], 4: ["mxfp4", "nvfp4"]}
SIZES = [(1, 1, 1), (1, 33, 1088), (7, 130, 333), (16, 20, 640), (70, 17, 200), (0, 5, 16)]
SIZES += [(2, 0, 16)]
TYPES = [np.float32, np.float16, bfloat16]


def each_variant(*elsewhere):
    """A GPU runs every type and width. Other backends, for which each costs seconds, run these."""
    on_gpu = [("cuda", dtype, bits) for dtype in TYPES for bits in FORMATS]
    return pytest.mark.parametrize(
        ("backend", "dtype", "bits"),
        [
            pytest.param(
                Backend(name),
                dtype,
                bits,
                marks={"cuda": pytest.mark.gpu, "emulated": pytest.mark.slow}.get(name, ()),
                id=f"{name}-{dtype.__name__}-{bits}",
            )
            for name, dtype, bits in (*elsewhere, *on_gpu)
        ],
    )


ON_THE_CPU = [("cpu", np.float32, 8), ("cpu", np.float32, 4)]
EMULATED = [("emulated", bfloat16, 8), ("emulated", np.float16, 4)]


def plugin_on(backend, fields):
    return backend.creator(FloatQuantizedMatmulPlugin)(**fields)


@each_variant(*ON_THE_CPU)
def test_ragged_shapes_in_every_format(backend, dtype, bits):
    rng = np.random.default_rng(0)
    sizes = SIZES + [(m, 4099, 1096) for m in (1, 16, 48, 300)] * (backend.name == "cuda")
    for format in FORMATS[bits]:
        for m, n, k in sizes:
            fields, dense = random_floats(rng, n, k, format)
            plugin, x = plugin_on(backend, fields), rng.standard_normal((m, k)).astype(dtype)
            for y in (*backend.run_each_tactic(plugin, x), plugin.reference(x)):
                assert_close(y, np.float64(x) @ dense.T, dtype)


@each_variant(*ON_THE_CPU, *EMULATED)
def test_every_code_is_exact_in_every_place(backend, dtype, bits):
    values = E4M3 if bits == 8 else E2M1
    codes = (np.arange(max(len(values), 32))[:, None] + np.arange(64)) % len(values)
    codes[codes % 128 == 127] = 0
    plugin = plugin_on(backend, float_fields(codes, bits, scales=0.5))
    y = backend.run(plugin, np.eye(64, dtype=dtype))
    np.testing.assert_array_equal(np.float64(y), values[codes].T / 2)


@each_variant(*EMULATED)
def test_a_block_far_smaller_than_its_rows_largest_keeps_its_precision(backend, dtype, bits):
    rng = np.random.default_rng(2)
    matrix = rng.uniform(0.5, 1, (128, 256)) * rng.choice([-1, 1], (128, 256))
    matrix[:, 1:128:2] /= 2.0 ** rng.integers(0, 17, (128, 64))  # For FP8's least codes.
    matrix[:, :128] *= 0.5 ** np.arange(128)[:, None]
    matrix *= 2.0**60
    floats = {"format": "fp8", "block": (1, 128)} if bits == 8 else {"format": "mxfp4"}
    for options in (floats, {"bits": bits, "group_size": 128}):
        weight = ferrule.quantize(matrix, **options)
        creator = backend.creator(getattr(ferrule.ops, weight.plugin_name))
        plugin = creator(**weight.fields(), output_dtype="float32")
        for tokens in (3, 128):
            y = backend.run(plugin, np.eye(tokens, 256, dtype=dtype))
            exact = weight.dequantize()[:, :tokens].T
            np.testing.assert_allclose(y, exact, rtol=max(2 * float(finfo(dtype).eps), 1e-6))


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(Backend("emulated"), marks=pytest.mark.slow),
        pytest.param(Backend("cuda"), marks=pytest.mark.gpu),
    ],
)
def test_a_huge_scale_does_not_make_the_sums_of_another_block_underflow(backend):
    for huge, small, x_power in [(110, 20, -50), (110, 50, -90), (60, 0, -90), (22, -70, -20)]:
        scales = np.float32([2.0**huge, 2.0**small])
        fields = float_fields(np.full((1, 128), 56), 8, scales=scales, group_size=64)  # Ones.
        x = np.repeat([[0, 2.0**x_power]], 64, axis=1).astype(bfloat16)
        y = backend.run(plugin_on(backend, fields), x)
        assert float(y[0, 0]) == 64 * 2.0 ** (small + x_power)


@each_variant(ON_THE_CPU[1], EMULATED[1])
def test_8_bit_scales_are_applied_exactly(backend, dtype, bits):
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 16, (64, 128)) if bits == 4 else rng.integers(4, 9, (64, 128)) * 8
    size, values = (16, E2M1[codes]) if bits == 4 else (64, E4M3[codes])
    stored, rows = rng.integers(0, 127, (64, 128 // size)), np.float32(rng.uniform(1, 2, 64))
    for name, raw, scales in (
        ("e4m3_scales", stored, E4M3[stored]),
        ("e8m0_scales", stored // 8 + 120, 2.0 ** (stored // 8 - 7)),
    ):
        fields = float_fields(codes, bits, scales=rows, group_size=size, **{name: raw})
        plugin = plugin_on(backend, fields | {"output_dtype": "float32"})
        y = backend.run(plugin, np.eye(128, dtype=dtype)[::2].copy())
        expected = values * scales.repeat(size, 1) * rows[:, None]
        np.testing.assert_allclose(y, expected.T[::2], rtol=3e-7)


@each_variant(*ON_THE_CPU, EMULATED[0])
def test_only_the_result_has_to_fit_its_type(backend, dtype, bits):
    code, value = (126, 448) if bits == 8 else (7, 6)
    powers = [(15, -24), (-24, 20)] if dtype == np.float16 else [(127, -20), (127, -127), (-90, 99)]
    for x_power, power in powers:
        exponents = np.full((2, 4), 127 + power)
        fields = float_fields(
            np.full((2, 256), code), bits, scales=1, group_size=64, e8m0_scales=exponents
        )
        y = backend.run(plugin_on(backend, fields), np.full((40, 256), 2.0**x_power, dtype))
        assert set(np.float64(y).ravel()) == {256 * value * 2.0 ** (x_power + power)}


@each_variant(ON_THE_CPU[1], EMULATED[1])
def test_a_nan_scale_reaches_its_own_channel_only(backend, dtype, bits):
    for name, one, nan in (("e4m3_scales", 0x38, 0x7F), ("e8m0_scales", 127, 255)):
        codes, scales = (
            np.full((3, 128), 0x38 if bits == 8 else 2),
            [[one, one], [one, nan], [0, one]],
        )
        fields = float_fields(codes, bits, scales=1, group_size=64, **{name: scales})
        y = backend.run(plugin_on(backend, fields), np.ones((40, 128), dtype))
        np.testing.assert_array_equal(np.float64(y[-1]), [128, np.nan, 64])


@pytest.mark.parametrize(
    ("format", "block"), [("fp8", "tensor"), ("fp8", (128, 128)), ("mxfp4", None), ("nvfp4", None)]
)
def test_the_function_takes_what_quantize_gives(device, format, block):
    rng = np.random.default_rng(2)
    weight = ferrule.quantize(rng.standard_normal((130, 201)), format=format, block=block)
    x = rng.standard_normal((3, 201), np.float32)
    y = quantized_matmul(to_device(x, device), weight)
    assert_close(to_numpy(y), np.float64(x) @ weight.dequantize().T, np.float32)


def test_a_nan_code_is_refused(device):
    plugin = FloatQuantizedMatmulPlugin(**float_fields(np.array([[1, 255, 2]]), 8, scales=1))
    with pytest.raises(ferrule.ExecutionError, match="an FP8 weight is NaN"):
        to_numpy(plugin(to_device(np.ones(3, np.float32), device)))


@pytest.mark.parametrize(
    ("arch", "dtype", "format", "m"),
    [
        ("sm_80", bfloat16, "nvfp4", 3),
        ("sm_75", np.float16, (16, 64), 5),
        pytest.param("sm_80", np.float32, (16, 64), 2, marks=pytest.mark.slow),
    ],
)
def test_older_gpus(arch, dtype, format, m):
    def run(*inputs, **fields):
        return ferrule.emulated(FloatQuantizedMatmulPlugin, arch)(**fields)(*inputs)

    check_floats(run, dtype, format, m, 37, 333, (37,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out_features": 3}, "128 bytes, which is not 3 rows of 64"),
        ({"in_features": -64}, "from 0 to 2"),
        ({"group_size": 32}, "a multiple of 64"),
        ({"group_rows": 0}, "group_rows is positive"),
        ({"scales": [1, 1, 1]}, "expected 2 float32 scales or one, but got 3"),
        ({"e4m3_scales": [1]}, "expected 2 x 1 scales of 8 bits, but got 1"),
        ({"e4m3_scales": [1, 1], "e8m0_scales": [1, 1]}, "there are both"),
    ],
)
def test_fields_that_disagree(changes, message):
    with pytest.raises(ferrule.PluginError, match=message):
        FloatQuantizedMatmulPlugin.create(float_fields(np.ones((2, 64)), 8, scales=1) | changes)
