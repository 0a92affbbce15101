"""Finds fields and inputs that a plugin accepts, and varies their shapes and types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError, FerruleError, PluginError
from ferrule.ir.types import SCALARS
from ferrule.plugins.authoring.declaration import FieldOptions
from ferrule.plugins.authoring.interface import InputInfo
from ferrule.plugins.calling.access import native_library
from ferrule.plugins.calling.library import Creator
from ferrule.plugins.calling.plugin import Plugin
from ferrule.runtime.tensor import numpy_dtype, to_numpy

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Axis: TypeAlias = tuple[int, int]  # An input, and one of its axes.

# Empty, one, either side of a warp, and more than the largest block.
_EXTENTS = (0, 1, 31, 64, 1031)
_MOST_ELEMENTS = 1 << 18
_MOST_TIED_AXES = 3
_MOST_GUESSES = 2000
_HINT = "Give its class an `examples` method, or pass"
_USUAL_TYPES = ("float32", "float16", "int32")


class CannotCheck(Exception):
    """Something that is needed in order to run a plugin is missing."""


@dataclass(frozen=True, eq=False)
class Case:
    fields: Mapping[str, Any]
    inputs: tuple[Array | None, ...]
    # The author or the user has asked for it, so the plugin may not refuse it.
    is_wanted: bool = False
    # The case from which it differs only in its extents.
    parent: Case | None = field(default=None, repr=False)

    def describe(self, creator: Creator) -> str:
        tensors = (
            f"{info.name} {x.tolist() if info.shape_length else f'{x.dtype}{list(x.shape)}'}"
            for info, x in zip(creator.inputs, self.inputs, strict=False)
            if x is not None
        )
        fields = (
            f"{name}={value!r:.40}" for name, value in self.fields.items() if np.ndim(value) == 0
        )
        return ", ".join((*tensors, *fields))


class Cases:
    """`source` is the class behind the creator, if it is at hand."""

    def __init__(self, creator: Creator, source: type | None, fields: Mapping[str, Any]) -> None:
        self._creator = creator
        self._source = source
        self._fields = {k: v for k, v in fields.items() if k in {f.name for f in creator.fields}}
        self._rng = np.random.default_rng(0)

    def generate(
        self, profile: Mapping[str, Sequence[Sequence[int]]], given: Mapping[str, Array]
    ) -> list[Case]:
        seeds = self._given(given) or self._examples()
        # Another vendor's plugin does not say what it accepts, and may crash on a guess.
        is_foreign = native_library(self._creator).build_info.get("is_foreign")
        if is_foreign and not seeds:
            raise CannotCheck("it does not describe its inputs. Pass --input input0=FILE and so on")
        seeds = seeds or [self._guess(profile)]
        cases = [*seeds, *self._profile_ends(seeds, profile)]
        if is_foreign:
            return cases
        seeds = list(filter(self._accepts, seeds))  # Running the others reports the refusal.
        for seed in seeds:
            cases += self._other_extents(seed)
        return cases + list(self._other_variants(seeds))

    def _given(self, given: Mapping[str, Array]) -> list[Case]:
        inputs = [given.get(info.name) for info in self._creator.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return [Case(self._fields, tuple(inputs), is_wanted=True)] if inputs else []

    def _examples(self) -> list[Case]:
        if not hasattr(self._source, "examples"):
            return []
        cases, attributes = [], self._attribute_names()
        try:
            for fields, inputs in self._source.examples(self._rng):  # type: ignore[union-attr]
                if not isinstance(inputs, tuple | list):
                    raise TypeError(f"the inputs are a {type(inputs).__name__}")
                named = {attributes.get(name, name): value for name, value in fields.items()}
                arrays = tuple(None if x is None else _as_array(x) for x in inputs)
                cases.append(Case(named | self._fields, arrays, is_wanted=True))
        except Exception as error:
            raise PluginError(
                "`examples(rng)` must be a static method that yields pairs of a dict of fields and "
                f"a tuple of inputs, but: {type(error).__name__}: {error}"
            ) from error
        return cases

    def _attribute_names(self) -> dict[str, str]:
        members = {name: getattr(self._source, name, None) for name in dir(self._source)}
        return {k: v.name for k, v in members.items() if isinstance(v, FieldOptions) and v.name}

    def _guess(self, profile: Mapping[str, Sequence[Sequence[int]]]) -> Case:
        """Equal extents satisfy most rules that tie inputs to each other."""
        infos = self._creator.inputs
        if missing := [
            f.name for f in self._creator.fields if f.default is None and f.name not in self._fields
        ]:
            raise CannotCheck(f"the fields {', '.join(missing)} have no default. {_HINT} --field")
        plugin, refusal = self._creator.create(self._fields), ""
        dtypes = [_usual_type(info) for info in infos]
        ranks = [(2, 1, 3, 4, 0) if info.ndim is None else (info.ndim,) for info in infos]
        alike = ([options[i % len(options)] for options in ranks] for i in range(5))
        mixed = itertools.islice(itertools.product(*ranks), _MOST_GUESSES // 4)
        for chosen, extent in itertools.product((*alike, *mixed), (6, 16, 4, 3, 2, 1)):
            inputs = tuple(
                np.full(info.shape_length, extent, dtype)
                if info.shape_length
                else None
                if info.optional and info.name not in profile
                else self._random(dtype, tuple(profile.get(info.name, [(extent,) * rank] * 3)[1]))
                for info, dtype, rank in zip(infos, dtypes, chosen, strict=True)
            )
            try:
                plugin.infer(*inputs)
            except ArgumentError as error:
                refusal = refusal or str(error)
            else:
                return Case(self._fields, inputs)
        raise CannotCheck(f"it accepts none of the shapes tried ({refusal}). {_HINT} --shape")

    def _random(self, dtype: str, shape: Shape) -> Array:
        """A quarter of the values are zero. Integers are small, as they are often indices."""
        values: Any
        if SCALARS[dtype].is_float:
            values = self._rng.standard_normal(shape) * (self._rng.random(shape) > 0.25)
        else:
            values = self._rng.integers(0, 2 if dtype == "bool" else 4, shape)
        return np.asarray(values).astype(numpy_dtype(dtype))

    def _accepts(self, case: Case) -> bool:
        try:
            outputs = self._creator.create(case.fields).infer(*case.inputs)
        except (ArgumentError, PluginError):
            return False
        return all(math.prod(output.shape) <= 16 * _MOST_ELEMENTS for output in outputs)

    def _reshaped(self, seed: Case, shapes: Sequence[Shape | None]) -> Case:
        """New values are drawn from the old, which keeps them within the plugin's domain."""
        inputs = tuple(
            old
            if old is None or shape is None or shape == old.shape
            else np.asarray(self._rng.choice(old.ravel(), shape))
            if old.size
            else self._random(old.dtype.name, shape)
            for old, shape in zip(seed.inputs, shapes, strict=True)
        )
        return Case(seed.fields, inputs, parent=seed)

    def _profile_ends(
        self, seeds: Sequence[Case], profile: Mapping[str, Sequence[Sequence[int]]]
    ) -> Iterator[Case]:
        names = [info.name for info in self._creator.inputs]
        for point in range(3 * bool(profile.keys() & names)):
            shapes = [tuple(profile[name][point]) if name in profile else None for name in names]
            cases = (self._reshaped(seed, shapes[: len(seed.inputs)]) for seed in seeds)
            first = next(cases)
            # If none fits, running the first reports the refusal.
            fitting = next(filter(self._accepts, itertools.chain([first], cases)), first)
            yield replace(fitting, is_wanted=True)

    def _other_extents(self, seed: Case) -> Iterator[Case]:
        plugin, seen = self._creator.create(seed.fields), set()
        for axes, extent in itertools.product(self._dimensions(plugin, seed), _EXTENTS):
            shapes = _with_extent(seed, axes, extent)
            size = sum(math.prod(shape) for shape in shapes if shape is not None)
            if size <= _MOST_ELEMENTS and shapes not in seen:
                seen.add(shapes)
                if self._accepts(case := self._reshaped(seed, shapes)):
                    yield case

    def _dimensions(self, plugin: Plugin, seed: Case) -> Iterator[Sequence[Axis]]:
        """The smallest sets of axes that can change together, and all the axes that are equal."""
        by_extent: dict[int, list[Axis]] = {}
        for index, (info, x) in enumerate(zip(self._creator.inputs, seed.inputs, strict=False)):
            for axis, extent in enumerate(() if x is None or info.shape_length else x.shape):
                by_extent.setdefault(extent, []).append((index, axis))
        for extent, axes in by_extent.items():
            sizes = range(1, _MOST_TIED_AXES + 1)
            subsets = itertools.chain(*(itertools.combinations(axes, size) for size in sizes))
            taken: set[Axis] = set()
            for subset in itertools.islice(subsets, _MOST_GUESSES):
                if taken.isdisjoint(subset) and _fits(plugin, seed, subset, 2 * extent or 2):
                    taken.update(subset)
                    yield subset
            yield axes

    def _other_variants(self, seeds: Sequence[Case]) -> Iterator[Case]:
        """Each type, compile-time value and optional input that no seed has, one at a time."""
        infos = self._creator.inputs

        def first_accepted(cases: Iterator[Case]) -> Iterator[Case]:
            return itertools.islice(filter(self._accepts, cases), 1)

        padded = [
            Case(seed.fields, seed.inputs + (None,) * (len(infos) - len(seed.inputs)))
            for seed in seeds
        ]
        for index, info in enumerate(infos):
            given = [seed.inputs[index] for seed in padded]
            missing = set(info.dtypes) - {x.dtype.name for x in given if x is not None}
            if info.like is not None:
                missing = {""} if all(x is None for x in given) else set()
            for dtype in sorted(missing):
                yield from first_accepted(
                    case for seed in padded for case in self._with_type(seed, index, dtype)
                )
            if info.optional and all(x is not None for x in given):
                yield from first_accepted(
                    Case(seed.fields, (*seed.inputs[:index], None, *seed.inputs[index + 1 :]))
                    for seed in padded
                )
        for each in self._creator.fields:
            used = {seed.fields.get(each.name, each.default) for seed in seeds if each.choices}
            for choice in (True, False) if each.dtype == "bool" else each.choices:
                is_new = choice not in used and choice != each.default
                if is_new and each.kind == "scalar" and each.name not in self._fields:
                    yield from first_accepted(
                        Case({**seed.fields, each.name: choice}, seed.inputs) for seed in seeds
                    )

    def _with_type(self, seed: Case, index: int, dtype: str) -> Iterator[Case]:
        """An absent input is tried in the shapes of the others. No `dtype` keeps its model's."""
        infos, own = self._creator.inputs, seed.inputs[index]
        model = seed.inputs[infos[index].like or 0]
        dtype = dtype or (model.dtype.name if model is not None else "float32")
        present = [x for x in seed.inputs if x is not None]
        shapes = dict.fromkeys(shape for x in present for shape in (x.shape, x.shape[-1:], ()))
        for value in [own] if own is not None else (self._random(dtype, s) for s in shapes):
            inputs = (*seed.inputs[:index], value, *seed.inputs[index + 1 :])
            yield Case(
                seed.fields,
                tuple(
                    _converted(x, dtype) if x is not None and index in (i, infos[i].like) else x
                    for i, x in enumerate(inputs)
                ),
            )


