import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from ferrule import QuantizedWeight, quantize

LARGEST = float(np.finfo(np.float32).max)


@given(
    columns=st.integers(1, 70),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([None, 16, 20]),
    symmetric=st.booleans(),
    magnitude=st.sampled_from([0, 1e-44, 1e-39, 1e-3, 1, 1e30, LARGEST]),
    offset=st.sampled_from([-1, 0, 1]),
)
def test_each_weight_is_within_a_step(columns, bits, group_size, symmetric, magnitude, offset):
    spread = np.random.default_rng(0).uniform(-1, 1, (3, columns))
    matrix = np.float32(np.clip(spread + offset, -1, 1) * magnitude)
    weight = quantize(matrix, bits, group_size, symmetric)
    restored = np.float64(weight.dequantize())
    step = np.abs(np.float64(matrix)).max() / (2 ** (bits - 1) - 1)
    # Only at the very end of float32 does a code stop short of the nearest.
    assert (
        np.abs(restored - matrix).max() <= step * (1 if magnitude == LARGEST else 0.501) + 1.5e-45
    )
    assert (restored[matrix == 0] == 0).all()


def test_known_codes():
    weight = quantize([[1.0, -0.6, 7.0, 0.0, -3.4]], bits=4)
    assert (weight.codes.tolist(), weight.scales.tolist()) == ([[1, -1, 7, 0, -3]], [1])
    assert weight.fields()["weight"].view(np.uint8).tolist() == [0xF1, 0x07, 0x0D]
    weight = quantize([[-2.0, 0.0, 28.0]], bits=4, symmetric=False)
    assert (weight.codes.tolist(), weight.zero_points.tolist()) == ([[0, 1, 15]], [1])


def test_tensors_of_other_libraries():
    import torch

    matrix = torch.tensor([[127.0, -3], [1, 0.5]], dtype=torch.bfloat16, requires_grad=True)
    assert quantize(matrix.T).codes.tolist() == [[127, 1], [-127, 21]]
    assert QuantizedWeight(torch.tensor([[1, 2]]), torch.tensor([0.5])).dequantize().tolist() == [
        [0.5, 1]
    ]


def test_a_weight_does_not_follow_its_sources():
    codes, scales = np.int8([[1, 2]]), np.float32([2])
    weight = QuantizedWeight(codes, scales)
    codes[:], scales[:] = 0, 0
    assert weight.dequantize().tolist() == [[2, 4]]
    with pytest.raises(ValueError, match="read-only"):
        weight.codes[0, 0] = 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize([[1, np.nan]]), r"weight\[0, 1\] is nan"),
        (lambda: quantize([[0], [-np.inf]]), r"weight\[1, 0\] is -inf"),
        (lambda: quantize([[1e300]]), "finite in float32"),
        (lambda: quantize([1.0]), r"must be \[N, K\]"),
        (lambda: quantize([[1], [1, 2]]), "cannot be read as an array"),
        (lambda: quantize([["a"]]), "must hold numbers"),
        (lambda: quantize([[1]], bits=3), "8 or 4"),
        (lambda: quantize([[1]], group_size=0), "from 16 up"),
        (lambda: QuantizedWeight([[1.0]], [1]), "must hold integers"),
        (lambda: QuantizedWeight([[8]], [1], bits=4), "from -8 to 7, but runs from 8"),
        (lambda: QuantizedWeight([[-1]], [1], [0]), "from 0 to 255"),
        (lambda: QuantizedWeight([[1]], [1], [17], bits=4), "`zero_points` must be from 0 to 16"),
        (lambda: QuantizedWeight([[1]], [np.inf]), "must be finite"),
        (lambda: QuantizedWeight(np.ones((2, 40), int), [1, 1], group_size=16), r"shape \(2, 3\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        call()
