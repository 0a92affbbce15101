from typing import Literal

import numpy as np
import pytest
from arrays import assert_identical
from backends import Backend, every_backend

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T
from ferrule.primitives import argsort, sort, top_k


@T.inline
def copy_rows(found, keys, values):
    for i in T.parallel(keys.size):
        row, index = divmod(i, keys.shape[1])
        is_valid = index < found.counts[row]
        keys[row, index] = found.keys[row, index] if is_valid else T.cast(0, keys.dtype)
        values[row, index] = found.values[row, index] if is_valid else -1


@ferrule.plugin(namespace="sorting_tests")
class SortKept:
    """Sorts the keys whose values are not negative."""

    keys = ferrule.Input(ndim=2)
    values = ferrule.Input("int64", ndim=2)
    descending: Literal[False, True] = False

    def outputs(self, keys, values):
        return keys, values

    def enqueue(self, keys, values, new_keys, new_values):
        found = sort(keys, values, descending=self.descending, keep=lambda r, i: values[r, i] >= 0)
        copy_rows(found, new_keys, new_values)


@ferrule.plugin(namespace="sorting_tests")
class TopK:
    x = ferrule.Input("float32", ndim=2)
    k: int

    def outputs(self, x):
        return TensorSpec((x.shape[0], self.k)), TensorSpec((x.shape[0], self.k), "int64")

    def enqueue(self, x, keys, indices):
        copy_rows(top_k(x, self.k), keys, indices)


def random_keys(shape, dtype, seed=0):
    """Any bits at all, with many repeats and the floats' special values."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    pool = np.frombuffer(random.bytes(dtype.itemsize * 900), dtype)
    if dtype.kind == "f":
        pool = np.concatenate([pool, np.array([0, -0.0, np.inf, -np.inf, np.nan] * 9, dtype)])
    return random.choice(pool, shape)


def stable_order(row, descending):
    ranks = np.unique(row, return_inverse=True)[1]
    return np.argsort(-ranks if descending else ranks, kind="stable")


def check_sort(backend, keys, descending=False, share=0.8):
    kept = np.random.default_rng(1).random(keys.shape) < share
    values = np.where(kept, np.arange(keys.size).reshape(keys.shape) << 33, -1)
    new_keys, new_values = backend.run_checked(SortKept, keys, values, descending=descending)
    for row in range(len(keys)):
        order = np.flatnonzero(kept[row])[stable_order(keys[row][kept[row]], descending)]
        assert new_keys[row, : len(order)].tobytes() == keys[row, order].tobytes()
        assert_identical(new_values[row, : len(order)], values[row, order])
        assert (new_values[row, len(order) :] == -1).all()


@every_backend
@pytest.mark.parametrize(("dtype", "descending"), [("float16", True), ("int64", False)])
def test_sort_is_stable(backend, dtype, descending):
    for shape in [(0, 5), (2, 0), (1, 1), (3, 48), (2, 300), (2, 6000)]:
        check_sort(backend, random_keys(shape, dtype), descending)


@every_backend
@pytest.mark.parametrize("bits", [0, 0xFF00, 0xFF0000FF00, 0x100010001], ids=hex)
def test_bytes_in_which_all_keys_agree_are_skipped(backend, bits):
    check_sort(backend, random_keys((1, 8200), "int64") & bits | 1 << 50)


@every_backend
def test_nothing_is_kept(backend):
    check_sort(backend, random_keys((2, 6000), "int64"), share=0)


def test_a_chunk_holds_several_tiles(device):
    check_sort(
        Backend(device), random_keys((1, 3_000_001 if device == "cuda" else 100_001), "int64")
    )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float64"])
def test_other_types(device, dtype):
    keys = random_keys((2, 9000), "uint8" if dtype == "bool" else dtype)
    check_sort(Backend(device), keys > 99 if dtype == "bool" else keys)


@every_backend
@pytest.mark.parametrize(("shape", "k"), [((2, 7), 7), ((3, 0), 0), ((1, 90), 0), ((1, 8300), 20)])
def test_top_k(backend, shape, k):
    x = random_keys(shape, "float32")
    keys, indices = backend.run_checked(TopK, x, k=k)
    assert_identical(indices, np.stack([stable_order(row, True)[:k] for row in x]))
    assert_identical(keys, np.take_along_axis(x, indices, 1))


def test_top_k_refuses_more_than_there_are():
    with pytest.raises(ferrule.FerruleError, match="from 0 to the length of a row, 3, but is 4"):
        TopK(k=4)(np.zeros((1, 3), np.float32))


def test_values_must_have_the_shape_of_the_keys():
    with pytest.raises(ferrule.FerruleError, match="values has 2 elements, not the keys' 3"):
        SortKept()(np.zeros((1, 3), np.float32), np.zeros((1, 2), np.int64))


def test_keys_must_have_rows():
    @ferrule.plugin(namespace="sorting_tests")
    class Flat:
        def outputs(self, x):
            return x

        def enqueue(self, x, y):
            argsort(x.view(-1))

    with pytest.raises(ferrule.KernelError, match=r"use .view\(1, -1\)"):
        Flat()(np.zeros(3, np.float32))
