"""Threads move tiles between global memory, shared memory and their registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from ferrule import lang as T
from ferrule.ir import build
from ferrule.ir.target import Target
from ferrule.lang.core.values import Index, Value
from ferrule.tile.emit import assign, every, let, loop, otherwise, unrolled, when
from ferrule.tile.gpu.layouts import Layout, Team, register_counts, run_of
from ferrule.tile.gpu.registers import Registers, vector_of
from ferrule.tile.gpu.shared import CHUNK, SharedTile
from ferrule.tile.program.facts import Facts
from ferrule.tile.program.formulas import Formula
from ferrule.tile.program.operations import Load, Store, Window
from ferrule.tile.program.windows import Bounds, at_position

# An element of a formula, from the number of its register along each axis.
Evaluator: TypeAlias = Callable[[Formula, Sequence[Index]], Value]


def _vectors_or_elements(
    bounds: Bounds, layout: Layout, facts: Facts, move: Callable[[int], None]
) -> None:
    dtype = bounds.window.buffer.dtype
    run = 1 if dtype.is_bool else run_of(layout, CHUNK // dtype.bytes)
    is_wide = bounds.allows_vectors(run, facts)
    if run == 1 or is_wide.expr == build.FALSE:
        move(1)
        return
    with when(is_wide):
        move(run)
    with otherwise():
        move(1)


def _place(
    bounds: Bounds, team: Team, layout: Layout, index: Sequence[Index], element: Evaluator
) -> tuple[list[Value], Value]:
    position = [let("at", x) for x in team.positions(layout, index)]
    indices, has_row = bounds.locate(position, lambda row: element(row, index))
    return indices, every(bounds.holds(position), has_row)


def load_registers(
    load: Load, registers: Registers, team: Team, facts: Facts, element: Evaluator, target: Target
) -> None:
    bounds, layout, fill = Bounds(load.window), registers.layout, Value(load.fill)

    def read(index: Sequence[Index], run: int = 1) -> Value:
        indices, is_inside = _place(bounds, team, layout, index, element)
        vector = vector_of(registers.dtype, run)
        value = T.local_scalar(vector)
        assign(value, T.cast(fill, vector))
        with when(is_inside):
            assign(value, bounds.buffer.vload(indices, vector))
        return value

    def move(run: int) -> None:
        if run == 1:
            registers.fill(read, target)
            return
        with unrolled(registers.counts, run) as index:
            registers.set_run(index, read(index, run))

    _vectors_or_elements(bounds, layout, facts, move)


def store_registers(
    store: Store, layout: Layout, team: Team, facts: Facts, element: Evaluator, target: Target
) -> None:
    bounds, values = Bounds(store.window), Registers("stored", store.window.buffer.dtype, layout)
    values.fill(lambda index: element(store.value, index), target)

    def move(run: int) -> None:
        with unrolled(register_counts(layout), run) as index:
            indices, is_inside = _place(bounds, team, layout, index, element)
            with when(is_inside):
                if store.adds:
                    T.cuda.atomic_add(bounds.buffer.ptr_to(indices), values(index))
                else:
                    bounds.buffer.vstore(indices, values.get_run(index, run))

    with when(team.is_owner(layout)):
        if store.adds:
            move(1)
        else:
            _vectors_or_elements(bounds, layout, facts, move)


@contextmanager
def _chunks(tile: SharedTile, team: Team, unroll: bool) -> Iterator[list[Value]]:
    """The row and the first column of each chunk that falls to this thread."""
    run = CHUNK // tile.dtype.bytes
    rows, across = tile.shape[0], tile.shape[1] // run
    turns = math.ceil(rows * across / team.size)
    with loop("turn", 0, turns, unroll=unroll) as turn:
        if (
            team.size % across == 0
        ):  # Written so that each turn's address is the first's plus a constant.
            row, column = team.thread // across + turn * (team.size // across), team.thread % across
        else:
            row, column = divmod(team.thread + turn * team.size, across)
        with when(rows * across % team.size == 0 or row < rows):
            yield [let("row", row), let("column", column * run)]


def copy_to_shared(
    window: Window, tile: SharedTile, team: Team, facts: Facts, *, is_unrolled: bool
) -> None:
    """Start the copy, with zeros outside the buffer. It is complete after `cp.async.wait_*`."""
    bounds, run = Bounds(window), CHUNK // tile.dtype.bytes
    copy = T.ptx.cp.async_.cg.shared.global_

    def locate(position: Sequence[Index]) -> tuple[list[Value], Value]:
        return bounds.locate(position, lambda row: at_position(row, position))

    def copy_chunks(*, is_interior: bool) -> None:
        with _chunks(tile, team, is_interior) as position:
            indices, has_row = locate(position)
            is_inside = every(has_row, is_interior or bounds.holds(position))
            size = [] if is_inside.expr == build.TRUE else [T.Select(is_inside, T.uint32(CHUNK), 0)]
            copy(tile.pointer(position), bounds.buffer.ptr_to(indices), CHUNK, *size)

    def copy_elements() -> None:
        with _chunks(tile, team, False) as (row, column):
            indices, has_row = locate([row, column])
            lanes = []
            for i in range(run):
                source = bounds.buffer[(*indices[:-1], indices[-1] + i)]
                is_inside = every(has_row, bounds.holds([row, column + i]))
                lanes.append(let("lane", T.Select(is_inside, source, T.cast(0, source.dtype))))
            tile.run_at([row, column], run)[0] = T.vector(*lanes)

    is_wide = let("is_aligned", bounds.allows_vectors(run, facts))
    if is_wide.expr == build.FALSE:
        copy_elements()
        return
    with when(every(is_unrolled, is_wide, bounds.is_interior)):
        if is_unrolled:
            copy_chunks(is_interior=True)
    with otherwise():
        with when(is_wide):
            copy_chunks(is_interior=False)
        with otherwise():
            copy_elements()
