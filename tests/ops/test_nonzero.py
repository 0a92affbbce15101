from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from arrays import to_device, to_numpy
from backends import every_backend
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_support import run

import ferrule
from ferrule import lang as T
from ferrule.ir.types import SCALARS
from ferrule.ops import NonZeroPlugin, nonzero, nonzero_padded
from ferrule.ops._nonzero import _Divisor
from ferrule.runtime.tensor import numpy_dtype

DATA = Path(__file__).parents[1] / "data"


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


@every_backend
def test_nvidias_sample(backend):
    image = np.loadtxt(DATA / "nonzero-17x16.csv", np.float32, delimiter=",")
    expected = np.loadtxt(DATA / "nonzero-17x16.expected.csv", np.int32, delimiter=",")
    indices, count = backend.run(backend.creator(NonZeroPlugin)(), image)
    assert_same(indices, expected)
    assert_same(count, np.int32(len(expected)))


@every_backend
@settings(max_examples=40)
@given(
    shape=st.lists(st.integers(0, 4), max_size=8),
    density=st.sampled_from([0, 0.1, 0.7, 1]),
    row_order=st.booleans(),
    capacity=st.sampled_from([-1, -1, 0, 3, 300]),
)
def test_any_shape_matches_numpy(backend, shape, density, row_order, capacity):
    x = np.asarray(np.random.default_rng(0).random(shape) < density, np.float32)
    found = np.argwhere(x).astype(np.int32)
    expected = np.full((len(found) if capacity < 0 else capacity, x.ndim), -7, np.int32)
    expected[: len(found)] = found[: len(expected)]
    plugin = backend.creator(NonZeroPlugin)(rowOrder=row_order, capacity=capacity, fill=-7)
    for indices, count in (*backend.run_each_tactic(plugin, x), plugin.reference(x)):
        assert_same(indices, expected if row_order else expected.T)
        assert count == len(found)


@every_backend
@pytest.mark.parametrize(
    "shape", [(8191,), (8192,), (8193,), (71, 301), (3, 5, 7001), (2, 3, 4, 5, 2, 3, 4, 9)]
)
def test_order_holds_across_tiles(backend, shape):
    x = np.float32(np.random.default_rng(1).random(shape) < 0.3)
    for indices, _ in backend.run_each_tactic(backend.creator(NonZeroPlugin)(rowOrder=0), x):
        assert_same(indices, np.int32(np.nonzero(x)))


@every_backend
@pytest.mark.parametrize(("size", "capacity"), [(1025, 2000), (4096, 700), (4097, 700), (9, 4097)])
def test_a_capacity_either_side_of_one_block(backend, size, capacity):
    x = np.float32(np.random.default_rng(1).random(size) < 0.3)
    found = np.flatnonzero(x).tolist()
    indices, count = backend.run(backend.creator(NonZeroPlugin)(capacity=capacity), x)
    assert (indices.ravel().tolist(), count) == ((found + [-1] * capacity)[:capacity], len(found))


@pytest.mark.parametrize("start", [0, 1])
def test_any_true_byte_counts_at_any_alignment(device, start):
    x = np.random.default_rng(1).choice(np.uint8([0, 0, 0, 1, 2, 255]), 9000)
    indices = nonzero(to_device(x.view(bool), device)[start:])
    assert to_numpy(indices).ravel().tolist() == np.flatnonzero(x[start:]).tolist()


def test_large_input(device):
    x = np.random.default_rng(2).random((9001, 8191), np.float32) < 0.003
    assert_same(to_numpy(nonzero(to_device(x, device))), np.argwhere(x))


@every_backend
def test_sparse_and_dense_stretches_of_a_long_input(backend):
    block, rng = 3 * 8192, np.random.default_rng(2)  # What a GPU's block takes at this size.
    x = np.zeros(2048 * block + 5, np.uint8)
    for number, hits in enumerate((1, 300, 8192, 8193, 20000, block)):
        x[number * block + rng.permutation(block)[:hits]] = 1
    x[-1] = 1
    indices, _ = backend.run(backend.creator(NonZeroPlugin)(), x)
    assert_same(indices, np.int32(np.argwhere(x)))


@pytest.mark.parametrize("dtype", SCALARS)
def test_every_type(device, dtype):
    mask = np.random.default_rng(3).random((3, 1000)) < 0.5
    x = to_device(mask.astype(numpy_dtype(dtype)), device)
    assert_same(to_numpy(nonzero(x, row_order=False)), np.array(np.nonzero(mask)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_negative_zero_is_zero_but_nan_and_subnormals_are_not(device, dtype):
    x = np.array([-0.0] * 100 + [1.0, np.nan, ml_dtypes.finfo(dtype).smallest_subnormal], dtype)
    assert to_numpy(nonzero(to_device(x, device))).tolist() == [[100], [101], [102]]


def test_rows_and_columns_are_exact_up_to_two_to_the_32():
    @T.prim_func
    def split(pairs: T.Buffer(("n", 2), "uint32"), results: T.Buffer(("n", 2), "uint32")):
        for i in T.parallel(pairs.shape[0]):
            results[i, 0], results[i, 1] = _Divisor(pairs[i, 1]).divmod(pairs[i, 0])

    top = 2**32 - 1
    widths = [1, 2, 3, 7, 641, 4096, 65535, 65537, 2**31 - 1, 2**31, 2**31 + 1, top]
    pairs = [
        (index, width)
        for width in widths
        for index in (0, width - 1, width, top // width * width - 1, top // width * width, top)
    ]
    _, results = run(split, "cpu", np.uint32(pairs), np.zeros((len(pairs), 2), np.uint32))
    assert results.tolist() == [list(divmod(*pair)) for pair in pairs]


def test_rank_zero(device):
    shapes = [
        tuple(nonzero(to_device(np.float32(value), device), row_order=False).shape)
        for value in (3, 0)
    ]
    assert shapes == [(0, 1), (0, 0)]


def test_more_than_two_to_the_31_elements(device):
    import torch

    size = 2**31 + 8
    # Untouched pages of a NumPy array take no memory.
    x = (
        np.zeros(size, np.uint8)
        if device == "cpu"
        else torch.zeros(size, dtype=torch.uint8, device=device)
    )
    x[0] = x[-1] = 1
    assert nonzero(x).tolist() == [[0], [2147483655]]
    with pytest.raises(ferrule.ArgumentError, match="int32, but may reach 2147483656"):
        nonzero(x, index_dtype="int32")


@pytest.mark.gpu
def test_only_a_fixed_capacity_can_be_captured():
    import torch

    x, graph = torch.tensor([0.0, 1, 0, 0], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        indices, count = nonzero_padded(x, 4)
        with pytest.raises(ferrule.ArgumentError, match="fixed capacity"):
            nonzero(x)
    x.copy_(torch.tensor([1.0, 0, 1, 1]))
    graph.replay()
    assert (indices.ravel().tolist(), count.item()) == ([0, 2, 3, -1], 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nonzero(x, index_dtype="int8"), "one of 'int32', 'int64', not 'int8'"),
        (lambda x: nonzero(x, row_order=2), "bool, which cannot hold 2"),
        (lambda x: nonzero(x.T), "must be contiguous"),
        (lambda x: nonzero(x.tolist()), "must be a tensor"),
        (lambda x: nonzero(x.reshape((1,) * 8 + (6,))), "9 axes, and the most is 8"),
        (lambda x: nonzero_padded(x, -1), "from 0 up"),
        (lambda x: nonzero_padded(x, 1, fill=2**31, index_dtype="int32"), "does not fit int32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ferrule.FerruleError, match=message):
        call(np.ones((2, 3), np.float32))
