"""What parameters and variables are annotated with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.ir.types import DType
from ferrule.lang.core.buffers import as_sequence
from ferrule.lang.core.values import as_dtype


class BufferType:
    """A tensor parameter: `T.Buffer((256,), "float32")`.

    An extent is an int, a size such as `T.int64("n")`, or a quoted name, which declares an int32
    size. In a `@T.jit` function, a shape or dtype that is None is taken from the argument, and so
    are both with a bare `T.Buffer`. `align` is the alignment in bytes that calls must have; by
    default it is that of the kernel's widest access.
    """

    def __init__(self, shape: Any = None, dtype: Any = "float32", *, align: int = -1) -> None:
        self.shape = None if shape is None else as_sequence(shape)
        self.dtype: DType | None = None if dtype is None else as_dtype(dtype)
        self.align = align

    def __class_getitem__(cls, key: Any) -> BufferType:
        return cls(*key)


@dataclass(frozen=True)
class HandleType:
    """A tensor parameter that `T.match_buffer` describes, or the type of a pointer."""

    dtype: str | None = None
    scope: str = "global"

    def __call__(self, dtype: str | None = None, scope: str = "global") -> HandleType:
        return HandleType(dtype, scope)


@dataclass(frozen=True)
class LetType:
    """`x: T.let = value` names a value that cannot change."""

    type: Any = None

    def __getitem__(self, dtype: Any) -> LetType:
        return LetType(dtype)


class ConstexprType:
    """A parameter of a `@T.jit` function whose value is fixed while compiling."""


@dataclass(frozen=True)
class OptionalType:
    """A parameter of a `@T.jit` function that is dropped when it is given as None."""

    annotation: Any

    def __class_getitem__(cls, annotation: Any) -> OptionalType:
        return cls(annotation)
