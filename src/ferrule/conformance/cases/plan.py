"""The list of cases for a plugin."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ferrule.conformance.cases import counts, fields, seeds, shapes, values, variants
from ferrule.conformance.cases.case import Array, Case, Subject
from ferrule.conformance.cases.seeds import CannotCheck, Profile
from ferrule.plugins.calling.access import native_library
from ferrule.plugins.calling.library import Creator

_MIXED_CASES = 24
_SMALL = 4096  # Elements. Such cases go first, so that a failure is shown on one of them.
_MOST_MIXED_ELEMENTS = 1 << 14
_MOST_RAGGED_INPUTS = 8  # Finding the axes that are tied takes long among more.


def generate(
    creator: Creator,
    source: Creator | None,
    fixed_fields: Mapping[str, Any] | None = None,
    profile: Profile | None = None,
    given: Mapping[str, Array] | None = None,
) -> list[Case]:
    """`source` has the class with the examples and the reference, if that is at hand."""
    subject, profile = Subject(creator, source, fixed_fields or {}), profile or {}
    first = seeds.from_inputs(subject, given or {}) or seeds.from_examples(subject)
    subject.has_examples = bool(first)
    # Another vendor's plugin does not say what it accepts, and may crash on a guess.
    is_foreign = native_library(creator).build_info.get("is_foreign")
    if is_foreign and not first:
        raise CannotCheck("it does not describe its inputs. Pass --input input0=FILE and so on")
    first = first or [seeds.guess(subject, profile)]
    cases = [*first, *shapes.profile_ends(subject, first, profile)]
    accepted = list(filter(subject.accepts, first))  # Running the others reports the refusal.
    if is_foreign or not accepted:
        return cases
    others = list(_variations(subject, accepted))
    long = (case for case in others if case.parent and case.old_fields is None and not case.steps)
    others += [thinned for case in long for thinned in values.sparse(subject, case)]
    return cases + sorted(others, key=lambda case: case.size > _SMALL)


def _variations(subject: Subject, first: Sequence[Case]) -> Iterator[Case]:
    creator = subject.creator
    for seed in first:
        yield from shapes.other_extents(subject, seed, shapes.EXTENTS)
    others = list(variants.other_variants(subject, first))
    yield from others
    # Each variant is code of its own, with its own loops, vector widths and arithmetic.
    leaders = {seed.variant(creator): seed for seed in reversed((*first, *others))}
    roomy = []
    for seed in (*first, *others):
        ragged = shapes.ragged(subject, seed, 3 if seed in first else 2)
        yield from ragged
        roomy.append(ragged[0] if ragged else seed)
        if seed in others:
            yield from shapes.other_extents(subject, seed, (1, 64, 1031))
        if leaders[seed.variant(creator)] is seed:
            yield from values.other_values(subject, roomy[-1])
        yield from shapes.other_shape_inputs(subject, seed)
    for case in counts.other_counts(subject, first):
        yield case
        if len(case.inputs) <= _MOST_RAGGED_INPUTS:
            yield from shapes.ragged(subject, case, 2)
    ranks = list(shapes.other_ranks(subject, (*first, *others)))
    yield from ranks
    with_fields = list(fields.other_fields(subject, roomy))
    yield from with_fields
    yield from fields.wide_integers(subject, first)
    pool = [case for case in (*roomy, *ranks, *first) if case.size <= _MOST_MIXED_ELEMENTS]
    for index in range(_MIXED_CASES * bool(pool)):
        base = pool[index % len(pool)]
        if (mixed := fields.mixed_fields(subject, base)) is not base:
            with_fields.append(mixed)
            yield mixed
    # A field may matter only for some values, or only past one block.
    for case in with_fields:
        if not case.is_doubtful:
            yield from values.one_other_style(subject, case)
    for case in _switched(subject, with_fields, first):
        yield from shapes.other_extents(subject, case, (1, 1031))
    yield from shapes.rarer_extents(subject, first[0])


def _switched(subject: Subject, cases: Sequence[Case], first: Sequence[Case]) -> Iterator[Case]:
    """A case for each string or boolean that no seed has, as it may choose a kernel."""
    switches = [
        info.name
        for info in subject.creator.fields
        if info.dtype in ("text", "bool") and info.kind == "scalar"
    ]

    def settings(case: Case) -> set[tuple[str, object]]:
        return {(name, case.all_fields(subject.creator)[name]) for name in switches}

    seen = set().union(*map(settings, first))
    for case in cases:
        if not settings(case) <= seen:
            seen |= settings(case)
            yield case
