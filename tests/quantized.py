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


def assert_close(result, expected, *dtypes):
    assert result.shape == expected.shape
    allowed = max(1e-5, *(2 * float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes))
    assert np.linalg.norm(np.float64(result) - expected) <= allowed * np.linalg.norm(expected)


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
