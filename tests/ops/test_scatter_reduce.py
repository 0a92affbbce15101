import itertools

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np
import pytest
import torch
from arrays import assert_identical, to_device, to_numpy
from backends import every_backend

import ferrule
from ferrule.ops import ScatterReducePlugin, scatter_reduce

CASES = [  # dim, and the shapes of x, index and src.
    (0, (5,), (40,), (40,)),
    (0, (6, 37), (20, 37), (20, 37)),
    (-2, (3, 4, 5), (3, 9, 5), (3, 9, 5)),
    (1, (3, 4, 5, 2), (2, 6, 3, 2), (4, 7, 3, 3)),
    (1, (2, 3), (2, 0), (2, 0)),
    (1, (0, 3), (0, 2), (0, 2)),
]


def inputs(dim, shape, index_shape, src_shape):
    random = np.random.default_rng(0)
    x, src = (random.normal(size=each).astype(np.float32) for each in (shape, src_shape))
    return x, random.integers(0, shape[dim], index_shape), src


def oracle(x, dim, index, src, reduce, include_self=True):
    x, index, src = map(torch.from_numpy, (x, index, src))
    return x.scatter_reduce(dim, index, src, reduce, include_self=include_self).numpy()


@every_backend
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_matches_pytorch(backend, reduce):
    for (dim, *shapes), include_self in itertools.product(CASES, [True, False]):
        x, index, src = inputs(dim, *shapes)
        fields = {"dim": dim, "reduce": reduce, "include_self": include_self}
        expected = oracle(x, dim, index, src, reduce, include_self)
        found = backend.run_checked(ScatterReducePlugin, x, index, src, **fields)
        for result in (found, ScatterReducePlugin(**fields).reference(x, index, src)):
            np.testing.assert_allclose(result, expected, 1e-5, 1e-6, strict=True)
        if backend.name == "cpu":
            assert_identical(found, expected)


BROADCAST_CASES = [
    (0, (6, 36), (300, 1), (300, 36)),
    (0, (6, 7), (20, 1), (20, 7)),
    (1, (3, 4, 2, 4), (3, 9, 1, 1), (3, 9, 2, 4)),
    (1, (3, 4, 6), (1, 9, 1), (3, 9, 6)),
    (1, (3, 4, 5), (1, 9, 5), (3, 9, 5)),
    (-1, (3, 4), (1, 9), (3, 9)),
    (0, (4, 2, 3), (9, 2, 1), (9, 2, 3)),
    (0, (4, 5), (1, 3), (6, 3)),
    (0, (4, 0), (6, 1), (6, 0)),
]


@every_backend
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_a_broadcast_index(backend, reduce):
    for (dim, *shapes), include_self in itertools.product(BROADCAST_CASES, [True, False]):
        x, index, src = inputs(dim, *shapes)
        fields = {"dim": dim, "reduce": reduce, "include_self": include_self, "broadcast_index": 1}
        dense = np.broadcast_to(index, src.shape).copy()
        expected = oracle(x, dim, dense, src, reduce, include_self)
        found = backend.run_checked(ScatterReducePlugin, x, index, src, **fields)
        for result in (found, ScatterReducePlugin(**fields).reference(x, index, src)):
            np.testing.assert_allclose(result, expected, 1e-5, 1e-5, strict=True)


def test_an_expanded_index_is_not_made_dense(device):
    x, index, src = inputs(*BROADCAST_CASES[0])
    wide = np.broadcast_to(index, src.shape)  # A plugin refuses NumPy's strided arrays.
    expected = oracle(x, 0, wide.copy(), src, "amax")
    assert_identical(scatter_reduce(x, 0, wide, src, "amax"), expected)
    x, index, src = (torch.from_numpy(each).to(device) for each in (x, index, src))
    assert_identical(to_numpy(scatter_reduce(x, 0, index.expand_as(src), src, "amax")), expected)
    narrow = index.expand(-1, 5)  # It leaves the other columns alone.
    assert scatter_reduce(x, 0, narrow, src, "amax").equal(x.scatter_reduce(0, narrow, src, "amax"))


