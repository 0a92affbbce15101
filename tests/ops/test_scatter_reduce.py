import itertools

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
def test_a_bad_index_is_an_error(backend, bad):
    x, index, src = inputs(*CASES[0])
    index[7] = bad
    with pytest.raises(ferrule.ExecutionError, match="an index is outside x"):  # noqa: PT012
        backend.run_checked(ScatterReducePlugin, x, index, src)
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
