"""Other extents and ranks, and other values of shape inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ferrule.conformance.cases import values
from ferrule.conformance.cases.case import MOST_ELEMENTS, Case, Shape, Subject
from ferrule.conformance.cases.seeds import Profile, entry_for, with_named_parts
from ferrule.errors import FerruleError
from ferrule.ir.types import MAX_RANK, SCALARS

# Empty, one, either side of a warp, and more than the largest block.
EXTENTS = (0, 1, 31, 64, 1031)
_MORE_EXTENTS = (3, 257, 1024)
# Past four elements for each thread of the largest block, and past 16 bits and a grid's y axis.
_LONG_EXTENTS = (1031, 4133, 66_013)
# For all dimensions at once: unequal, and ragged in any tile.
_RAGGED = ((37, 67, 5, 3, 7), (133, 35, 3, 5, 2), (5, 3, 35, 19, 2))
_MOST_RAGGED_ELEMENTS = 1 << 15
_MOST_TIED_AXES = 3
_MOST_SUBSETS = 2000


class Dimension(NamedTuple):
    """Things that have one extent, and change together."""

    extent: int
    axes: tuple[tuple[int, int], ...]  # An input, and one of its axes.
    fields: tuple[str, ...] = ()  # Integers that equal the extent, and arrays of that length.


def dimensions(subject: Subject, seed: Case) -> list[Dimension]:
    """The smallest sets of axes that can change together, and then all the axes that are equal."""
    by_extent: dict[int, list[tuple[int, int]]] = {}
    infos = seed.infos(subject.creator)
    for index, (info, x) in enumerate(zip(infos, seed.inputs, strict=False)):
        for axis, extent in enumerate(() if x is None or info.shape_length else x.shape):
            by_extent.setdefault(extent, []).append((index, axis))
    smallest, whole = [], []
    for extent, axes in by_extent.items():
        sizes = range(1, _MOST_TIED_AXES + 1)
        every = itertools.chain(*(itertools.combinations(axes, size) for size in sizes))
        # One axis of all the parts may be tied, however many they are.
        numbers = dict.fromkeys(axis for index, axis in axes if infos[index].variadic)
        columns = (tuple(each for each in axes if each[1] == number) for number in numbers)
        subsets = [*itertools.islice(every, _MOST_SUBSETS), *columns, tuple(axes)]
        taken: set[tuple[int, int]] = set()
        for fields in dict.fromkeys(((), _fields_of_extent(subject, seed, extent))):
            for subset in subsets:
                dimension = Dimension(extent, subset, fields)
                if taken.isdisjoint(subset) and _fits(subject, seed, dimension):
                    taken.update(subset)
                    smallest.append(dimension)
        whole.append(Dimension(extent, tuple(axes)))
    return list(dict.fromkeys(smallest + whole))


def _fields_of_extent(subject: Subject, seed: Case, extent: int) -> tuple[str, ...]:
    fields, found = seed.all_fields(subject.creator), []
    for info in subject.creator.fields:
        if info.dtype == "text" or info.choices or info.name in subject.fixed_fields:
            continue
        dtype, value = SCALARS[info.dtype], fields[info.name]
        # An array of integers may be a permutation or hold offsets, which drawing would spoil.
        is_weights = info.kind != "scalar" and dtype.is_float and np.size(value) == extent > 0
        if is_weights or (info.kind == "scalar" and dtype.is_integer and value == extent):
            found.append(info.name)
    return tuple(found)


def _shapes(seed: Case, extents: Mapping[Dimension, int]) -> tuple[Shape | None, ...]:
    new = {axis: extent for dimension, extent in extents.items() for axis in dimension.axes}
    return tuple(
        None if x is None else tuple(new.get((index, axis), n) for axis, n in enumerate(x.shape))
        for index, x in enumerate(seed.inputs)
    )


def _fields(subject: Subject, seed: Case, extents: Mapping[Dimension, int]) -> Mapping[str, Any]:
    changed: dict[str, Any] = {}
    for dimension, extent in extents.items():
        for name in dimension.fields:
            old = np.asarray(seed.all_fields(subject.creator)[name])
            new = subject.rng.choice(old.ravel(), extent)
            is_sorted = np.array_equal(np.sort(old, axis=None), old.ravel())
            changed[name] = extent if old.ndim == 0 else np.sort(new) if is_sorted else new
    return {**seed.fields, **changed} if changed else seed.fields


def _fits(subject: Subject, seed: Case, dimension: Dimension) -> bool:
    extents = {dimension: 2 * dimension.extent or 2}
    pairs = zip(seed.inputs, _shapes(seed, extents), strict=True)
    try:
        plugin = subject.creator.create(_fields(subject, seed, extents))
        plugin.infer(*(x if x is None or x.shape == s else (x.dtype, s) for x, s in pairs))
    except FerruleError:
        return False
    return True


def _reshaped(subject: Subject, seed: Case, shapes: Sequence[Shape | None]) -> Case:
    inputs = tuple(
        old if old is None or shape is None else values.like(subject, old, shape)
        for old, shape in zip(seed.inputs, shapes, strict=True)
    )
    return Case(seed.fields, inputs, old_fields=seed.old_fields, parent=seed)


def _resized(
    subject: Subject, seed: Case, extents: Mapping[Dimension, int], most: int = MOST_ELEMENTS
) -> Case | None:
    shapes = _shapes(seed, extents)
    if sum(math.prod(shape) for shape in shapes if shape is not None) > most:
        return None
    case, fields = _reshaped(subject, seed, shapes), _fields(subject, seed, extents)
    if fields is not seed.fields:
        case = replace(case, fields=fields, parent=None)
    return case if subject.accepts(case) else None


def _at(ends: Sequence[Sequence[int]] | None, point: int) -> Shape | None:
    return None if ends is None else tuple(ends[point])


def profile_ends(subject: Subject, seeds: Sequence[Case], profile: Profile) -> Iterator[Case]:
    seeds = [with_named_parts(subject, seed, profile) for seed in seeds]
    ranges = [[entry_for(info, profile) for info in seed.infos(subject.creator)] for seed in seeds]
    for point in range(3 * any(map(any, ranges))):
        cases = [
            _reshaped(subject, seed, [_at(x, point) for x in wanted[: len(seed.inputs)]])
            for seed, wanted in zip(seeds, ranges, strict=True)
        ]
        # If none fits, running the first reports the refusal.
        yield replace((subject.first_accepted(cases) or cases)[0], is_wanted=True)


def other_extents(subject: Subject, seed: Case, extents: Sequence[int]) -> Iterator[Case]:
    """One dimension at a time."""
    seen = {_shapes(seed, {})}
    for dimension, extent in itertools.product(dimensions(subject, seed), extents):
        shapes = _shapes(seed, {dimension: extent})
        if shapes not in seen and (case := _resized(subject, seed, {dimension: extent})):
            seen.add(shapes)
            yield case


def rarer_extents(subject: Subject, seed: Case) -> Iterator[Case]:
    """Whole blocks, multiples of the seed's own extents, broadcasts, and very long axes."""
    yield from other_extents(subject, seed, _MORE_EXTENTS)
    free = _independent(dimensions(subject, seed))
    for dimension in free:
        if not _resized(subject, seed, {dimension: 31}):
            multiples = (_resized(subject, seed, {dimension: n * dimension.extent}) for n in (2, 5))
            yield from filter(None, multiples)
        for axis in dimension.axes if len(dimension.axes) > 1 else ():
            yield from filter(None, [_resized(subject, seed, {Dimension(0, (axis,)): 1})])
        yield from _long(subject, seed, dimension, [d for d in free if d is not dimension])


