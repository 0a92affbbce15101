"""Random quantized weights, and the accuracy that products with them must have."""

import ml_dtypes
import numpy as np

from ferrule import QuantizedWeight


def random_weight(rng, n, k, bits, group_size, has_zero_points):
    """The weight, and what it stands for, worked out here."""
    low = 0 if has_zero_points else -(2 ** (bits - 1))
    codes = rng.integers(low, low + 2**bits, (n, k))
    groups = np.arange(k) // (group_size or k + 1)
    scales = np.float32(rng.uniform(-2, 2, (n, -(-k // group_size) if group_size else 1)) / 2**bits)
    points = rng.integers(0, 2**bits, scales.shape) if has_zero_points else None
    dense = (codes - (points[:, groups] if has_zero_points else 0)) * np.float64(scales[:, groups])
    return QuantizedWeight(codes, scales, points, bits, group_size), dense


E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_EXPONENTS, _MANTISSAS = np.divmod(np.arange(128), 8)
E4M3 = np.ldexp(_MANTISSAS + 8.0 * (_EXPONENTS > 0), np.maximum(_EXPONENTS, 1) - 10)
E4M3 = np.concatenate([E4M3, -E4M3])  # But for 127 and 255, which are NaN.


def float_fields(codes, bits, **fields):
    """For a FloatQuantizedMatmulPlugin."""
    (n, k), codes = codes.shape, np.uint8(codes)
    if bits == 4:
        codes = np.pad(codes, ((0, 0), (0, k % 2)))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    arrays = {
        name: np.float32(x).ravel() if name == "scales" else np.uint8(x).view(np.int8).ravel()
        for name, x in (fields | {"weight": codes}).items()
        if name.endswith(("scales", "weight"))
    }
    return fields | arrays | {"bits": bits, "out_features": n, "in_features": k}


def random_floats(rng, n, k, format):
    """Fields, and what they stand for. `format` is "mxfp4", "nvfp4", "tensor" or an FP8 block."""
    if format in ("mxfp4", "nvfp4"):
        size, codes = 32 if format == "mxfp4" else 16, rng.integers(0, 16, (n, k))
        if format == "mxfp4":
            stored = rng.integers(118, 126, (n, -(-k // size)))
            scales, fields = 2.0 ** (stored - 127), {"scales": 1, "e8m0_scales": stored}
        else:
            stored, whole = rng.integers(0, 127, (n, -(-k // size))), np.float32(0.00123)
            scales, fields = E4M3[stored] * whole, {"scales": whole, "e4m3_scales": stored}
        fields = float_fields(codes, 4, group_size=size, **fields)
        return fields, E2M1[codes] * scales.repeat(size, 1)[:, :k]
    codes = rng.integers(0, 127, (n, k)) + 128 * rng.integers(0, 2, (n, k))
    rows, size = (max(n, 1), 0) if format == "tensor" else format
    scales = np.float32(rng.uniform(-2, 2, (-(-n // rows), -(-k // size) if size else 1)) / 256)
    fields = float_fields(codes, 8, scales=scales, group_size=size, group_rows=rows)
    return fields, E4M3[codes] * scales.repeat(rows, 0).repeat(size or k, 1)[:n, :k]


def check_floats(run, dtype, format, m, n, k, c_shape=None, **options):
    """`run` takes x, c and the plugin's fields."""
    rng = np.random.default_rng(0)
    fields, dense = random_floats(rng, n, k, format)
    x, c = rng.standard_normal((m, k)).astype(dtype), np.float32(rng.standard_normal(c_shape or 1))
    beta = 2.0 if c_shape else 0.0
    y = run(x, c, **fields, alpha=0.5, beta=beta, **options)
    assert_close(y, 0.5 * np.float64(x) @ dense.T + beta * c, dtype)


def assert_close(result, expected, *dtypes):
    assert result.shape == expected.shape
    allowed = max(1e-5, *(2 * float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes))
    # A subnormal result has fewer digits, however well it is rounded.
    least = max(float(ml_dtypes.finfo(dtype).smallest_subnormal) for dtype in dtypes)
    error = np.linalg.norm(np.float64(result) - expected)
    assert error <= allowed * np.linalg.norm(expected) + least / 2 * expected.size**0.5


def check_product(run, dtype, bits, m, n, k, group_size, has_zero_points, c_shape, **fields):
    """`run` takes x, c and the plugin's fields."""
    rng = np.random.default_rng(0)
    weight, dense = random_weight(rng, n, k, bits, group_size, has_zero_points)
    x, c = rng.standard_normal((m, k)).astype(dtype), np.float32(rng.standard_normal(c_shape or 1))
    beta = 2.0 if c_shape else 0.0
    y = run(x, c, **weight.fields(), alpha=0.5, beta=beta, **fields)
    assert_close(y, 0.5 * np.float64(x) @ dense.T + beta * c, dtype)


def check_extremes(run, dtype, bits, m):
    """Huge and tiny x and scales. `run` takes x and the plugin's fields, and gives a list."""
    rng = np.random.default_rng(5)
    # For x, and for the scales of each channel. No sign differs, so that the sums grow most.
    for x_power, scale_powers in [
        (127, [-20, -17, -34, -35, -90, -130]),
        (113, [-3, -8, -60]),
        (-90, [100, 10, 0, -5]),
    ]:
        for group_size, has_zero_points in [(None, False), (None, True), (128, False), (32, True)]:
            top = 2**bits // (2 - has_zero_points)
            codes = rng.integers(top // 2, top, (len(scale_powers), 256))
            scales = rng.uniform(0.5, 1, (len(codes), 256 // (group_size or 256)))
            scales = np.float32(np.ldexp(scales, np.array(scale_powers)[:, None]))
            points = np.zeros(scales.shape, int) if has_zero_points else None
            x = np.ldexp(rng.uniform(1, 1.9, (m, 256)), x_power).astype(dtype)
            expected = np.float64(x) @ (codes * np.float64(scales).repeat(group_size or 256, 1)).T
            for y in run(x, **QuantizedWeight(codes, scales, points, bits, group_size).fields()):
                assert_close(np.float64(y) / expected, np.ones(y.shape), dtype)
