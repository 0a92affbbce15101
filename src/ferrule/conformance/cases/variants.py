"""Other types, optional inputs and compile-time values, which select other code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ferrule.conformance.cases import values
from ferrule.conformance.cases.case import Array, Case, Subject

# Each is compiled for every place, so only so many combinations are tried.
_MOST_COMBINATIONS = 16
_MOST_COMBINATIONS_LISTED = 4096


def other_variants(subject: Subject, seeds: Sequence[Case]) -> Iterator[Case]:
    """Each option that no seed has, one at a time, and then combinations of them."""
    creator = subject.creator
    options = _options(subject)
    seen = {seed.variant(creator) for seed in seeds}

    def attempt(changes: dict[int, object]) -> Iterator[Case]:
        tries = (case for seed in seeds for case in _changed(subject, seed, changes))
        for case in subject.first_accepted(c for c in tries if c.variant(creator) not in seen):
            seen.add(case.variant(creator))
            yield case

    for position, choices in options.items():
        for choice in choices:
            if not any(_has(variant[position], choice) for variant in seen):
                yield from attempt({position: choice})
    if math.prod(map(len, options.values())) <= _MOST_COMBINATIONS_LISTED:
        listed = list(itertools.product(*options.values()))
        combinations = [listed[i] for i in subject.rng.permutation(len(listed))[:256]]
    else:
        combinations = [
            tuple(choices[subject.rng.integers(len(choices))] for choices in options.values())
            for _ in range(256)
        ]
    for combination in combinations:
        if len(seen) < _MOST_COMBINATIONS:
            yield from attempt(dict(zip(options, combination, strict=True)))


class _Present:
    """An optional input is there, in the type of the input that it is like."""


def _has(found: object, choice: object) -> bool:
    return found is not None if choice is _Present else found == choice


def _options(subject: Subject) -> dict[int, tuple[object, ...]]:
    """By the positions of `Case.variant`. None leaves an input out."""
    creator = subject.creator
    options: dict[int, tuple[object, ...]] = {
        index: (*(info.dtypes if info.like is None else (_Present,)), *[None] * info.optional)
        for index, info in enumerate(creator.inputs)
    }
    literals = (info for info in creator.fields if info.choices)
    for position, info in enumerate(literals, len(creator.inputs)):
        if info.name not in subject.fixed_fields:
            options[position] = info.choices
    return {position: choices for position, choices in options.items() if choices}


def _changed(subject: Subject, seed: Case, changes: dict[int, object]) -> Iterator[Case]:
    """An input that the seed lacks is tried in the shapes of the others, and in parts of those."""
    infos = subject.creator.inputs
    wanted = [changes.get(i, old) for i, old in enumerate(seed.variant(subject.creator))]
    literals = (info.name for info in subject.creator.fields if info.choices)
    fields = {name: changes[i] for i, name in enumerate(literals, len(infos)) if i in changes}
    shapes = dict.fromkeys(
        shape
        for x in seed.tensors
        for shape in (x.shape, x.shape[-1:], x.shape[:1], x.shape[1:2], x.shape[:-1], (), (1,))
    )

    def candidates(index: int) -> list[Array | None]:
        declared = min(index, len(infos) - 1)  # All the parts of a variadic input have one type.
        info, old = infos[declared], seed.input(index)
        if wanted[declared] is None:
            return [None]
        dtype = str(wanted[declared if info.like is None else info.like])
        if info.shape_length:
            lengths = (x.shape[-info.shape_length :] for x in seed.tensors)
            given = lengths if old is None else [old]
            return [np.array(each, dtype) for each in given]
        if old is not None:
            return [values.converted(subject, old, dtype)]
        return [values.usual(subject.rng, dtype, shape) for shape in shapes]

    positions = range(len(seed.infos(subject.creator)))
    for inputs in itertools.islice(itertools.product(*map(candidates, positions)), 200):
        yield Case({**seed.fields, **fields}, inputs)