@every_backend
@pytest.mark.parametrize(
    "dtype", ["int32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int64", "bfloat16"))]
)
def test_other_types(backend, dtype):
    """Integers wrap, except in the sum for a mean of int32, which rounds down."""
    random, is_float = np.random.default_rng(0), dtype == "bfloat16"
    for (dim, *shapes), reduce, include_self in itertools.product(
        CASES[:4] + BROADCAST_CASES[:1], ["sum", "mean", "prod", "amax", "amin"], [True, False]
    ):
        x, index, src = inputs(dim, *shapes)
        if not is_float:
            x, src = (random.integers(-(2**31), 2**31, each.shape) for each in (x, src))
        x, src, broadcasts = x.astype(dtype), src.astype(dtype), index.shape[-1] == 1
        dense = np.broadcast_to(index, src.shape).copy() if broadcasts else index
        wide = [each.astype("float32" if is_float else "int64") for each in (x, src)]
        expected = oracle(wide[0], dim, dense, wide[1], reduce, include_self).astype(dtype)
        fields = {"reduce": reduce, "include_self": include_self, "broadcast_index": broadcasts}
        found = backend.run_checked(ScatterReducePlugin, x, index, src, dim=dim, **fields)
        for result in (found, ScatterReducePlugin(dim=dim, **fields).reference(x, index, src)):
            assert result.dtype == dtype
            np.testing.assert_allclose(result.astype("f8"), expected.astype("f8"), is_float / 128)


@every_backend
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_replacing(backend, dtype):
    for dim, *shapes in CASES + BROADCAST_CASES:
        x, index, src = inputs(dim, *shapes)
        broadcasts = (dim, *shapes) in BROADCAST_CASES
        x, src = (1000 * x).astype(dtype), np.arange(src.size, dtype=dtype).reshape(src.shape)
        dense = np.broadcast_to(index, src.shape).copy() if broadcasts else index
        fields = {"dim": dim, "reduce": "replace", "broadcast_index": broadcasts}
        found = backend.run_checked(ScatterReducePlugin, x, index, src, **fields)
        # The sources rise, so the first and the last to arrive are the extremes.
        first, last = (oracle(x, dim, dense, src, each, False) for each in ("amin", "amax"))
        assert ((first <= found) & (found <= last)).all()
        if backend.name == "cpu":
            assert_identical(found, last)


@every_backend
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_nan_wins(backend, reduce):
    special = [np.nan, -np.nan, np.inf, -np.inf, 1.5, -1.5, 0.0]
    triples = np.array(list(itertools.product(special, repeat=3)), np.float32)
    x, src = triples[:, :1].copy(), triples[:, 1:].copy()
    index = np.zeros(src.shape, np.int64)
    found = backend.run_checked(ScatterReducePlugin, x, index, src, dim=1, reduce=reduce)
    assert_identical(found[:, 0], getattr(np, reduce)(triples, axis=1))


def test_halves_are_summed_in_float32_and_negative_indices_wrap(device):
    arrays = np.zeros(2, np.float16), np.full(5000, -1, np.int32), np.ones(5000, np.float16)
    x, index, src = (to_device(array, device) for array in arrays)
    assert to_numpy(scatter_reduce(x, 0, index, src, "sum")).tolist() == [0, 5000]


@every_backend
@pytest.mark.parametrize("bad", [5, -6, 2**32, -(2**63)])
@pytest.mark.parametrize("case", [CASES[0], (0, (5, 4), (9, 1), (9, 4))], ids=["dense", "rows"])
def test_a_bad_index_is_an_error(backend, bad, case):
    x, index, src = inputs(*case)
    index[7] = bad
    with pytest.raises(ferrule.ExecutionError, match="an index is outside x"):  # noqa: PT012
        backend.run_checked(ScatterReducePlugin, x, index, src, broadcast_index=x.ndim > 1)
        ferrule.synchronize(backend.device)


@pytest.mark.parametrize(
    ("dim", "shapes", "reduce", "message"),
    [
        (0, [(3,), (2, 2), (2, 2)], "sum", "ranks differ"),
        (2, [(3, 3), (2, 2), (2, 2)], "sum", "no dim 2"),
        (0, [(3, 1), (2, 2), (2, 2)], "sum", "no larger"),
        (0, [(3, 2), (2, 2), (1, 2)], "sum", "no larger"),
        (0, [(3,), (2,), (2,)], "max", "amax or amin, not"),
    ],
)
def test_refusals(dim, shapes, reduce, message):
    x, index, src = inputs(0, *shapes)
    with pytest.raises(ferrule.FerruleError, match=message):
        scatter_reduce(x, dim, index, src, reduce)
