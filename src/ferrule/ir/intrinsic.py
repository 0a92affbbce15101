"""What an intrinsic is: a type rule, both lowerings, a reference meaning and a docstring."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeAlias

from ferrule.errors import FerruleError
from ferrule.ir.binaries import Binary
from ferrule.ir.types import DType, Kind, Number, Type

if TYPE_CHECKING:
    from ferrule.lang.core.values import Value

Bounds: TypeAlias = tuple[int, int]
P = ParamSpec("P")
Order: TypeAlias = Literal["relaxed", "acquire", "release", "acq_rel"]
# What an effect means to the checker, besides its accesses.
Sync: TypeAlias = Literal[
    "block_barrier",  # The whole block must reach this very statement.
    "warp_aligned",  # Each warp must reach this very statement, with all its lanes.
    "warp_barrier",  # Orders memory among the lanes that meet.
    "fence",
    "block_fence",
    "grid_wait",  # For the kernel before this one to end.
    "commit_copies",
    "wait_copies",  # For all but as many groups as its operand says, or for every copy.
]


@dataclass(frozen=True, slots=True)
class Promoted:
    """All operands are converted to one common type, which is also the default result."""

    kinds: tuple[Kind, ...]
    result: DType | None = None
    # Operands of another kind are converted to this type; without it they are refused.
    otherwise: DType | None = None


@dataclass(frozen=True, slots=True)
class Signature:
    """Each operand has one fixed type."""

    operands: tuple[DType, ...]
    result: DType | None


@dataclass(frozen=True, slots=True)
class Access:
    """What an effect does to the memory behind one of its operands."""

    operand: int
    mode: Literal["read", "write", "atomic"]
    bytes: int | None = None  # The size of the pointee when None.
    # The operand, if there is one, that says how many of those bytes are really touched.
    limit_operand: int | None = None
    # Only the emulation knows which bytes are touched, and it tells the checker itself.
    is_reported: bool = field(default=False, kw_only=True)
    # Makes a read or a write atomic too. An atomic update without one is relaxed.
    order: Order | None = None
    is_block_scoped: bool = False
    # A write that is not complete until the thread has waited for it.
    is_asynchronous: bool = False
    # The operand is ignored in the lanes from this one on.
    lanes: int = 32


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """An operation of the IR.

    In the templates, `$0` is the first operand (an effect's outputs come first), `$*` all of
    them, `$T` the result's type and `$f` the suffix of C's float32 math functions.
    """

    name: str
    cuda: str
    cpu: str
    # None for operations that only the language's own code builds, with explicit types.
    rule: Promoted | Signature | None = None
    reference: Callable[..., Number] | None = None
    # Of a C++ operator, where larger binds tighter. None for anything shaped like a call.
    precedence: int | None = None
    # The lowering for whole vectors. Without one, the operation is applied to each lane.
    vector: str | None = None
    # The bounds of an integer result in exact arithmetic, from those of the operands.
    bounds: Callable[..., Bounds | None] | None = None
    accesses: tuple[Access, ...] = ()
    # Whether the thread may have to wait for others in its block, so that the CPU needs fibers.
    waits: bool = False
    where: Literal["anywhere", "device", "host"] = "anywhere"
    min_arch: int = field(default=0, kw_only=True)
    sync: Sync | None = field(default=None, kw_only=True)
    only_arch: str = field(default="", kw_only=True)
    # Whether an effect reads its outputs too.
    updates_outputs: bool = field(default=False, kw_only=True)
    # A user's own CUDA C++ that the templates need, to be put before the kernels.
    user_source: str = field(default="", kw_only=True)
    # The .cu file whose kernels it holds. Without one, it is text in the Python file of the call.
    user_file: str = field(default="", kw_only=True)
    # The compiled kernel that stands for the whole launch which holds this effect.
    binary: Binary | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return self.name


def render(template: str, operands: Sequence[str], result: str, suffix: str) -> str:
    """Fill in a template. Operands are inserted once and never scanned again."""
    every = ", ".join(operands) if "$*" in template else ""
    return _as_format(template).format(*operands, every=every, T=result, f=suffix)


@functools.lru_cache(maxsize=4096)
def _as_format(template: str) -> str:
    escaped = template.replace("{", "{{").replace("}", "}}").replace("$*", "{every}")
    return re.sub(r"\$(\d+|[Tf])", r"{\1}", escaped)


def pointee_bytes(access: Access, pointer: Type) -> int:
    """How many bytes an access touches."""
    assert not isinstance(pointer, DType)
    return access.bytes or pointer.pointee.bytes


# The language sets this while it parses, so that an intrinsic can be called as `T.name(...)`.
active_applier: ContextVar[Callable[..., Any]] = ContextVar("active_applier")


def intrinsic(
    rule: Promoted | Signature, *, cuda: str, cpu: str | None = None, **traits: Any
) -> Callable[[Callable[P, Any]], Callable[P, Value]]:
    """Define a pure function of the language. The decorated body is its reference meaning."""

    def define(reference: Callable[P, Any]) -> Callable[P, Value]:
        op = Intrinsic(reference.__name__, cuda, cpu or cuda, rule, reference, **traits)
        signature = inspect.signature(reference)

        @functools.wraps(reference)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            apply = active_applier.get(None)
            if apply is None:
                raise FerruleError(f"T.{op.name}() can only be called inside a kernel")
            return apply(op, *signature.bind(*args, **kwargs).args)

        public = [p for p in signature.parameters.values() if not p.name.startswith("_")]
        call.__dict__["__signature__"] = signature = signature.replace(parameters=public)
        call.__dict__["op"] = op
        return call

    return define


def op_of(function: Callable[..., Any]) -> Intrinsic:
    """The operation behind a function made by `intrinsic`."""
    op: Intrinsic = function.__dict__["op"]
    return op
