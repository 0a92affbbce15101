"""The whole IR. Expressions are pure; everything with an effect is a statement."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar, dataclass_transform

from ferrule.errors import Span
from ferrule.ir.types import INT32, DType, Number, Pointer, Type

if TYPE_CHECKING:
    from ferrule.ir.intrinsic import Intrinsic

_Node = TypeVar("_Node")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def node(*, eq: bool = True) -> Callable[[type[_Node]], type[_Node]]:
    """The type checker keeps it immutable. A frozen dataclass takes three times as long to make."""
    return dataclass(slots=True, eq=eq, unsafe_hash=eq)


@node(eq=False)
class Const:
    value: Number
    type: DType

    def __eq__(self, other: object) -> bool:
        # Python calls -0.0 equal to 0.0, and NaN different from itself.
        return isinstance(other, Const) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[object, DType]:
        return self.value.hex() if isinstance(self.value, float) else self.value, self.type


@node(eq=False)
class Var:
    """A variable. Its identity matters; its name is only for people."""

    name: str
    type: Type


@node()
class Text:
    """A string operand, which only ever reaches generated code as a literal."""

    value: str
    type: Pointer


@node()
class Call:
    """A pure intrinsic applied to operands that passed its type rule."""

    op: Intrinsic
    args: tuple[Expr, ...]
    type: Type


@node(eq=False)
class Buffer:
    """A view of the memory at `data`. Its shape and strides never change, and count elements."""

    name: str
    data: Var
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    # For the checker: the index and the extent of each axis that indexing has taken away.
    fixed_axes: tuple[tuple[Expr, Expr], ...] = ()


@node()
class Load:
    """An element, or several adjacent ones when `type` has more lanes than the buffer."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    type: DType
    span: Span = field(compare=False)


@node()
class Address:
    buffer: Buffer
    indices: tuple[Expr, ...]
    type: Pointer


Expr: TypeAlias = Const | Var | Text | Call | Load | Address
Place: TypeAlias = Var | Load
_ONE = Const(1, INT32)


@node()
class Let:
    """Declares `var` for the rest of the enclosing body; uninitialised without a value."""

    var: Var
    value: Expr | None
    span: Span


@node()
class Assign:
    place: Place
    value: Expr
    span: Span


@node()
class Allocate:
    """Declares `var` as a pointer to `count` new elements in its scope.

    Global memory can be allocated by host code only, where it comes from the call's workspace.
    """

    var: Var
    count: Expr
    align: int
    span: Span
    # False for a local array that a lowering made, and indexes rightly whatever the user wrote.
    is_checked: bool = True


@node()
class Effect:
    """An intrinsic that synchronises, touches memory or writes its results to `outputs`."""

    op: Intrinsic
    outputs: tuple[Place, ...]
    args: tuple[Expr, ...]
    span: Span


@node()
class Fail:
    """Reports a failure and carries on. Only host code can put values in the message."""

    status: Literal["argument", "assert", "overflow"]
    message: tuple[Expr, ...]
    span: Span


@node()
class If:
    condition: Expr
    then: Body
    otherwise: Body
    span: Span


@node()
class For:
    """A loop over Python's `range(start, stop, step)`, whose bounds do not change while it runs."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    unroll: bool | int | None
    body: Body
    span: Span


@node()
class While:
    condition: Expr
    body: Body
    span: Span


@node(eq=False)
class Label:
    name: str


@node()
class Block:
    """A scope that a `Jump` can leave, which is how inlined code returns."""

    label: Label
    body: Body
    span: Span


@node()
class Jump:
    """`return` ends the thread in a kernel, and the whole call in host code."""

    to: Literal["break", "continue", "return"] | Label
    span: Span


@node()
class LaunchOptions:
    min_blocks_per_multiprocessor: int | None = None
    max_registers: int | None = None
    is_parallel_loop: bool = False  # Each block is one iteration, in one thread.


@node()
class Launch:
    """Runs `body` once per thread. The host variables that it reads become its parameters."""

    name: str
    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    dynamic_shared_bytes: Expr
    options: LaunchOptions
    body: Body
    span: Span
    cluster_size: Expr = _ONE


Stmt: TypeAlias = Let | Assign | Allocate | Effect | Fail | If | For | While | Block | Jump | Launch
Body: TypeAlias = tuple[Stmt, ...]


@node()
class TensorParam:
    """A tensor parameter. Variables in its shape take their values from the argument."""

    buffer: Buffer
    align: int | None  # In bytes. None stands for the widest access in the function.
    span: Span
    is_flat: bool = False  # It takes a tensor of any rank, as one row.


@node()
class Function:
    """Host code that launches kernels. One without parameters reads the call's slots instead."""

    name: str
    params: tuple[TensorParam | Var, ...]
    body: Body
    span: Span