def _as_array(value: Any) -> Array:
    array = to_numpy(value) if hasattr(value, "__dlpack__") else value
    return np.asarray(array, order="C")


def _usual_type(info: InputInfo) -> str:
    # An export may hold no type at all for an optional input.
    dtypes = info.dtypes or _USUAL_TYPES
    return next((name for name in _USUAL_TYPES if name in dtypes), dtypes[0])


def _converted(values: Array, dtype: str) -> Array:
    if not SCALARS[dtype].is_float and SCALARS[values.dtype.name].is_float:
        lowest = -25 * (SCALARS[dtype].kind == "int")
        values = np.round(np.clip(np.nan_to_num(values.astype(np.float64)), lowest, 25) * 4)
    return np.asarray(np.asarray(values, np.float64), order="C").astype(numpy_dtype(dtype))


def _with_extent(seed: Case, axes: Sequence[Axis], extent: int) -> tuple[Shape | None, ...]:
    return tuple(
        None
        if x is None
        else tuple(extent if (index, axis) in axes else n for axis, n in enumerate(x.shape))
        for index, x in enumerate(seed.inputs)
    )


def _fits(plugin: Plugin, seed: Case, axes: Sequence[Axis], extent: int) -> bool:
    pairs = zip(seed.inputs, _with_extent(seed, axes, extent), strict=True)
    try:
        plugin.infer(*(x if x is None or x.shape == s else (x.dtype, s) for x, s in pairs))
    except FerruleError:
        return False
    return True
