"""Lowers a tile program for the CPU: a thread for each tile, in loops that get vectorised."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from ferrule import lang as T
from ferrule.ir.nodes import Allocate, Assign
from ferrule.ir.target import Target
from ferrule.ir.types import INT64, DType
from ferrule.lang.core.context import current
from ferrule.lang.core.values import Index, Value
from ferrule.tile.cpu_products import add_product
from ferrule.tile.emit import at_depth, every, loop, unchecked_arrays, when
from ferrule.tile.grid import Grid
from ferrule.tile.program import formulas
from ferrule.tile.program.formulas import Formula, Position, Read, Shape, Variable
from ferrule.tile.program.operations import Compute, Extract, Load, Product, Reduce, Store
from ferrule.tile.program.tree import Node, Program
from ferrule.tile.program.windows import Bounds

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": lambda a, b: a + b,
    "max": T.max,
    "min": T.min,
}


def lower_for_cpu(program: Program, grid: Grid, target: Target) -> None:
    T.thread_id([1])
    grid.enter(T.cta_id([grid.tiles]))
    own = {node.statement.var for node in program.nodes if isinstance(node.statement, Allocate)}
    with unchecked_arrays(but=own):
        _Lowering(program, target).block(program.body)


@contextmanager
def _loops(counts: Sequence[Index], firsts: Sequence[Index] | None = None) -> Iterator[list[Value]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(loop("i", first, first + count, dtype=INT64))
            for first, count in zip(firsts or [0] * len(counts), counts, strict=True)
        ]


class _Lowering:
    def __init__(self, program: Program, target: Target) -> None:
        self._vector_bytes = target.vector_bytes
        self._arrays: dict[Variable, T.Buffer] = {}
        self._depth = len(current().frames)
        self._spares: dict[tuple[str, str], T.Buffer] = {}
        # Variables take turns in an array, so that the tiles of a kernel stay in the cache.
        busy_until: defaultdict[tuple[int, DType], list[tuple[int, T.Buffer]]] = defaultdict(list)
        for variable in program.writers:
            first, last = program.lifetime(variable)
            pool = busy_until[size := math.prod(variable.shape), variable.dtype]
            free = next((i for i, (end, _) in enumerate(pool) if end < first), None)
            current().name_hint = variable.name
            array = (
                T.alloc_local((size,), str(variable.dtype)) if free is None else pool.pop(free)[1]
            )
            pool.append((last, array))
            self._arrays[variable] = array.view(variable.shape)
        current().name_hint = ""

    def block(self, nodes: list[Node]) -> None:
        builder = current()
        for node in nodes:
            builder.span = node.statement.span
            match operation := node.operation:
                case Reduce():
                    self._reduce(operation)
                case Compute():
                    self._compute(self._arrays[operation.target], operation.value)
                case Load():
                    self._load(operation)
                case Store():
                    self._store(operation)
                case Product():
                    self._multiply(operation)
                case Extract():
                    value = self._element(operation.value, [0] * len(operation.shape))
                    builder.emit(Assign(operation.scalar, value.expr, builder.span))
                case _:
                    node.emit(self.block)

    def _element(self, formula: Formula, position: Sequence[Index]) -> Value:
        def leaf(part: Read | Position) -> Value:
            if isinstance(part, Position):
                return T.int32(position[part.axis])
            index = tuple(0 if axis is None else position[axis] for axis in part.axes)
            return self._arrays[part.variable][index]

        return formulas.evaluate(formula, leaf)

    def _compute(self, array: T.Buffer, formula: Formula) -> None:
        with _loops(array.shape) as position:
            array[tuple(position)] = self._element(formula, position)

    @contextmanager
    def _inside(self, bounds: Bounds) -> Iterator[tuple[list[Value], tuple[Value, ...]]]:
        """Each position of a tile that lies in the buffer, with its indices there."""
        with when(bounds.exists), _loops(bounds.counts, bounds.firsts) as position:
            indices, has_row = bounds.locate(position, lambda row: self._element(row, position))
            with when(has_row):
                yield position, tuple(indices)

    def _load(self, load: Load) -> None:
        bounds, array = Bounds(load.window), self._arrays[load.target]
        with when(every(bounds.is_interior, not load.window.gathers) ^ True):
            self._compute(array, formulas.constant(load.fill))
        with self._inside(bounds) as (position, indices):
            array[tuple(position)] = bounds.buffer[indices]

    def _store(self, store: Store) -> None:
        bounds = Bounds(store.window)
        with self._inside(bounds) as (position, indices):
            value = self._element(store.value, position)
            if store.adds:
                T.cuda.atomic_add(bounds.buffer.ptr_to(indices), value)
            else:
                bounds.buffer[indices] = value

    def _reduce(self, reduce: Reduce) -> None:
        array, dtype = self._arrays[reduce.target], reduce.target.dtype
        combine = COMBINE[reduce.kind]
        # Any number beats NaN, so that is where the extremes of floats start.
        neutral = {"sum": 0, "max": dtype.lowest, "min": dtype.highest}[reduce.kind]
        start = T.cast(math.nan if dtype.is_float and reduce.kind != "sum" else neutral, str(dtype))
        self._compute(array, formulas.constant(start.expr))

        def add(position: Sequence[Index], value: Value) -> None:
            kept = zip(position, reduce.target.shape, strict=True)
            index = tuple(at if extent > 1 else 0 for at, extent in kept)
            array[index] = combine(array[index], value)

        lanes = math.gcd(reduce.shape[-1], self._vector_bytes // dtype.bytes)
        if reduce.target.shape[-1] > 1 or lanes == 1:
            with _loops(reduce.shape) as position:
                add(position, self._element(reduce.value, position))
            return
        # The compiler may not reorder a sum of floats, so each lane has one of its own.
        with when(True), _loops(reduce.shape[:-1]) as row:
            totals = T.alloc_local((lanes,), str(dtype))
            self._compute(totals, formulas.constant(start.expr))
            with (
                loop("column", 0, reduce.shape[-1], lanes, dtype=INT64) as column,
                loop("lane", 0, lanes, unroll=False, dtype=INT64) as lane,
            ):
                value = self._element(reduce.value, [*row, column + lane])
                totals[lane] = combine(totals[lane], value)
            while lanes := lanes // 2:
                with loop("lane", 0, lanes, unroll=False, dtype=INT64) as lane:
                    totals[lane] = combine(totals[lane], totals[lane + lanes])
            add([*row, 0], totals[0])

    def _spare(self, use: str, shape: Sequence[int], dtype: str) -> T.Buffer:
        """Room for a copy of a factor. The products of a kernel take turns in it."""
        size, key = math.prod(shape), (use, dtype)
        if key not in self._spares or self._spares[key].size < size:
            with at_depth(self._depth):
                self._spares[key] = T.alloc_local((size,), dtype)
        return self._spares[key][:size].view(shape)

    def _widened(self, use: str, factor: Read, shape: Shape, dtype: DType) -> T.Buffer:
        """A factor in the type of the sums. Its memory keeps its order."""
        array = self._arrays[factor.variable]
        if factor.variable.dtype != dtype:
            narrow, array = array, self._spare(use, factor.variable.shape, str(dtype))
            with _loops([narrow.size]) as (i,):
                array.view(-1)[i] = narrow.view(-1)[i]
        is_transposed = factor.axes[0] == 1 or factor.axes[1] == 0
        return array.permute(1, 0) if is_transposed else array.view(shape)

    def _multiply(self, product: Product) -> None:
        (rows, columns), depth, dtype = product.shape, product.depth, product.target.dtype
        sums = self._arrays[product.target]
        if not product.accumulates:
            self._compute(sums, product.addend or formulas.constant(T.cast(0, str(dtype)).expr))
        with when(True):
            a = self._widened("left", product.a, (rows, depth), dtype)
            b = self._widened("right", product.b, (depth, columns), dtype)
            add_product(sums, a, b, self._vector_bytes, partial(self._spare, "packed"))
