"""A slow plugin gets the most telling cases that there is time for."""

import math

import pytest
from conformance import wrong_plugins
from conformance.judging import judge

import ferrule
from ferrule.conformance import budget
from ferrule.conformance.cases import generate

ATTENTION = ferrule.ops.AttentionPlugin


@pytest.fixture(scope="module")
def cases():
    return generate(ATTENTION, ATTENTION)


def spend(monkeypatch, cases, seconds, tile_seconds):
    """On a pretended clock, with a cost for each pair of tiles as attention has."""
    clock, turns = [0.0], []
    for name in ("process_time", "perf_counter"):
        monkeypatch.setattr(budget.time, name, lambda: clock[0])
    dealer = budget.Budget(ATTENTION, cases, seconds, 0)
    for case, with_repeats in dealer.turns():
        (batch, heads, queries, _), keys = case.inputs[0].shape, case.inputs[1].shape[2]
        cost = tile_seconds * batch * heads * math.ceil(queries / 128) * math.ceil(keys / 128)
        dealer.note(case, cost)
        clock[0] += cost * (3 if with_repeats and case.is_repeated else 1)
        turns.append((case, with_repeats))
    monkeypatch.undo()
    return dealer, turns, clock[0]


def test_a_quick_plugin_gets_every_case_in_order(monkeypatch, cases):
    dealer, turns, _ = spend(monkeypatch, cases, 40, 1e-6)
    assert turns == [(case, True) for case in cases]
    assert dealer.left_out == dealer.hurried == []


def test_a_slow_plugin_keeps_to_its_time_and_gets_cases_of_every_kind(monkeypatch, cases):
    dealer, turns, spent = spend(monkeypatch, cases, 7, 0.025)
    ran = {case for case, _ in turns}
    assert 6 < spent < 8
    assert set(dealer.left_out) == set(cases) - ran != set()
    assert ran >= {case for case in cases if case.is_wanted}
    assert all(any(case.inputs[0].shape[axis] == 0 for case in ran) for axis in range(3))
    for trait in (lambda case: case.variant(ATTENTION), lambda case: case.style):
        assert set(map(trait, ran)) == set(map(trait, cases))
    assert {case.inputs[1].shape[2] for case in ran} >= {0, 1, 31, 64, 1031}


def test_the_report_says_what_there_was_no_time_for():
    (result,) = judge(wrong_plugins.CutsAFieldTo32Bits, seconds=0)
    assert result.cases == 1
    assert f"{len(result.left_out)} cases were left out, such as x int64[0, 6]" in result.notes[0]
    assert "offset is always 7" in result.not_varied