def _long(
    subject: Subject, seed: Case, dimension: Dimension, others: Sequence[Dimension]
) -> Iterator[Case]:
    short: dict[Dimension, int] = {}
    # Not 2 or 3: among so many short rows, one would be too nearly constant for E[x²] - E[x]².
    for other in others:
        if _resized(subject, seed, {**short, other: 1}):
            short[other] = 1
    steps: list[Case] = []
    for extent in _LONG_EXTENTS:
        aligned = extent + -extent % max(dimension.extent, 1)
        tries = (_resized(subject, seed, {**short, dimension: n}) for n in (extent, aligned))
        if (case := next(filter(None, tries), None)) is None:
            return
        steps.append(replace(case, steps=tuple(steps)))
        yield steps[-1]


def _independent(found: Sequence[Dimension]) -> list[Dimension]:
    chosen: list[Dimension] = []
    for dimension in found:
        if all(set(dimension.axes).isdisjoint(other.axes) for other in chosen):
            chosen.append(dimension)
    return chosen


def ragged(subject: Subject, seed: Case, count: int = len(_RAGGED)) -> list[Case]:
    """As many dimensions at once as the plugin lets change."""
    free, cases = _independent(dimensions(subject, seed)), {}
    for wanted in _RAGGED[:count]:
        extents: dict[Dimension, int] = {}
        found = None
        for dimension in free:
            extent = wanted[len(extents) % len(wanted)]
            more = {**extents, dimension: extent if len(free) > 1 else extent * 9}
            if case := _resized(subject, seed, more, _MOST_RAGGED_ELEMENTS):
                extents, found = more, case
        if found:
            cases[_shapes(seed, extents)] = found
    return list(cases.values())


