"""What `print` shows of a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from ferrule import lang as T
from ferrule.ir.types import DType
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import loop
from ferrule.tile.program.formulas import Shape

_LONGEST_WHOLE_AXIS, _EDGE = 8, 3


def printed_parts(
    shape: Shape, dtype: DType, element_at: Callable[[Sequence[Index]], Value]
) -> list[str | Value]:
    """Nested lists. Of a long axis, as in NumPy, only the ends are shown."""
    counts = [extent if extent <= _LONGEST_WHOLE_AXIS else 2 * _EDGE for extent in shape]
    shown = T.alloc_local(counts, str(dtype))
    with ExitStack() as loops:
        places = [loops.enter_context(loop("place", 0, count, unroll=False)) for count in counts]
        axes = zip(places, shape, counts, strict=True)
        shown[tuple(places)] = element_at(
            [
                T.Select(place < _EDGE, place, place + extent - count)
                for place, extent, count in axes
            ]
        )

    def parts(index: tuple[int, ...]) -> Iterator[str | Value]:
        if (axis := len(index)) == len(shape):
            yield shown[index]
            return
        comma = ", " if axis == len(shape) - 1 else ",\n" + " " * (axis + 1)
        for place in range(counts[axis]):
            yield comma if place else "["
            if place == _EDGE and counts[axis] < shape[axis]:
                yield "..." + comma
            yield from parts((*index, place))
        yield "]"

    return list(parts(()))
