import numpy as np
import pytest
from sample_plugins import Lookup, RowSums, TwoSides

import ferrule
from ferrule import lang as T

X = np.arange(-3, 5, dtype=np.float32)


def checked(creator, arch="sm_90a"):
    return ferrule.emulated(creator, arch, check=True)


def test_sound_plugins_give_their_results():
    rows = checked(RowSums)()
    assert rows.tactics(X.reshape(2, 4), device="cpu") == (0, 7, 9)
    for tactic in (0, 7, 9):
        assert rows(X.reshape(2, 4), tactic=tactic).tolist() == [-6, 10]
    assert checked(Lookup, "cpu")(table=X)(np.int32([0, 7])).tolist() == [9, 16]
    values, _, pairs, _ = checked(TwoSides)(limit=2.0)(X)
    assert (values.tolist(), pairs.tolist()) == ([-3], [[6, 0], [7, 1]])


@ferrule.plugin(namespace="checker_tests")
class Careless:
    """Copies x through prepared data and workspace, with the mistake that a field names."""

    mistake: str = ""
    ones: ferrule.Array[np.float32]

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.size)
        return ferrule.TensorSpec((count,)), count

    @ferrule.prepare
    def factors(self):
        factors = ferrule.workspace((self.ones.size,))
        for i in T.parallel(self.ones.size + (self.mistake == "prepare")):
            factors[i] = self.ones[i]
        return factors

    def enqueue(self, x, y, count):
        size, source, factors = x.size, x.view(-1), self.factors
        staged, adds = ferrule.workspace((size,)), self.mistake == "output"
        for i in T.parallel(size - (self.mistake == "workspace")):
            staged[i] = source[i] * factors[i]
            count[()] = size
        for i in T.parallel(size):
            y[i] = staged[i] + (y[i] if adds else 0.0)


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("prepare", r"out of bounds: .* reads ones\[8\]"),
        ("workspace", r"uninitialised read: .* reads staged\[7\]"),
        ("output", r"uninitialised read: thread 0 of block 0 reads y\[0\]"),
    ],
)
def test_a_mistake_is_found_in_each_kind_of_memory(mistake, report):
    sound = checked(Careless)(ones=np.ones(8))
    np.testing.assert_array_equal(sound(X)[0], X)
    with pytest.raises(ferrule.ExecutionError, match=report):
        sound.clone(mistake=mistake)(X)
