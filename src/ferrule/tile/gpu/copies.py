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


class _Runs:
    """Shares out a tile among a team in runs of columns, with neighbours on adjacent runs."""

    def __init__(self, tile: SharedTile, team: Team, run: int) -> None:
        self._team, self._run = team, run
        self._rows, self._across = tile.shape[0], tile.shape[1] // run
        self.turns = math.ceil(self._rows * self._across / team.size)

    @contextmanager
    def at(self, turn: Index) -> Iterator[list[Value]]:
        """The row and the first column of this thread's run, if it has one in that turn."""
        thread, size, across = self._team.thread, self._team.size, self._across
        if size % across == 0:  # Then each turn's address is the first's plus a constant.
            row, column = thread // across + turn * (size // across), thread % across
        else:
            row, column = divmod(thread + turn * size, across)
        with when(self._rows * across % size == 0 or row < self._rows):
            yield [let("row", row), let("column", column * self._run)]


def copy_to_shared(
    window: Window, tile: SharedTile, team: Team, facts: Facts, *, is_unrolled: bool, batch: int
) -> None:
    """Start the copy, with zeros outside the buffer. It is complete after `cp.async.wait_*`.

    Rows that are not aligned pass through registers, `batch` words at a time.
    """
    bounds, size = Bounds(window), tile.dtype.bytes

    def locate(position: Sequence[Index]) -> tuple[list[Value], Value]:
        return bounds.locate(position, lambda row: at_position(row, position))

    def copy_chunks(team: Team, *, is_interior: bool) -> None:
        runs, copy = _Runs(tile, team, CHUNK // size), T.ptx["cp.async.cg.shared.global.L2::128B"]
        with loop("turn", 0, runs.turns, unroll=is_unrolled) as turn, runs.at(turn) as position:
            indices, has_row = locate(position)
            is_inside = every(has_row, is_interior or bounds.holds(position))
            read = [] if is_inside.expr == build.TRUE else [T.Select(is_inside, T.uint32(CHUNK), 0)]
            copy(tile.pointer(position), bounds.buffer.ptr_to(indices), CHUNK, *read)

    def copy_words(team: Team) -> None:
        runs = _Runs(tile, team, run := max(4 // size, 1))
        count = math.gcd(runs.turns, batch)
        with loop("turn", 0, runs.turns, count, unroll=False) as first:
            elements = T.alloc_local((count, run), str(tile.dtype))
            with unrolled([count, run]) as (i, j), runs.at(first + i) as (row, column):
                indices, has_row = locate([row, column + j])
                is_inside = every(has_row, bounds.holds([row, column + j]))
                zero = T.cast(0, str(tile.dtype))
                elements[i, j] = T.Select(is_inside, bounds.buffer[tuple(indices)], zero)
            with unrolled([count]) as (i,), runs.at(first + i) as position:
                word = T.vector(*elements[i, :]) if run > 1 else elements[i, 0]
                tile.run_at(position, run)[0] = word

    is_wide = let("is_aligned", bounds.allows_vectors(CHUNK // size, facts))
    if is_wide.expr == build.FALSE:
        copy_words(team)
        return
    with when(every(is_unrolled, is_wide, bounds.is_interior)):
        if is_unrolled:
            copy_chunks(team, is_interior=True)
    with otherwise():
        rare = team.unhoisted()
        with when(is_wide):
            copy_chunks(rare, is_interior=False)
        with otherwise():
            copy_words(rare)
