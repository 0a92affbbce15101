"""What a tile kernel does. While it is parsed, each operation stands in the IR as a marker."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal

from ferrule.ir import visit
from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.nodes import Buffer, Effect, Expr, Stmt, Var
from ferrule.lang.core.context import current, error
from ferrule.tile.program import formulas
from ferrule.tile.program.formulas import Apply, Formula, Position, Read, Shape, Variable


@dataclass
class Window:
    """The part of a buffer that a tile covers. The tile's axes are the buffer's last ones."""

    buffer: Buffer
    # A formula gives the index of each of the tile's rows, in place of a first index.
    corner: tuple[Expr | Formula, ...]
    shape: Shape

    @property
    def gathers(self) -> list[Formula]:
        return [x for x in self.corner if isinstance(x, Read | Position | Apply)]

    def scalars(self) -> list[Expr]:
        starts = (x for x in self.corner if not isinstance(x, Read | Position | Apply))
        return [self.buffer.data, *self.buffer.shape, *self.buffer.strides, *starts]

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        self.corner = tuple(
            change(x) if isinstance(x, Read | Position | Apply) else x for x in self.corner
        )


@dataclass(eq=False)
class Operation:
    """Its formulas run over `shape`."""

    shape: Shape

    def formulas(self) -> list[Formula]:
        found: list[Formula] = []

        def collect(formula: Formula) -> Formula:
            found.append(formula)
            return formula

        self.change_formulas(collect)
        return found

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        raise NotImplementedError

    def reads(self) -> list[Read]:
        return formulas.reads(*self.formulas())

    def scalars(self) -> Iterator[Expr]:
        """Every part of the scalar code that it runs."""
        for part in formulas.parts(*self.formulas()):
            yield from part.expressions if isinstance(part, Apply) else ()
        if isinstance(self, Load | Store):
            yield from visit.subexpressions(*self.window.scalars())
        if isinstance(self, Load):
            yield from visit.subexpressions(self.fill)


@dataclass(eq=False)
class Definition(Operation):
    """An operation that writes a variable."""

    target: Variable


@dataclass(eq=False)
class Compute(Definition):
    value: Formula

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        self.value = change(self.value)


@dataclass(eq=False)
class Reduce(Compute):
    """Combines along each axis on which the target has extent 1."""

    kind: Literal["sum", "max", "min"]


@dataclass(eq=False)
class Load(Definition):
    window: Window
    fill: Expr

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        self.window.change_formulas(change)


@dataclass(eq=False)
class Product(Definition):
    """`addend + a @ b`. Each factor is a whole variable, transposed or not, on axes of its own."""

    a: Read
    b: Read
    depth: int
    addend: Formula | None = None

    def __post_init__(self) -> None:
        self.b = replace(self.b)  # So that `is` tells the factors apart, even those of `x @ x`.

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        a, b = change(self.a), change(self.b)
        assert isinstance(a, Read)
        assert isinstance(b, Read)
        self.a, self.b, self.addend = a, replace(b), self.addend and change(self.addend)

    @property
    def accumulates(self) -> bool:
        """Whether it adds to what its target holds."""
        return self.addend == formulas.whole(self.target)


@dataclass(eq=False)
class Store(Operation):
    window: Window
    value: Formula
    adds: bool = False  # Atomically.

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        self.window.change_formulas(change)
        self.value = change(self.value)


@dataclass(eq=False)
class Extract(Operation):
    """Gives the one element of a tile to a scalar variable."""

    scalar: Var
    value: Formula

    def change_formulas(self, change: Callable[[Formula], Formula]) -> None:
        self.value = change(self.value)


@dataclass(frozen=True, eq=False)
class _Marker(Intrinsic):
    operation: Operation | None = None


is_recording: ContextVar[bool] = ContextVar("is_recording", default=False)


def require_tile_kernel() -> None:
    if not is_recording.get():
        raise error("tiles exist only in the body of `for ... in tile.blocks(...)`")


def record(operation: Operation) -> None:
    require_tile_kernel()
    builder, marker = current(), _Marker("tile", "", "", where="device", operation=operation)
    outputs = (operation.scalar,) if isinstance(operation, Extract) else ()
    builder.emit(Effect(marker, outputs, (), builder.span))


def operation_of(stmt: Stmt) -> Operation | None:
    return stmt.op.operation if isinstance(stmt, Effect) and isinstance(stmt.op, _Marker) else None
