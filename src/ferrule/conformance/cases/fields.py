"""Other values of the fields that are read at run time."""

from __future__ import annotations

import inspect
import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ferrule.conformance.cases.case import Case, Subject, are_equal, is_float
from ferrule.errors import FerruleError
from ferrule.ir.types import SCALARS
from ferrule.plugins.authoring.fields import FieldInfo
from ferrule.runtime.tensor import numpy_dtype

_NONSENSE = "\N{SNOWMAN}"
_MOST_TEXTS = 12
_MOST_SEEDS_TRIED = 16
_MOST_LIST_POSITIONS = 8
_STEPS_PAST_32_BITS = (0, 1 << 8, 1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 32)


class _Option(NamedTuple):
    value: Any
    # Of another sign or size, where only the reference can vouch that it makes sense.
    is_far: bool = False
    is_doubtful: bool = False


def other_fields(subject: Subject, seeds: Sequence[Case]) -> Iterator[Case]:
    """One field at a time, on the seed where the reference shows that it matters most surely."""
    seeds = seeds[:_MOST_SEEDS_TRIED]
    answers = [subject.answer(seed) for seed in seeds]
    for info in _variable(subject):
        per_seed = [list(_with_field(subject, seed, info)) for seed in seeds]
        for row in itertools.zip_longest(*per_seed):
            fitting = [
                (c, a) for c, a in zip(row, answers, strict=True) if c and subject.accepts(c)
            ]
            telling = (
                case
                for case, old in fitting
                if (new := subject.answer(case)) is not None and not are_equal(new, old)
            )
            yield from list(itertools.islice(telling, 1)) or [case for case, _ in fitting[:1]]


def wide_integers(subject: Subject, seeds: Sequence[Case]) -> Iterator[Case]:
    """For each 64-bit field, a value whose upper half matters to the reference."""
    for info in _variable(subject):
        if subject.source and info.kind == "scalar" and info.dtype in ("int64", "uint64"):
            tries = (_past_32_bits(subject, seed, info) for seed in seeds[:_MOST_SEEDS_TRIED])
            yield from itertools.islice(filter(None, tries), 1)


def _past_32_bits(subject: Subject, seed: Case, info: FieldInfo) -> Case | None:
    """It goes there in steps, and gives up if the reference slows down, as for a count."""
    low = max(int(seed.all_fields(subject.creator)[info.name]), 1) % (1 << 31)
    answers, times = [], []
    for step in _STEPS_PAST_32_BITS:
        fields = {**seed.fields, info.name: low + step}
        case = Case(fields, seed.inputs, old_fields=seed.fields, may_be_endless=True)
        if not subject.accepts(case):
            return None
        start = time.thread_time()
        answers.append(subject.answer(case))
        times.append(time.thread_time() - start)
        if answers[-1] is None or times[-1] > 0.005 + 4 * times[0]:
            return None
    return None if are_equal(answers[0], answers[-1]) else case


def mixed_fields(subject: Subject, seed: Case) -> Case:
    """Several fields changed at once, for those that matter only together."""
    case = seed
    for info in _variable(subject):
        options = [new for new in _with_field(subject, case, info) if not new.is_doubtful]
        if options and subject.rng.random() < 0.6:
            new = options[subject.rng.integers(len(options))]
            if subject.accepts(new) and (not subject.source or subject.answer(new) is not None):
                case = new
    return case


def _variable(subject: Subject) -> list[FieldInfo]:
    fields = subject.creator.fields
    return [info for info in fields if not info.choices and info.name not in subject.fixed_fields]


def _with_field(subject: Subject, seed: Case, info: FieldInfo) -> Iterator[Case]:
    old = seed.all_fields(subject.creator)[info.name]
    if info.dtype == "text":
        options = [_Option(text) for text in _texts(subject, seed, info) if text != old]
    elif info.kind != "scalar":
        options = list(_sequences(subject, seed, info, old))
    elif info.dtype == "bool":
        options = [_Option(not old)]
    elif SCALARS[info.dtype].is_float:
        options = list(_floats(subject, seed, info, float(old)))
    else:
        options = list(_integers(int(old)))
    for value, is_far, is_doubtful in options:
        # A number that an example sets may be tied to the values of that example's inputs.
        is_tied = subject.has_examples and info.name in seed.fields and "float" not in info.dtype
        is_doubtful |= is_far and (is_tied or not subject.source)
        old_fields = seed.fields if seed.old_fields is None else seed.old_fields
        case = Case({**seed.fields, info.name: value}, seed.inputs, old_fields=old_fields)
        is_doubtful = is_doubtful or (is_far and _has_other_shapes(subject, case))
        yield replace(case, is_doubtful=is_doubtful)


def _has_other_shapes(subject: Subject, case: Case) -> bool:
    """Whether the reference reads a field otherwise than `outputs`, as `x[-k:]` does k = 0."""
    creator = subject.creator
    if any(info.is_size_tensor for info in creator.outputs) or not subject.accepts(case):
        return False
    pairs = zip(
        creator.create(case.fields).infer(*case.inputs), subject.answer(case) or (), strict=False
    )
    return any(spec.shape != result.shape for spec, result in pairs)


