"""Optimization profiles: the range of shapes that an engine accepts, and the one it is tuned at."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ferrule.engine.networks.graph import Input
from ferrule.errors import ArgumentError, did_you_mean
from ferrule.runtime import host_arrays
from ferrule.runtime.host_arrays import Shape, format_shape


class Range(NamedTuple):
    """Of an input's shape, or of its values when layers read it as a shape input."""

    min: Shape
    opt: Shape
    max: Shape


Profile: TypeAlias = dict[str, Range]
# By an input's name three shapes, and by a dimension's name three numbers.
ProfileRequest: TypeAlias = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
_Extents: TypeAlias = tuple[int, ...]


def _is_dimension_range(request: Any) -> bool:
    return isinstance(request, Sequence) and all(hasattr(item, "__index__") for item in request)


def _read_range(name: str, request: Any) -> Range:
    try:
        points = [[item] for item in request] if _is_dimension_range(request) else request
        found = Range(*(tuple(map(operator.index, point)) for point in points))
    except TypeError:
        raise ArgumentError(
            f"the range of {name!r} must be (min, opt, max), as three shapes for an input or "
            f"three numbers for a dimension: got {request!r}"
        ) from None
    same_rank = len(found.min) == len(found.opt) == len(found.max)
    if not same_rank or not all(a <= b <= c for a, b, c in zip(*found, strict=True)):
        raise ArgumentError(
            f"the range of {name!r} must have min <= opt <= max on every axis: got "
            + ", ".join(map(format_shape, found))
        )
    for point in found:
        host_arrays.check_shape(repr(name), point)
    return found


def _agree(item: Input, given: Range, named: dict[str, _Extents]) -> None:
    """Checks a range against an input's declaration, and learns its named dimensions."""
    if len(given.min) != len(item.shape) or any(
        isinstance(dimension, int) and set(extents) != {dimension}
        for dimension, *extents in zip(item.shape, *given, strict=True)
    ):
        raise ArgumentError(
            f"input {item.name!r} has the shape {format_shape(item.shape)}, which does not allow "
            f"the range {', '.join(map(format_shape, given))}"
        )
    for dimension, extents in zip(item.shape, zip(*given, strict=True), strict=True):
        if isinstance(dimension, str) and named.setdefault(dimension, extents) != extents:
            raise ArgumentError(
                f"dimension {dimension!r} must have one range, but it has {named[dimension]} "
                f"and, in input {item.name!r}, {extents}"
            )


def _complete(item: Input, named: Mapping[str, _Extents]) -> Range:
    axes: list[_Extents] = []
    for axis, dimension in enumerate(item.shape):
        if isinstance(dimension, int):
            axes.append((dimension,) * 3)
        elif dimension is not None and dimension in named:
            axes.append(named[dimension])
        else:
            points = [[d if isinstance(d, int) else n for d in item.shape] for n in (1, 8, 64)]
            written = ":".join("x".join(map(str, point)) for point in points)
            raise ArgumentError(
                f"axis {axis} of input {item.name!r} {format_shape(item.shape)} is dynamic, so it "
                f"needs a range (min, opt, max): give a profile like "
                f"{ {item.name: tuple(map(tuple, points))} }, or --shape {item.name}={written}"
            )
    found = Range(*(tuple(extents[point] for extents in axes) for point in range(3)))
    host_arrays.check_shape(f"input {item.name!r}", found.max)
    return found


def resolve(
    request: ProfileRequest, inputs: Mapping[str, Input], shape_inputs: Mapping[str, int]
) -> Profile:
    """A range for every input. `shape_inputs` has the length of those whose values are extents."""
    if not isinstance(request, Mapping):
        raise ArgumentError(f"a profile is a dict from names to (min, opt, max): got {request!r}")
    dimensions = {d for item in inputs.values() for d in item.shape if isinstance(d, str)}
    named: dict[str, _Extents] = {}
    given: Profile = {}
    for name, entry in request.items():
        if name in dimensions and _is_dimension_range(entry):
            named[name] = tuple(point[0] for point in _read_range(name, entry))
        elif name in inputs:
            given[name] = _read_range(name, entry)
        elif name in dimensions:
            raise ArgumentError(f"dimension {name!r} takes three numbers: got {entry!r}")
        else:
            known = [*inputs, *sorted(dimensions)]
            hint = did_you_mean(str(name), known) or f"there are {', '.join(map(repr, known))}"
            raise ArgumentError(f"the profile names {name!r}, no input or dimension; {hint}")
    for name, length in shape_inputs.items():
        if name not in given or len(given[name].min) != length:
            raise ArgumentError(
                f"input {name!r} is read as a shape, so the profile must give the range of its "
                f"{length} values: (min, opt, max)"
            )
    for name, found in given.items():
        if name not in shape_inputs:
            _agree(inputs[name], found, named)
    return {name: given.get(name) or _complete(item, named) for name, item in inputs.items()}
