import numpy as np
import pytest
from arrays import assert_identical
from backends import every_backend

import ferrule
from ferrule import TensorSpec
from ferrule.primitives import select_values


@ferrule.plugin(namespace="compaction_tests")
class Negatives:
    """Where the negative elements are, for two widths of element."""

    narrow = ferrule.Input("int8")
    wide = ferrule.Input("int64")

    def outputs(self, narrow, wide):
        return TensorSpec((2, narrow.size), "int32"), TensorSpec((2,), "int32")

    def enqueue(self, narrow, wide, places, counts):
        for row, x in enumerate((narrow, wide)):

            def emit(position, index, row=row):
                places[row, position] = index

            def pad(position, row=row):
                places[row, position] = -1

            found = select_values(x, lambda value: value < 0, counts[row:][:1], capacity=x.size)
            found.for_each(emit, pad=pad)


@every_backend
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "shifted"])
def test_wide_loads_keep_the_order(backend, start):
    x = np.random.default_rng(0).integers(-5, 9, 9300)[start:]
    expected = np.flatnonzero(x < 0).astype(np.int32)
    places, counts = backend.run_checked(Negatives, x.astype(np.int8), x)
    for row, count in zip(places, counts, strict=True):
        assert_identical(row[:count], expected)
        assert (row[count:] == -1).all()


@ferrule.plugin(namespace="compaction_tests")
class FalsePlaces:
    x = ferrule.Input("bool")

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.size)
        return TensorSpec((count,), "int64"), count

    def enqueue(self, x, places, count):
        def emit(position, index):
            places[position] = index

        select_values(x, lambda value: not value, count).for_each(emit)


@every_backend
def test_booleans_come_with_wide_loads_too(backend):
    x = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), 2100)
    places, _ = backend.run(backend.creator(FalsePlaces)(), x.view(bool))
    assert_identical(places, np.flatnonzero(x == 0))


@ferrule.plugin(namespace="compaction_tests")
class PlacesAndValues:
    x = ferrule.Input("int32", ndim=1)

    def outputs(self, x):
        return TensorSpec((2, x.size), "int32"), TensorSpec((), "int32")

    def enqueue(self, x, rows, count):
        def emit_place(position, index):
            rows[0, position] = index

        def emit_value(position, index):
            rows[1, position] = x[index]

        found = select_values(x, lambda value: value > 0, count)
        found.for_each([(emit_place, lambda: 0), (emit_value, lambda: x.size)])


@every_backend
def test_each_row_of_results_can_start_at_any_alignment(backend):
    x = np.random.default_rng(0).integers(-2, 9, 3001, np.int32)
    rows, count = backend.run(backend.creator(PlacesAndValues)(), x)
    assert_identical(rows[:, :count], np.int32([np.flatnonzero(x > 0), x[x > 0]]))
