"""Other numbers of variadic inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ferrule.conformance.cases import values
from ferrule.conformance.cases.case import MOST_ELEMENTS, Case, Subject
from ferrule.runtime.abi import MAX_TENSORS

# One, a pair, one left over from pairs, and one left over from fours.
_COUNTS = (1, 2, 3, 5)


def other_counts(subject: Subject, seeds: Sequence[Case]) -> Iterator[Case]:
    """Each count that no seed has, up to the most that a call can take."""
    infos = subject.creator.inputs
    if not infos or not infos[-1].variadic:
        return
    first = len(infos) - 1
    seen = {len(seed.inputs) - first for seed in seeds}
    for count in dict.fromkeys((*_COUNTS, MAX_TENSORS - first)):
        if count not in seen:
            tries = (case for seed in seeds for case in _with_count(subject, seed, first, count))
            yield from subject.first_accepted(x for x in tries if x.size <= MOST_ELEMENTS)


def _with_count(subject: Subject, seed: Case, first: int, count: int) -> Iterator[Case]:
    """A field may have an entry for each part, so it is also tried with the new count of them."""
    parts = [x for x in seed.inputs[first:] if x is not None]
    added = (values.drawn(subject, x, x.shape) for x in (parts * count)[len(parts) : count])
    inputs = (*seed.inputs[: first + count], *added)
    fields = seed.all_fields(subject.creator)
    resized = {
        info.name: np.resize(fields[info.name], count)
        for info in subject.creator.fields
        if info.kind != "scalar" and np.size(fields[info.name]) == len(parts)
        if info.name not in subject.fixed_fields
    }
    tries = [Case(seed.fields, inputs)] + [Case({**seed.fields, **resized}, inputs)] * bool(resized)
    yield from sorted(tries, key=lambda case: subject.answer(case) is None)
