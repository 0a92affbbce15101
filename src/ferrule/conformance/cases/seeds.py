"""The cases that all others are made from: given inputs, a class's examples, or a guess."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ferrule.conformance.cases import values
from ferrule.conformance.cases.case import Array, Case, Subject, declared_name
from ferrule.errors import ArgumentError, PluginError
from ferrule.plugins.authoring.declaration import FieldOptions
from ferrule.plugins.authoring.interface import InputInfo
from ferrule.plugins.calling.access import inputs_for
from ferrule.runtime.abi import MAX_TENSORS
from ferrule.runtime.tensor import to_numpy

# For some inputs, the smallest, usual and largest shape.
Profile: TypeAlias = Mapping[str, Sequence[Sequence[int]]]
_Entry = TypeVar("_Entry")

_MOST_MIXED_RANKS = 500
_HINT = "Give its class an `examples` method, or pass"
_USUAL_TYPES = ("float32", "float16", "int32")


class CannotCheck(Exception):
    """Something that is needed in order to run a plugin is missing."""


def entry_for(info: InputInfo, by_name: Mapping[str, _Entry]) -> _Entry | None:
    """A variadic input's name stands for each of its parts that has no entry."""
    return by_name.get(info.name, by_name.get(declared_name(info)))


def with_named_parts(subject: Subject, seed: Case, profile: Profile) -> Case:
    """With its last part repeated, until it has each that the profile names."""
    infos = enumerate(inputs_for(subject.creator, MAX_TENSORS), 1)
    count = max((at for at, info in infos if info.variadic and info.name in profile), default=0)
    added = seed.inputs[-1:] * (count - len(seed.inputs))
    return replace(seed, inputs=seed.inputs + added) if added else seed


def from_inputs(subject: Subject, given: Mapping[str, Array]) -> list[Case]:
    creator = subject.creator
    inputs = [given.get(info.name) for info in inputs_for(creator, MAX_TENSORS)]
    if creator.inputs and inputs[last := len(creator.inputs) - 1] is None:
        inputs[last] = given.get(creator.inputs[last].name)  # One part needs no number.
    while inputs and inputs[-1] is None:
        inputs.pop()
    return [Case(subject.fixed_fields, tuple(inputs), is_wanted=True)] if inputs else []


def from_examples(subject: Subject) -> list[Case]:
    cls: Any = subject.cls
    if not hasattr(cls, "examples"):
        return []
    members = {name: getattr(cls, name, None) for name in dir(cls)}
    stored = {k: v.name for k, v in members.items() if isinstance(v, FieldOptions) and v.name}
    cases = []
    try:
        for fields, inputs in cls.examples(subject.rng):
            if not isinstance(inputs, tuple | list):
                raise TypeError(f"the inputs are a {type(inputs).__name__}")
            named = {stored.get(name, name): value for name, value in fields.items()}
            arrays = tuple(None if x is None else _as_array(x) for x in inputs)
            cases.append(Case(named | subject.fixed_fields, arrays, is_wanted=True))
    except Exception as error:
        raise PluginError(
            "`examples(rng)` must be a static method that yields pairs of a dict of fields and "
            f"a tuple of inputs, but: {type(error).__name__}: {error}"
        ) from error
    return cases


def guess(subject: Subject, profile: Profile) -> Case:
    """Equal extents satisfy most rules that tie inputs to each other."""
    creator, fields = subject.creator, subject.fixed_fields
    if missing := [f.name for f in creator.fields if f.default is None and f.name not in fields]:
        raise CannotCheck(f"the fields {', '.join(missing)} have no default. {_HINT} --field")
    refusal = ""
    for infos in dict.fromkeys(inputs_for(creator, len(creator.inputs) + n) for n in (1, 0, 2, 3)):
        try:
            return _guess_inputs(subject, infos, profile)
        except ArgumentError as error:
            refusal = refusal or str(error)
    raise CannotCheck(f"it accepts none of the shapes tried ({refusal}). {_HINT} --shape")


def _guess_inputs(subject: Subject, infos: Sequence[InputInfo], profile: Profile) -> Case:
    """It raises the first refusal, if all are refused."""
    plugin, refusals = subject.creator.create(subject.fixed_fields), []
    dtypes = [usual_type(info) for info in infos]
    ranks = [(2, 1, 3, 4, 0) if info.ndim is None else (info.ndim,) for info in infos]
    alike = ([options[i % len(options)] for options in ranks] for i in range(5))
    mixed = itertools.islice(itertools.product(*ranks), _MOST_MIXED_RANKS)
    for chosen, extent in itertools.product((*alike, *mixed), (6, 16, 4, 3, 2, 1)):
        inputs = tuple(
            np.full(info.shape_length, extent, dtype)
            if info.shape_length
            else None
            if info.optional and info.name not in profile
            else values.usual(
                subject.rng, dtype, tuple((entry_for(info, profile) or [(extent,) * rank] * 3)[1])
            )
            for info, dtype, rank in zip(infos, dtypes, chosen, strict=True)
        )
        try:
            plugin.infer(*inputs)
        except ArgumentError as error:
            refusals.append(error)
        else:
            return Case(subject.fixed_fields, inputs)
    raise refusals[0]


def usual_type(info: InputInfo) -> str:
    # An export may hold no type at all for an optional input.
    dtypes = info.dtypes or _USUAL_TYPES
    return next((name for name in _USUAL_TYPES if name in dtypes), dtypes[0])


def _as_array(value: Any) -> Array:
    array = to_numpy(value) if hasattr(value, "__dlpack__") else value
    return np.asarray(array, order="C")
