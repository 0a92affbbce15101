"""What only the CPU's kernel does."""

import numpy as np
import pytest

import ferrule
from ferrule.ops import QuantizedMatmulPlugin

# M, N, K, the group size, and whether the weights are symmetric.
PROBLEMS = [
    (1, 70, 1000, None, True),
    (13, 65, 333, None, False),
    (3, 9, 600, 300, False),
    (7, 17, 75, 17, True),
    (14, 5, 40, None, True),
    (139, 20, 160, 32, False),
    (2, 5, 0, None, True),
]


def plugin_for(weight, **fields):
    return QuantizedMatmulPlugin(**weight.fields(), **fields)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rounds", [False, True])
def test_every_tile_and_span(bits, rounds):
    rng = np.random.default_rng(0)
    for m, n, k, group_size, symmetric in PROBLEMS:
        weight = ferrule.quantize(rng.standard_normal((n, k)), bits, group_size, symmetric)
        plugin = plugin_for(weight, int8_activations=rounds)
        x = rng.standard_normal((m, k), np.float32)
        y, expected = plugin(x), np.float64(x) @ weight.dequantize().T
        least, most = (0.002, 0.01) if rounds else (0, 1e-6)
        size = np.linalg.norm(expected)
        assert least * size <= np.linalg.norm(y - expected) <= most * size
        # A token's result does not depend on its batch.
        np.testing.assert_array_equal(y, [plugin(row) for row in x])


@pytest.mark.parametrize("size", [1e36, 1e-36, 1e-38, 1e-41])
def test_x_is_rounded_as_finely_at_both_ends_of_float32(size):
    x, matrix = np.random.default_rng(0).standard_normal((2, 8, 256))
    x, weight = np.float32(x * size), ferrule.quantize(matrix / max(size, 1e-36))
    y, expected = (
        plugin_for(weight, int8_activations=True)(x),
        np.float64(x) @ weight.dequantize().T,
    )
    assert np.linalg.norm(y - expected) <= 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("bits", "code"), [(8, 255), (4, 15)])
def test_activations_that_int8_holds_give_exact_results(bits, code):
    weight = ferrule.QuantizedWeight(np.full((2, 256), code), [1, 1], [0, 3], bits)
    x = np.float32([[127], [-127], [0], [127 * 2.0**-100]]) * np.ones(256, np.float32)
    x[:, 200] = 0
    y = plugin_for(weight, int8_activations=True)(x)
    np.testing.assert_array_equal(y, x[:, :1] * 255 * np.float32([code, code - 3]))


@pytest.mark.parametrize("rounds", [False, True])
def test_what_is_not_finite_reaches_its_own_token_only(rounds):
    x = np.ones((4, 20), np.float32)
    x[0, 3], x[2, 19], x[3] = np.nan, -np.inf, 1e-44
    y = plugin_for(ferrule.quantize(np.ones((3, 20))), int8_activations=rounds)(x)
    assert np.isnan(y[0]).all()
    assert not np.isfinite(y[2]).any()
    np.testing.assert_allclose(y[[1, 3]], [[20] * 3, [0] * 3], atol=1e-5)
