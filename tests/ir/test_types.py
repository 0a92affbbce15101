import copy
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import np_dtype_to_tensor_dtype

from ferrule.compiler import toolchain
from ferrule.ir import build
from ferrule.ir.types import FLOAT32, INT8, SCALARS, TYPE_CODES, UINT16, parse_dtype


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


def test_a_type_narrower_than_a_byte_is_packed():
    nibble = parse_dtype("float4_e2m1fn")
    assert [nibble.bytes_for(count) for count in (0, 1, 2, 5)] == [0, 1, 1, 3]
    assert (nibble.bytes, nibble.with_lanes(8).bytes) == (1, 4)


def test_the_table_agrees_with_numpy_onnx_and_the_abi(tmp_path):
    lines = ['#include "runtime/native/types.h"']
    for name, code in TYPE_CODES.items():
        dtype, ours = np.dtype(getattr(ml_dtypes, name, name)), SCALARS[name]
        onnx_code = np_dtype_to_tensor_dtype(dtype)
        if ours.is_float:
            facts = ml_dtypes.finfo(dtype)
            assert (ours.bits, ours.mantissa_bits) == (facts.bits, facts.nmant)
            assert ours.largest_finite == float(facts.max)
        lines += [
            f"static_assert(FERRULE_{name.upper()} == {code});",
            f"static_assert(fr::type_bytes({code}, 8) == {ours.bits});",
            f"static_assert(fr::is_float_type({code}) == {int('float' in name)});",
            f"static_assert(fr::type_table[{code}].onnx_code == {onnx_code});",
        ]
    (tmp_path / "table.cpp").write_text("\n".join(lines))
    toolchain.host_compiler().run(["-std=c++17", "-fsyntax-only", "table.cpp"], tmp_path)


def test_a_type_is_the_same_however_it_was_made():
    vector = parse_dtype("float16x4")
    assert vector == parse_dtype("float16x2").with_lanes(4) != parse_dtype("bfloat16x4")
    assert vector.with_lanes(1) == parse_dtype("float16")
    assert pickle.loads(pickle.dumps(vector)) == copy.deepcopy(vector) == vector
