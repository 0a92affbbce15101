"""Chooses the cases to run when a plugin is too slow for all of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ferrule.conformance.cases import Case
from ferrule.ir.types import MAX_RANK
from ferrule.plugins.calling.library import Creator

# Of the time. Until it is spent, cases go in their own order, so a quick plugin always gets the
# same ones. It is also the most that one case may be foreseen to take.
_SHARE = 1 / 4
_LEAST_TACTIC_SHARE = 1 / 8  # Of a place's time, however many tactics it has.
_WORTH_OF_A_REPEAT = 0.1  # What a trait is still worth, each time that a case has had it.
_WORTH_OF_AN_EMPTY_CASE = 10  # It is foreseen to cost far more than it does.
_SUPERLINEAR = 1.7  # Times the cost for each element, at four times the length.


def seconds_for_each(tactics: int, seconds: float) -> float:
    return seconds * max(1 / tactics, _LEAST_TACTIC_SHARE)


class Stopwatch:
    """Neither other processes' load nor the number of our own threads adds to its reading."""

    def __init__(self) -> None:
        self._processor, self._wall = time.process_time(), time.perf_counter()

    @property
    def seconds(self) -> float:
        return min(time.process_time() - self._processor, time.perf_counter() - self._wall)


class Budget:
    """Deals out cases until its time is spent.

    A case that has started is never stopped, so that a hang is still a failure. Its cost is
    foreseen from the cases that have run, as if it grew with every extent that is longer.
    """

    def __init__(self, creator: Creator, cases: Sequence[Case], seconds: float, seed: int) -> None:
        self._cases, self._seconds = cases, seconds
        self._spent = 0.0
        self._measured: dict[Case, float] = {}
        self._log_extents = _log_extents(cases)
        self._foreseen = np.full(len(cases), np.inf)
        self._traits = _table([set(_traits(creator, case)) for case in cases])
        self._worth = np.ones(self._traits.shape[1])
        # So that the tactics of a plugin do not all leave the same cases out.
        self._taste = np.random.default_rng(abs(seed)).uniform(0.5, 1, len(cases))
        self._taste[list(map(_is_empty, cases))] *= _WORTH_OF_AN_EMPTY_CASE
        roots = (x for x in cases if not (x.parent or x.baseline or x.is_doubtful))
        self._leaders = set({x.variant(creator): x for x in reversed(list(roots))}.values())
        self._waiting = dict.fromkeys(range(len(cases)))
        self._hurried: dict[int, None] = {}

    @property
    def left_out(self) -> list[Case]:
        return [self._cases[index] for index in self._waiting]

    @property
    def hurried(self) -> list[Case]:
        """Those that had one run, where more were due."""
        return [self._cases[index] for index in self._hurried if self._cases[index].is_repeated]

    def turns(self) -> Iterator[tuple[Case, bool]]:
        """Each case to run, and whether there is time to repeat it in other conditions."""
        for index, case in enumerate(self._cases):
            has_time = self._spent < self._seconds * _SHARE
            if case.is_wanted or case in self._leaders or (has_time and self._fits(index)):
                yield from self._turn(index, has_time or case in self._leaders)
        while fitting := list(filter(self._fits, self._waiting)):
            value = (self._traits @ self._worth) * self._taste / np.minimum(self._foreseen, 1e9)
            yield from self._turn(max(fitting, key=value.__getitem__), False)
        for index in list(self._hurried):
            if self._cases[index].is_repeated and self._fits(index):
                yield from self._turn(index, True)

    def _turn(self, index: int, with_repeats: bool) -> Iterator[tuple[Case, bool]]:
        self._waiting.pop(index, None)
        self._hurried.pop(index, None)
        self._worth[self._traits[index] > 0] *= _WORTH_OF_A_REPEAT
        case, stopwatch = self._cases[index], Stopwatch()
        yield case, with_repeats
        self._spent += stopwatch.seconds
        if case not in self._measured:  # It was refused.
            return
        if not with_repeats:
            self._hurried[index] = None
        if not _is_empty(case):  # An empty call says nothing of the others.
            longer = np.maximum(self._log_extents - self._log_extents[index], 0)
            growth = np.exp(longer.sum(axis=2).max(axis=1))
            self._foreseen = np.minimum(self._foreseen, self._measured[case] * growth)

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """For compiling, so that the cases do not depend on what is in the cache."""
        stopwatch = Stopwatch()
        try:
            yield
        finally:
            self._spent -= stopwatch.seconds

    def note(self, case: Case, seconds: float) -> None:
        """What one run of the plugin and one of its reference took."""
        self._measured[case] = max(seconds, 1e-6)

    def _fits(self, index: int) -> bool:
        case, room = self._cases[index], min(self._seconds - self._spent, self._seconds * _SHARE)
        if not case.steps:
            return bool(room >= (0 if self._foreseen[index] == np.inf else self._foreseen[index]))
        first, last = case.steps[0], case.steps[-1]
        if first not in self._measured or last not in self._measured:
            return False
        # A plugin or a reference may be quadratic in an extent, as attention is.
        growth = self._measured[last] / self._measured[first] * first.size / max(last.size, 1)
        power = 2 if growth > _SUPERLINEAR else 1
        return room >= self._measured[last] * (case.size / max(last.size, 1)) ** power


def _is_empty(case: Case) -> bool:
    return not all(x.size for x in case.tensors)


def _log_extents(cases: Sequence[Case]) -> np.ndarray:
    """By case, input and axis. Shapes of different ranks are aligned at their ends."""
    extents = np.ones((len(cases), max([1, *(len(case.inputs) for case in cases)]), MAX_RANK))
    for row, case in zip(extents, cases, strict=True):
        for shape, x in zip(row, case.inputs, strict=False):
            if x is not None and x.ndim <= MAX_RANK:
                shape[MAX_RANK - x.ndim :] = x.shape
    return np.log(np.maximum(extents, 1))


def _traits(creator: Creator, case: Case) -> Iterator[Hashable]:
    """What a fault may depend on."""
    variant = case.variant(creator)
    yield variant, case.style
    yield len(case.inputs)
    for index, x in enumerate(case.inputs):
        for axis, extent in enumerate(() if x is None else x.shape):
            yield index, axis, extent
            yield variant, index, axis, extent.bit_length()
    for name, value in case.fields.items():
        yield name, np.ravel(value)[:8].tobytes(), np.size(value)


def _table(rows: Sequence[set[Hashable]]) -> np.ndarray:
    columns = {trait: at for at, trait in enumerate(set[Hashable]().union(*rows))}
    table = np.zeros((len(rows), len(columns)))
    for row, traits in zip(table, rows, strict=True):
        row[[columns[trait] for trait in traits]] = 1
    return table
