"""Reading many samples of a model's inputs, as calibration needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ferrule.cli.inputs import read_input
from ferrule.engine.networks.graph import Input
from ferrule.errors import FileError
from ferrule.runtime.host_arrays import Array

_MOST_BATCHES = 32  # Of one file, when the model takes any number of samples at once.


def read_batches(
    path: Path, inputs: Sequence[Input], note: Callable[[str], None]
) -> list[dict[str, Array]]:
    """The first axis of each array counts the samples.

    An array with no axes, or with just the length that its input declares, goes with them all.
    """
    arrays = {
        each.name: read_input(
            path,
            replace(each, shape=("samples", *each.shape[1:]) if each.shape else ()),
            note,
            by_name=len(inputs) > 1,
        )
        for each in inputs
    }
    fixed = {x.name: x.shape[0] for x in inputs if x.shape and isinstance(x.shape[0], int)}
    counts = {
        name: len(array)
        for name, array in arrays.items()
        if array.ndim and len(array) != fixed.get(name)
    }
    if not counts:
        return [arrays]
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise FileError(f"{path} must have as many samples of each input, but {listed}")
    if not (count := max(counts.values())):
        raise FileError(f"{path} has no samples")
    size = next((fixed[name] for name in counts if name in fixed), -(-count // _MOST_BATCHES))
    if not size or (count % size and fixed.keys() & counts):
        raise FileError(f"{path} has {count} samples, but the model takes exactly {size} at a time")
    return [
        arrays | {name: arrays[name][start : start + size] for name in counts}
        for start in range(0, count, size)
    ]