def _floats(subject: Subject, seed: Case, info: FieldInfo, old: float) -> Iterator[_Option]:
    is_ordinary = 1e-2 <= abs(old) <= 1e2
    near = (old * 0.63, old * 1.37) if old and math.isfinite(old) else ()
    far = (-old * 0.63 if is_ordinary else -0.37, 0.0, 1.0, 2.6)
    moderate = () if is_ordinary else (0.37,)  # Where an epsilon or a limit makes a difference.
    # A threshold that equals an input shows on which side of it that input is taken to be.
    held = (x.ravel() for x in seed.tensors if is_float(x))
    tied = [v for x in held for v in map(float, x[:64]) if 0 < v * np.sign(old or 1) < math.inf][:1]
    fields = seed.all_fields(subject.creator)
    others = [
        fields[other.name]
        for other in subject.creator.fields
        if other is not info and other.kind == "scalar" and "float" in other.dtype
    ]
    for value in dict.fromkeys((*near, *moderate, *tied, *far)):
        # Two fields may be the ends of a range.
        crosses = any(min(old, value) < other < max(old, value) for other in others)
        if np.asarray(value, numpy_dtype(info.dtype)).item() != old:
            yield _Option(
                value if value in tied else float(f"{value:.3g}"),
                value not in (*near, *moderate),
                crosses,
            )


def _integers(old: int) -> Iterator[_Option]:
    near = (old + 1, 2 * old + 3) if old > 0 else (1, 3)
    far = (old - 1, 0, 1, 2, -1, -2, -3)
    for value in dict.fromkeys((*near, *far)):
        if value != old:
            yield _Option(value, is_far=value not in near)
    yield _Option(abs(old) + 300, is_doubtful=True)


def _sequences(subject: Subject, seed: Case, info: FieldInfo, given: Any) -> Iterator[_Option]:
    dtype, rng = SCALARS[info.dtype], subject.rng
    old = np.ravel(given).astype(numpy_dtype(info.dtype))

    def option(values: Any, is_far: bool = False) -> _Option:
        return _Option(np.asarray(values).astype(old.dtype), is_far)

    if not old.size:
        extents = (n for x in seed.tensors for n in (*x.shape, x.ndim))
        for size in list(dict.fromkeys((1, 3, *extents)))[:_MOST_LIST_POSITIONS]:
            yield option(np.sort(rng.uniform(0.5, 3.5, size)), is_far=True)
        return
    if info.kind == "array" and info.name in seed.fields and np.any(old != old[0]):
        return  # An example's weights are varied already, and may have a meaning.
    if dtype.is_bool:
        yield from (option(~old), option(old ^ (np.arange(old.size) % 2 == 0)))
        return
    numbers = old.astype(np.float64 if dtype.is_float else np.int64)
    # What ascends keeps ascending, as boundaries must.
    ramp = np.arange(1, old.size + 1)
    yield option(numbers * 1.2 + ramp * 0.37 / old.size if dtype.is_float else numbers + ramp % 100)
    if info.kind == "list" and not dtype.is_float:
        for position in range(min(old.size, _MOST_LIST_POSITIONS)):
            yield option(numbers + (ramp == position + 1), is_far=True)
        yield from (option(numbers[::-1], is_far=True), option(np.roll(numbers, 1), is_far=True))
    yield from (option([*numbers, numbers.max() + 1], True), option(numbers[:-1], True))


def _texts(subject: Subject, seed: Case, info: FieldInfo) -> list[str]:
    """The strings in the class's code that the plugin, or else its reference, knows."""

    def case(text: str) -> Case:
        return Case({**seed.fields, info.name: text}, seed.inputs)

    words = [str(info.default)] * (info.default is not None) + _strings_in(subject.cls)
    try:
        subject.creator.create(case(_NONSENSE).fields).infer(*seed.inputs)
    except FerruleError as refusal:  # It often lists the choices, which a library has no code for.
        words += re.findall(r"[\w-]+", str(refusal))
        return [text for text in dict.fromkeys(words) if subject.accepts(case(text))][:_MOST_TEXTS]
    otherwise = subject.answer(case(_NONSENSE))
    answers = ((text, subject.answer(case(text))) for text in dict.fromkeys(words))
    known = (
        text
        for text, answer in answers
        if answer is not None and (text == info.default or not are_equal(answer, otherwise))
    )
    return list(itertools.islice(known, _MOST_TEXTS))


def _strings_in(cls: type | None) -> list[str]:
    """Of its members, and of the functions and tables of its module that those use."""
    found: dict[str, None] = {}
    seen: set[int] = set()
    modules = {base.__module__ for base in getattr(cls, "__mro__", ())}

    def visit(item: object, scope: dict[str, Any]) -> None:
        if id(item) in seen:
            return
        seen.add(id(item))
        parts: list[object] = []
        if isinstance(item, str) and len(item) <= 40:
            found[item] = None
        elif isinstance(item, CodeType):
            parts = [*item.co_consts, *(scope.get(name) for name in item.co_names)]
        elif isinstance(item, tuple | list | dict):
            parts = list(item)[:100]
        elif isinstance(item, set | frozenset):
            parts = sorted(item, key=repr)[:100]
        elif isinstance(item, property):
            parts = [item.fget]
        elif inspect.isfunction(item) and item.__module__ in modules:
            parts, scope = [item.__code__], item.__globals__
        for part in parts:
            visit(part, scope)

    for base in getattr(cls, "__mro__", ())[:-1]:
        for name, member in vars(base).items():
            if not name.startswith("__"):
                visit(member, {})
    return list(found)
