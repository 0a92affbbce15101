"""`ferrule check` on plugins with in-place and variadic inputs."""

import numpy as np
import pytest
from conformance.judging import checked_place, first_failure, judge
from stateful_networks import Advance, Total

import ferrule
from ferrule import lang as T
from ferrule.conformance.cases import generate
from ferrule.conformance.checks import Place
from ferrule.runtime.devices import Device

flawed = ferrule.plugin(namespace="flawed")


@flawed
class ClearsTheLastRow:
    cache = ferrule.Input("float32", ndim=2, inplace=True)
    row = ferrule.Input("float32", ndim=1)

    def outputs(self, cache, row):
        ferrule.require(cache.shape[0] > 0, "the cache is empty")
        ferrule.require(cache.shape[1] == row.size, "the row does not fit")
        return cache

    def reference(self, cache, row):
        cache[0] += row
        return cache

    def enqueue(self, cache, row):
        for i in T.parallel(row.size):
            if cache.shape[0] > 1:
                cache[cache.shape[0] - 1, i] = 0
            cache[0, i] += row[i]


class Scaled:
    parts = ferrule.Input("float32", ndim=1)
    scales: ferrule.Array[np.float32]

    def outputs(self, *parts):
        ferrule.require(self.scales.size == len(parts), "each part needs a scale")
        for part in parts:
            ferrule.require(part.size > 0, "a part is empty")
        return ferrule.TensorSpec((len(parts),))

    @staticmethod
    def examples(rng):
        yield {"scales": np.float32([2, 3])}, tuple(rng.standard_normal((2, 6), np.float32))

    def reference(self, *parts):
        return np.float32([part[-1] for part in parts]) * self.scales


@flawed
class HasRoomForEightParts(Scaled):
    def enqueue(self, *parts, y):
        for i in T.parallel(y.size):
            part = parts[i % 8]
            y[i] = part[part.size - 1] * self.scales[i]


@flawed
class TakesAllPartsForOneSize(Scaled):
    def enqueue(self, *parts, y):
        for i in T.parallel(y.size):
            part = parts[i]
            y[i] = part[T.min(parts[0].size, part.size) - 1] * self.scales[i]


@pytest.mark.parametrize(
    ("creator", "words"),
    [
        (ClearsTheLastRow, "cache[5, 1] is 0.0, not"),
        (HasRoomForEightParts, "parts[31] float32[6]"),
        (TakesAllPartsForOneSize, "parts[0] float32[1], parts[1] float32[6]"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_flawed_plugin_fails(creator, words):
    failure = first_failure(judge(creator, Place("cpu", creator, Device("cpu"))))
    assert failure.startswith("reference")
    assert words in failure


@pytest.mark.parametrize("creator", [Advance, Total], ids=lambda creator: creator.name)
def test_a_sound_plugin_passes(creator, device):
    place = checked_place(creator) if device == "cpu" else Place(device, creator, Device(device))
    for result in judge(creator, place):
        assert {verdict.status for verdict in result.verdicts.values()} == {"passed"}
        assert {"reference", "outputs", "clone"} <= result.verdicts.keys()


def test_the_number_of_parts_varies_or_the_report_says_so():
    cases = generate(Total, Total)
    assert {len(case.inputs) for case in cases} == {1, 2, 3, 5, 32}
    pairs = [case for case in cases if len(case.inputs) == 2]
    assert "the number of parts is always 2" in judge(Total, cases=pairs)[0].not_varied
