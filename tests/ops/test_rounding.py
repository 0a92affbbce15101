"""The search for scales, and GPTQ."""

import numpy as np
import pytest

from ferrule import quantize
from ferrule.quantization.formats import scheme_of
from ferrule.quantization.gptq import calibrated

RANDOM = np.random.default_rng(0)
N, K = 12, 150
MATRIX = np.float32(RANDOM.standard_normal((N, K)))
X = RANDOM.standard_normal((400, 30)) @ RANDOM.standard_normal((30, K)) * RANDOM.lognormal(size=K)
FORMS = [
    {"bits": 4},
    {"bits": 4, "group_size": 32, "symmetric": False},
    {"bits": 8, "group_size": 20},
    {"format": "fp8", "block": (5, 64)},
    {"format": "fp8", "block": "tensor"},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
]


def test_gptq_gives_the_codes_of_optimal_brain_surgeon():
    """Which inverts the Hessian of the remaining columns anew at each step."""
    weight = calibrated(MATRIX, scheme_of(4, 32), X.T @ X)
    hessian = X.T @ X + 0.01 * (X**2).sum(0).mean() * np.eye(K)
    order, left, codes = np.argsort(-np.diag(hessian)), np.float64(MATRIX), np.zeros((N, K))
    for done, column in enumerate(order):
        rest, scale = order[done:], weight.scales[:, column // 32]
        inverse = np.linalg.solve(hessian[np.ix_(rest, rest)], np.eye(len(rest))[0])
        codes[:, column] = np.clip(np.rint(left[:, column] / scale), -8, 7)
        left[:, rest] -= np.outer(left[:, column] - codes[:, column] * scale, inverse / inverse[0])
    assert np.array_equal(weight.codes, codes)
    assert weight.input_order is None


@pytest.mark.parametrize("form", FORMS)
def test_searching_and_calibrating_lower_their_errors(form):
    plain, clipped = (quantize(MATRIX, **form, clip=clip).dequantize() for clip in (False, True))
    gain = np.linalg.norm(plain - MATRIX) / np.linalg.norm(clipped - MATRIX)
    assert gain >= (1.1 if form in ({"bits": 4}, {"format": "nvfp4"}) else 1)
    best = calibrated(MATRIX, scheme_of(**form), X.T @ X).dequantize()
    assert np.linalg.norm(X @ (best - MATRIX).T) < np.linalg.norm(X @ (plain - MATRIX).T) / 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("magnitude", [0, 1e-44, 1e-30, 1e29])
def test_extreme_weights_and_inputs_of_zeros(form, magnitude):
    matrix = MATRIX[:3, :40].clip(-1, 1) * np.float32(magnitude)
    for weight in (
        quantize(matrix, **form, clip=True),
        calibrated(matrix, scheme_of(**form), np.zeros((40, 40))),
        calibrated(matrix, scheme_of(**form), X[:, :40].T @ X[:, :40]),
    ):
        assert np.abs(np.float64(weight.dequantize()) - matrix).max() <= magnitude
