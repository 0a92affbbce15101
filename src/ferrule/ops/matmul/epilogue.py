"""From a float32 sum to the result: alpha, beta * c and the output's type.

The types of c and of the output are run-time values here, which keeps the kernels few.
"""

from __future__ import annotations

from typing import Any

import ferrule
from ferrule import lang as T
from ferrule.ir.types import MAX_RANK

DTYPES = ("float32", "float16", "bfloat16")
_THREADS = 256


@T.meta_class
class _AnyFloats:
    """A flat tensor of one of DTYPES."""

    def __init__(self, raw: Any, which: Any) -> None:
        self.raw, self.which = raw, which

    def view(self, dtype: Any) -> Any:
        pointer = T.reinterpret(T.handle(dtype), self.raw.data)
        return T.decl_buffer(
            (self.raw.size // (4 if dtype == "float32" else 2),), dtype, data=pointer
        )

    @T.inline
    def load(self, index: Any) -> Any:
        if self.which == 0:
            return self.view("float32")[index]
        if self.which == 1:
            return T.float32(self.view("float16")[index])
        return T.float32(self.view("bfloat16")[index])

    @T.inline
    def store(self, index: Any, value: Any) -> None:
        for which, dtype in enumerate(DTYPES):
            if self.which == which:
                self.view(dtype)[index] = value


def _any_floats(tensor: Any) -> _AnyFloats:
    return _AnyFloats(
        tensor.raw, sum(tensor.has_dtype(dtype) * i for i, dtype in enumerate(DTYPES))
    )


@T.meta_class
class Epilogue:
    """Made in host code, and used in kernels."""

    def __init__(self, plugin: Any, c: Any, y: Any) -> None:
        self.alpha, self.beta = plugin.alpha, plugin.beta
        self.channels = y.shape[-1]
        self.y = _any_floats(y)
        self.c = None if c is None else _any_floats(c)
        if c is not None:
            self.c_columns, self.c_rows = c.shape[-1], T.prod(c.shape[:-1])
            self.row_of_c = _rows_of_c(c, y)
            self.is_mapped = self.row_of_c.size > 0

    @T.inline
    def start_of_c(self, token: Any) -> Any:
        row = self.row_of_c[token] if self.is_mapped else token if self.c_rows > 1 else 0
        return row * self.c_columns

    @T.inline
    def finish(self, token: Any, channel: Any, product: Any) -> Any:
        result = self.alpha * product
        if self.c is not None and self.beta != 0:  # With beta = 0, even a NaN in c is ignored.
            column = channel if self.c_columns > 1 else 0
            result += self.beta * self.c.load(self.start_of_c(token) + column)
        return result

    @T.inline
    def store(self, token: Any, channel: Any, product: Any) -> None:
        self.y.store(T.int64(token) * self.channels + channel, self.finish(token, channel, product))


@T.inline
def _rows_of_c(c: Any, y: Any) -> Any:
    """For a c that broadcasts along only some leading axes, the row of it for each row of y."""
    tokens, own = T.prod(y.shape[:-1]), T.prod(c.shape[:-1])
    rows = ferrule.workspace((0 if own == 1 or own == tokens else tokens,), "int64")
    _map_rows(rows, *(T.vector(*(t.shape[-2 - axis] for axis in range(MAX_RANK))) for t in (c, y)))
    return rows


@T.jit
def _map_rows(rows: T.Buffer, c_extents: T.int64x8, y_extents: T.int64x8) -> None:
    T.device_entry()
    token = T.cta_id([T.ceildiv(rows.size, _THREADS)]) * _THREADS + T.thread_id([_THREADS])
    if token < rows.size:
        rest, row, stride = token, T.int64(0), T.int64(1)
        for axis in T.serial(MAX_RANK, unroll=False):
            row += rest % y_extents[axis] % c_extents[axis] * stride
            rest //= y_extents[axis]
            stride *= c_extents[axis]
        rows[token] = row
