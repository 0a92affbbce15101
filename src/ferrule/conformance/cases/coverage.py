"""What a plugin accepts, and no case has varied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ferrule.conformance.cases.case import Array, Case, type_of
from ferrule.plugins.authoring.interface import InputInfo
from ferrule.plugins.calling.library import Creator


def not_varied(creator: Creator, cases: Sequence[Case]) -> list[str]:
    """`cases` are those that ran and could have failed."""
    inputs = (x for i, info in enumerate(creator.inputs) for x in _of_input(info, i, cases))
    return [*_of_fields(creator, cases), *inputs]


def _of_fields(creator: Creator, cases: Sequence[Case]) -> Iterator[str]:
    for info in creator.fields:
        used = [case.all_fields(creator)[info.name] for case in cases]
        if missing := [repr(choice) for choice in info.choices if choice not in used]:
            yield f"{info.name} is never {' or '.join(missing)}"
        elif not info.choices and all(np.array_equal(value, used[0]) for value in used):
            is_short = np.size(used[0]) <= 8
            shown = repr(np.asarray(used[0]).tolist()) if is_short else "the same"
            yield f"{info.name} is always {shown}"


def _of_input(info: InputInfo, index: int, cases: Sequence[Case]) -> Iterator[str]:
    given = [(case, x) for case in cases if (x := case.input(index)) is not None]
    tensors = [x for _, x in given]
    if not tensors or (info.optional and len(tensors) == len(cases)):
        yield f"{info.name} is {'always' if tensors else 'never'} given"
    if not tensors:
        return
    if info.variadic and len(counts := {len(case.inputs) - index for case in cases}) == 1:
        yield f"the number of {info.name} is always {counts.pop()}"
    types = {x.dtype.name for x in tensors}
    if info.like is None and (missing := [name for name in info.dtypes if name not in types]):
        yield f"{info.name} is never {' or '.join(missing)}"
    if info.shape_length:
        if all(np.array_equal(x, tensors[0]) for x in tensors):
            yield f"{info.name} is always {tensors[0].tolist()}"
        return
    ranks = {x.ndim for x in tensors}
    if len(ranks) == 1:
        extents = [set(each) for each in zip(*(x.shape for x in tensors), strict=True)]
        if info.ndim is None or any(len(each) == 1 for each in extents):
            shape = ", ".join(str(min(each)) if len(each) == 1 else "any" for each in extents)
            yield f"{info.name} always has the shape [{shape}]"
    restyled = (
        x
        for case, x in given
        if case.baseline and case.style != "sparse" and x is not case.baseline.inputs[index]
    )
    if next(restyled, None) is None and (span := _span(tensors)):
        yield f"{info.name} only holds values from {span}"


def _span(tensors: Sequence[Array]) -> str:
    numbers = [x.astype(np.float64).ravel() for x in tensors if not type_of(x).is_bool]
    values = np.concatenate([np.empty(0), *numbers])
    finite = values[np.isfinite(values)]
    return f"{finite.min():.3g} to {finite.max():.3g}" if finite.size else ""
