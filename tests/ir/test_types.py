import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.ir import build
from ferrule.ir.types import FLOAT32, INT8, SCALARS, UINT16, parse_dtype


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@given(value=st.floats(width=32) | st.floats(-500, 500, width=32))
def test_constants_round_as_numpy_does(name, value):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    largest = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else math.inf
    with np.errstate(over="ignore"):
        expected = float(np.float32(value).clip(-largest, largest).astype(dtype))
    assert repr(SCALARS[name].convert(value)) == repr(expected)


@given(st.floats())
def test_any_double_becomes_a_float32(value):
    with np.errstate(over="ignore"):
        assert repr(FLOAT32.convert(value)) == repr(float(np.float32(value)))


def test_integers_wrap_and_floats_saturate():
    assert [INT8.convert(x) for x in (128, -129, 1e9, -2.9, math.nan)] == [-128, 127, 127, -2, 0]
    assert UINT16.convert(-1) == 65535


def test_constants_are_equal_only_with_the_same_bits():
    assert build.const(0.0, FLOAT32) != build.const(-0.0, FLOAT32)
    assert build.const(math.nan, FLOAT32) == build.const(math.nan, FLOAT32)


def test_names():
    assert str(parse_dtype("bfloat16x8")) == "bfloat16x8"
    assert [parse_dtype(name) for name in ("float32x3", "float32x", "x4", "")] == [None] * 4
