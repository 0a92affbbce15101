import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule import QuantizedWeight, quantize

LARGEST = float(np.finfo(np.float32).max)
# The magnitudes by their codes, from the formats' definitions.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)])
FORMS = [
    ("fp8", None),
    ("fp8", "tensor"),
    ("fp8", (4, 128)),
    ("fp4", (1, 48)),
    ("mxfp4", None),
    ("nvfp4", None),
]


def from_fields(fields):
    """The magnitude of each weight's code, its sign and its step, as the plugin defines them."""
    n, k, bits = fields["out_features"], fields["in_features"], fields["bits"]
    row, column = np.indices((n, k))
    byte = fields["weight"].view(np.uint8)[row * -(-k * bits // 8) + column * bits // 8]
    code = byte if bits == 8 else byte >> column % 2 * 4 & 15
    size = fields["group_size"] or k
    block = row // fields["group_rows"] * -(-k // size) + column // size
    scales = np.float64(fields["scales"])
    if fields["e4m3_scales"].size:
        step = E4M3[fields["e4m3_scales"][block]] * scales[row % scales.size]
    elif fields["e8m0_scales"].size:
        step = 2.0 ** (fields["e8m0_scales"].view(np.uint8)[block] - 127.0) * scales
    else:
        step = scales[block % scales.size]
    magnitude = E4M3[code & 127] if bits == 8 else E2M1[code & 7]
    return magnitude, np.where(code >> bits - 1, -1, 1), np.float64(np.float32(step))


@settings(max_examples=60)
@given(
    columns=st.integers(1, 150),
    form=st.sampled_from(FORMS),
    magnitude=st.sampled_from([0, 1e-44, 1e-39, 1e-3, 1, 1e30, LARGEST]),
)
def test_each_weight_takes_the_nearest_code(columns, form, magnitude):
    matrix = np.float32(np.random.default_rng(0).uniform(-1.2, 1.2, (6, columns)).clip(-1, 1))
    matrix *= np.float32(magnitude)
    weight = quantize(matrix, format=form[0], block=form[1])
    code, sign, step = from_fields(weight.fields())
    assert np.array_equal(weight.dequantize(), np.float32(code * sign * step))
    values = E4M3[:-1] if weight.bits == 8 else E2M1
    least = np.abs(np.abs(matrix)[..., None] - values * step[..., None]).min(-1)
    assert (np.abs(code * sign * step - matrix) <= least * (1 + 1e-4)).all()
    if magnitude > 1e-30:
        assert least.max() <= magnitude * (1 / 28 if weight.bits == 8 else 0.2501)


def test_known_codes_and_scales():
    ties = quantize([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 1]], format="mxfp4")
    assert ties.dequantize().tolist() == [[6, 0, 1, 1, 2, 2, 4, -4, 1]]
    assert ties.fields()["weight"].view(np.uint8).tolist() == [0x07, 0x22, 0x44, 0xE6, 0x02]
    powers = quantize([[3.4], [3.5], [6.9], [7]], format="mxfp4").scales
    assert np.float32(powers).tolist() == [[0.5], [1], [1], [2]]
    weight = quantize([[5376], [24]], format="nvfp4")
    assert (weight.global_scale, np.float32(weight.scales).tolist()) == (2, [[448], [2]])
    assert quantize([[896, 1], [-448, 1]], format="fp8").scales.tolist() == [2, 1]
    assert quantize([[896, 1], [-448, 1]], format="fp8", block="tensor").scales.tolist() == 2


def test_a_checkpoints_bits_are_kept():
    import torch

    codes = np.arange(256, dtype=np.uint8).reshape(2, 128)
    scales = np.arange(32, dtype=np.uint8).reshape(2, 16) * 4
    weight = QuantizedWeight.from_packed(codes, scales, "nvfp4", global_scale=[0.3, 5])
    code, sign, step = from_fields(weight.fields())
    assert np.array_equal(weight.dequantize(), np.float32(code * sign * step))
    assert weight.fields()["weight"].tobytes() == codes.tobytes()
    assert weight.fields()["e4m3_scales"].tobytes() == scales.tobytes()
    pairs = torch.tensor(codes).view(torch.float4_e2m1fn_x2)
    powers = torch.tensor(scales[:, :8]).view(torch.float8_e8m0fnu)
    fields = QuantizedWeight.from_packed(pairs, powers, "mxfp4").fields()
    assert fields["weight"].tobytes() == codes.tobytes()
    assert fields["e8m0_scales"].tobytes() == scales[:, :8].tobytes()
    tensor = torch.tensor(codes[:, :127]).view(torch.float8_e4m3fn)
    weight = QuantizedWeight.from_packed(tensor, torch.tensor([2.0]), "fp8")
    assert weight.block == "tensor"
    assert np.array_equal(weight.dequantize(), tensor.float() * 2)


@pytest.mark.parametrize(("format", "block"), FORMS)
def test_parts_lose_nothing(format, block):
    whole = quantize(np.random.default_rng(0).normal(size=(9, 301)), format=format, block=block)
    part = whole.rows(2, 9).columns(64, 299)
    assert np.array_equal(part.dequantize(), whole.dequantize()[2:, 64:299])
    assert whole.rows(3, 3).columns(0, 0).dequantize().shape == (0, 0)


BYTES = np.zeros((2, 16), np.uint8)
packed = QuantizedWeight.from_packed


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantize(BYTES, format="fp6"), "format is one of int8, .*not 'fp6'"),
        (lambda: quantize(BYTES, 4, format="fp8"), "fp8 has 8 bits"),
        (lambda: quantize(BYTES, group_size=64, format="fp8"), r"block=\(1, 64\)"),
        (lambda: quantize(BYTES, symmetric=False, format="fp8"), "no zero points"),
        (lambda: quantize(BYTES, block=(1, 64)), "int8 takes a group_size"),
        (lambda: quantize(BYTES, format="fp8", block=(1, 32)), "multiple of 64"),
        (lambda: quantize([[1, np.nan]], format="nvfp4"), r"weight\[0, 1\] is nan"),
        (lambda: packed(BYTES + 127, 1.0, "fp8"), r"codes\[0, 0\] is NaN"),
        (lambda: packed(BYTES + 255, 1.0, "fp8"), r"codes\[0, 0\] is NaN"),
        (lambda: packed(BYTES.view(ml_dtypes.float8_e5m2), 1.0, "fp8"), "is float8_e5m2"),
        (lambda: packed(BYTES, BYTES[:, 0], "fp8"), "view them as float8_e8m0fnu"),
        (lambda: packed(BYTES, BYTES[:, :1] + 255, "mxfp4"), "must be finite"),
        (lambda: packed(BYTES, BYTES, "mxfp4"), r"must have shape \(2, 1\)"),
        (lambda: packed(BYTES, BYTES[:, :2], "nvfp4"), "needs a global_scale"),
        (lambda: packed(BYTES, BYTES[:, :2], "nvfp4", global_divisor=0), "1 / global_divisor"),
        (lambda: packed(BYTES, BYTES[:, :2], "nvfp4", global_scale=1, global_divisor=1), "both"),
        (lambda: packed(BYTES, BYTES[:, :1], "mxfp4", in_features=30), "a row has 32"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        make()
