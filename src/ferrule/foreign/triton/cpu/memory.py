"""Plain loads and stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ferrule.foreign.triton.cpu.arithmetic import same
from ferrule.foreign.triton.cpu.pointers import Pointers, Use
from ferrule.foreign.triton.cpu.tensors import (
    Coordinate,
    Position,
    Storage,
    Tensor,
    here,
    positions,
)
from ferrule.foreign.triton.cpu.ttir import Operation
from ferrule.ir import build
from ferrule.ir.analysis import MAX_ACCESS_BYTES
from ferrule.ir.intrinsics import arithmetic as ops
from ferrule.ir.intrinsics import host
from ferrule.ir.nodes import Address, Assign, Call, Load
from ferrule.ir.types import BOOL, INT64, Pointer
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Value
from ferrule.tile.emit import every, loop, otherwise, when

_LONGEST_RUN = 32


class Memory:
    def __init__(self, pointers: Pointers) -> None:
        self._pointers = pointers

    def _in_runs(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None,
        use_run: Use,
        visit: Callable[[Position], None],
    ) -> None:
        """A run of adjacent, unmasked elements is one vector, which the checker sees at once."""
        buffer, lanes = self._pointers.only_buffer(operation.operands[0]), _lanes(pointer)
        if buffer is None or buffer.dtype.is_bool or lanes * buffer.dtype.bytes < MAX_ACCESS_BYTES:
            with positions(pointer.shape) as position:
                visit(position)
            return
        with (
            positions(pointer.shape[:-1]) as row,
            loop("i", 0, pointer.shape[-1], lanes, dtype=INT64, unroll=False) as column,
        ):
            first = (*row, here(column.expr))
            start, gaps = Value(pointer.at(first)), Storage("gaps", (), INT64)
            with _run(first, lanes) as (lane, position):
                gap = Value(pointer.at(position)) ^ (start + Value(lane.expr))
                if mask:
                    gap |= Value(build.cast(build.negation(mask.at(position)), INT64))
                gaps.set((), (Value(gaps.var) | gap).expr)
            address = Address(buffer, (start.expr,), Pointer(buffer.dtype, "global"))
            alignment = build.integer(MAX_ACCESS_BYTES)
            is_whole = every(
                Value(gaps.var) == 0,
                # A stray access is left to the other branch, whose report names the very element.
                start >= 0,
                start <= Value(buffer.shape[0]) - lanes,
                Value(Call(host.ADAPTS_TO_ALIGNMENT, (address, alignment), BOOL)),
            )
            with when(is_whole):
                vector = buffer.dtype.with_lanes(lanes)
                use_run(first, Load(buffer, (start.expr,), vector, operation.span))
            with otherwise(), _run(first, lanes) as (_, position):
                visit(position)

    def load(
        self,
        operation: Operation,
        pointer: Tensor,
        mask: Tensor | None = None,
        other: Tensor | None = None,
    ) -> list[Tensor]:
        loaded = Storage(operation.results[0].name, pointer.shape, operation.results[0].type.dtype)
        read = self._pointers.visitor(operation, pointer, mask, loaded.set)

        def visit(position: Position) -> None:
            if mask:
                loaded.set(position, other.at(position) if other else build.const(0, loaded.dtype))
            read(position)

        self._in_runs(operation, pointer, mask, loaded.set, visit)
        return [loaded.read()]

    def store(
        self, operation: Operation, pointer: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> list[Tensor]:
        builder, value = current(), value.stored("stored")

        def write(position: Position, place: Load) -> None:
            element = value.formula(position)
            if isinstance(element, Load):
                element = replace(element, type=place.type)
            builder.emit(Assign(place, element, operation.span))

        self._in_runs(
            operation, pointer, mask, write, self._pointers.visitor(operation, pointer, mask, write)
        )
        return []


def _lanes(pointer: Tensor) -> int:
    return math.gcd(pointer.shape[-1], _LONGEST_RUN) if pointer.shape else 1


@contextmanager
def _run(first: Position, lanes: int) -> Iterator[tuple[Coordinate, Position]]:
    with positions([lanes]) as (lane,):
        yield lane, (*first[:-1], here(same(ops.ADD, first[-1].expr, lane.expr)))
