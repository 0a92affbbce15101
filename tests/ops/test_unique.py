import ml_dtypes
import numpy as np
import pytest
from arrays import assert_identical, to_device, to_numpy
from backends import every_backend

import ferrule
from ferrule.ops import UniquePlugin, unique, unique_padded

EVERYTHING = {"return_index": True, "return_inverse": True, "return_counts": True}


def values(shape, dtype):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "i":
        return random.integers(-300, 300, shape).astype(dtype) << 22
    special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf] * 9
    return random.choice([*special, *random.normal(size=500)], shape).astype(dtype)


@every_backend
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (8300,)])
def test_matches_numpy(backend, shape):
    x = values(shape, "float16")
    expected = np.unique(x.ravel(), **EVERYTHING)
    found = backend.run_checked(UniquePlugin, x)
    for result in (found, UniquePlugin().reference(x)):
        for ours, theirs in zip(result, (*expected, np.int64(len(expected[0]))), strict=True):
            assert_identical(ours, theirs)


@every_backend
@pytest.mark.parametrize("capacity", [0, 3, 90])
def test_capacity(backend, capacity):
    x = values((60,), "float16")
    expected = UniquePlugin(capacity=capacity).reference(x)
    found = backend.run_checked(UniquePlugin, x, capacity=capacity)
    for ours, theirs in zip(found, expected, strict=True):
        assert_identical(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_values_and_counts_need_no_indices(device, dtype):
    x = values((70_000,), dtype)
    assert_identical(to_numpy(unique(to_device(x, device))), np.unique(x))
    counts = unique(to_device(x, device), return_counts=True)[1]
    assert_identical(to_numpy(counts), np.unique(x, return_counts=True)[1])


def test_bfloat16(device):
    x = values((9000,), ml_dtypes.bfloat16)
    expected = np.unique(x.astype("f"), **EVERYTHING)
    found = [to_numpy(each) for each in unique(to_device(x, device), **EVERYTHING)]
    for result in (found, UniquePlugin().reference(x)):
        assert result[0].dtype == x.dtype
        np.testing.assert_equal((result[0].astype("f"), *result[1:4]), expected)


def test_padded(device):
    x = to_device(np.array([7, 2, 7, 7], np.float16), device)
    found = unique_padded(x, 3, return_inverse=True, return_counts=True)
    assert [to_numpy(part).tolist() for part in found] == [[2, 7, 0], [1, 0, 1, 1], [1, 3, 0], 2]
    with pytest.raises(ferrule.ArgumentError, match="from 0 up, not -1"):
        unique_padded(x, -1)