def other_ranks(subject: Subject, seeds: Sequence[Case]) -> Iterator[Case]:
    """For each input, each rank that no seed has, by adding or dropping axes near the front."""
    infos = max((seed.infos(subject.creator) for seed in seeds), key=len)
    free = [i for i, info in enumerate(infos) if info.ndim is None and not info.shape_length]
    seen = {(i, x.ndim) for seed in seeds for i, x in enumerate(seed.inputs) if x is not None}
    for index, rank in itertools.product(free, (*range(6), MAX_RANK)):
        if (index, rank) not in seen:
            tries = (c for seed in seeds for c in _with_rank(subject, seed, free, index, rank))
            for case in subject.first_accepted(tries):
                seen.update((i, x.ndim) for i, x in enumerate(case.inputs) if x is not None)
                yield replace(case, parent=None)


def _with_rank(
    subject: Subject, seed: Case, free: Sequence[int], index: int, rank: int
) -> Iterator[Case]:
    if (own := seed.input(index)) is None:
        return
    shapes = [None if x is None else x.shape for x in seed.inputs]
    ranks = {i: x.ndim for i in free if (x := seed.input(i)) is not None}
    # An extent that no other axis has, so that nothing broadcasts by accident.
    novel = next(n for n in itertools.count(2) if all(n not in x.shape for x in seed.tensors))
    added = (novel, 3, 2, 1, 2, 1, 1, 2)[: max(rank - own.ndim, 0)]
    dropped = max(own.ndim - rank, 0)
    groups = (tuple(i for i in ranks if ranks[i] == own.ndim), tuple(ranks), (index,))
    for group, at in itertools.product(dict.fromkeys(groups), (0, 1, 2)):
        new = [
            (*shape[:at], *added, *shape[at + dropped :])
            if shape is not None and i in group
            else shape
            for i, shape in enumerate(shapes)
        ]
        present = [shape for shape in new if shape is not None]
        is_small = sum(map(math.prod, present)) <= MOST_ELEMENTS
        if len(new[index] or ()) == rank and is_small and max(map(len, present)) <= MAX_RANK:
            yield _reshaped(subject, seed, new)


def other_shape_inputs(subject: Subject, seed: Case) -> Iterator[Case]:
    """Each number in turn, and each with every other in ways that keep their product."""
    for index, (info, x) in enumerate(zip(subject.creator.inputs, seed.inputs, strict=False)):
        if x is None or not info.shape_length:
            continue
        old = x.ravel().tolist()
        options = [old[::-1], [math.prod(old), *[1] * (len(old) - 1)]]
        for i, n in enumerate(old):
            others = (1, n - 1, n + 1, 2 * n, 5 * n + 7) if n > 0 else (1, 3, 37)
            options += [[*old[:i], other, *old[i + 1 :]] for other in others if other]
        for option in dict.fromkeys(tuple(option) for option in options if option != old):
            new = np.array(option).astype(x.dtype).reshape(x.shape)
            inputs = (*seed.inputs[:index], new, *seed.inputs[index + 1 :])
            yield from subject.first_accepted([Case(seed.fields, inputs)])
