"""One call to try, and what the generators of cases share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError, PluginError
from ferrule.ir.types import SCALARS, DType
from ferrule.plugins.authoring.interface import InputInfo
from ferrule.plugins.calling.access import class_of, inputs_for
from ferrule.plugins.calling.library import Creator
from ferrule.runtime.abi import MAX_TENSORS

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
# What the inputs hold. "usual" values are the examples' own, or else those of `values.usual`.
Style: TypeAlias = Literal[
    "usual", "negative", "round", "small", "large", "large negative", "wide", "extreme",
    "extreme negative", "non-finite", "sparse",
]  # fmt: skip

MOST_ELEMENTS = 1 << 18


@dataclass(frozen=True, eq=False)
class Case:
    fields: Mapping[str, Any]
    inputs: tuple[Array | None, ...]
    # The author or the user has asked for it, so the plugin may not refuse it.
    is_wanted: bool = False
    # It may be outside what the plugin is meant for, so what goes wrong is only a note.
    is_doubtful: bool = False
    # Where its fields were made up, those that they replace.
    old_fields: Mapping[str, Any] | None = field(default=None, repr=False)
    style: Style = "usual"
    # The case from which it differs only in its extents.
    parent: Case | None = field(default=None, repr=False)
    # The case from which it differs only in its values.
    baseline: Case | None = field(default=None, repr=False)
    # Ever larger cases that lead up to it, from which its cost can be foreseen.
    steps: tuple[Case, ...] = field(default=(), repr=False)
    # A field is past 32 bits. If the kernel takes it for a count, the call has to be stopped.
    may_be_endless: bool = False

    @property
    def is_repeated(self) -> bool:
        """In a sum of far larger and smaller values, the order of atomics can change any digit."""
        return not (self.baseline or self.is_doubtful or self.steps or self.may_be_endless)

    @property
    def tensors(self) -> list[Array]:
        return [x for x in self.inputs if x is not None]

    @property
    def size(self) -> int:
        return sum(x.size for x in self.tensors)

    def input(self, index: int) -> Array | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def infos(self, creator: Creator) -> tuple[InputInfo, ...]:
        """The declared inputs, with a variadic one as often as it is given."""
        return inputs_for(creator, max(len(self.inputs), len(creator.inputs)))

    def all_fields(self, creator: Creator) -> dict[str, Any]:
        return {info.name: self.fields.get(info.name, info.default) for info in creator.fields}

    def variant(self, creator: Creator) -> tuple[object, ...]:
        """What selects the code that is compiled for it."""
        inputs = map(self.input, range(len(creator.inputs)))
        fields = self.all_fields(creator)
        return (
            *(None if x is None else x.dtype.name for x in inputs),
            *(fields[info.name] for info in creator.fields if info.choices),
        )

    def describe(self, creator: Creator) -> str:
        tensors = (
            f"{info.name} {x.tolist() if info.shape_length else f'{x.dtype}{list(x.shape)}'}"
            for info, x in zip(self.infos(creator), self.inputs, strict=False)
            if x is not None
        )
        fields = (
            f"{name}={np.asarray(value).tolist()!r:.60}"
            for name, value in self.fields.items()
            if np.size(value) <= 8
        )
        style = [f"{self.style} values"] * (self.style != "usual")
        return ", ".join((*tensors, *fields, *style))


def declared_name(info: InputInfo) -> str:
    """`parts`, for `parts[1]` too."""
    return info.name.partition("[")[0]


def input_names(creator: Creator) -> list[str]:
    """What the command line may call its inputs."""
    every = (*creator.inputs, *inputs_for(creator, MAX_TENSORS))
    return list(dict.fromkeys(info.name for info in every))


def type_of(values: Array) -> DType:
    return SCALARS[values.dtype.name]


def is_float(values: Array) -> bool:
    return values.dtype.name in SCALARS and type_of(values).is_float


def run_reference(
    source: Creator, fields: Mapping[str, Any], inputs: Sequence[Array | None]
) -> tuple[list[Array], set[str]]:
    """Its results, and the floating-point exceptions that NumPy met, such as "overflow"."""
    exceptions: set[str] = set()
    copies = [None if x is None else x.copy() for x in inputs]
    with (
        np.errstate(all="call", call=lambda kind, _: exceptions.add(kind)),
        warnings.catch_warnings(action="ignore"),
    ):
        given = source.create(fields).reference(*copies)
    return [np.asarray(x) for x in (given if isinstance(given, tuple) else (given,))], exceptions


class Subject:
    """The plugin that cases are made for. `source` has the class behind it, if that is at hand."""

    def __init__(self, creator: Creator, source: Creator | None, fields: Mapping[str, Any]) -> None:
        self.creator = creator
        self.cls = class_of(source) if source else None
        self.source = source if hasattr(self.cls, "reference") else None
        names = {info.name for info in creator.fields}
        self.fixed_fields = {name: value for name, value in fields.items() if name in names}
        self.rng = np.random.default_rng(0)
        # Whether the first cases came from a person, so that their values may have a meaning.
        self.has_examples = False

    def accepts(self, case: Case) -> bool:
        try:
            outputs = self.creator.create(case.fields).infer(*case.inputs)
        except (ArgumentError, PluginError):
            return False
        return all(math.prod(output.shape) <= 16 * MOST_ELEMENTS for output in outputs)

    def first_accepted(self, cases: Iterable[Case]) -> list[Case]:
        return next(([case] for case in cases if self.accepts(case)), [])

    def answer(self, case: Case) -> list[Array] | None:
        """The reference's results, if there is one and it does not raise."""
        try:
            return run_reference(self.source, case.fields, case.inputs)[0] if self.source else None
        except Exception:
            return None


def are_equal(results: Sequence[Array] | None, others: Sequence[Array] | None) -> bool:
    if results is None or others is None:
        return results is others
    return [(x.shape, x.tobytes()) for x in results] == [(x.shape, x.tobytes()) for x in others]
