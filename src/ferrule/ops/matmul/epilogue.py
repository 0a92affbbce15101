"""The epilogue: from a float32 sum to the result, with alpha, beta * c and the output's type.

The types of c and of the output are run-time values here, so they do not multiply the variants.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import ferrule
from ferrule import lang as T
from ferrule.ops.annotations import Index, Numeric
from ferrule.ops.limits import MAX_RANK

if TYPE_CHECKING:
    from ferrule.ops.matmul.plugin import MatmulShapes

DTYPES = ("float32", "float16", "bfloat16")
_THREADS = 256


class FloatTensor(Protocol):
    """The part of a plugin's tensor that can be used without compiling a variant for its type."""

    shape: tuple[Index, ...]
    raw: T.Buffer

    def has_dtype(self, dtype: str) -> T.Value: ...


@T.meta_class
class AnyFloats:
    """A flat tensor whose type, `DTYPES[dtype_index]`, is known only at run time."""

    def __init__(self, raw: T.Buffer, dtype_index: Index) -> None:
        self.raw, self.dtype_index = raw, dtype_index

    def view(self, dtype: str) -> T.Buffer:
        pointer = T.reinterpret(T.handle(dtype), self.raw.data)
        return T.decl_buffer(
            (self.raw.size // (4 if dtype == "float32" else 2),), dtype, data=pointer
        )

    def matrix(self, dtype: str, rows: Index, columns: Index) -> T.Buffer:
        """It has no rows unless that is the tensor's type."""
        shape = T.Select(self.dtype_index == DTYPES.index(dtype), rows, 0), columns
        return T.decl_buffer(shape, dtype, data=T.reinterpret(T.handle(dtype), self.raw.data))

    @T.inline
    def load(self, index: Index) -> T.Value:
        if self.dtype_index == 0:
            return self.view("float32")[index]
        if self.dtype_index == 1:
            return T.float32(self.view("float16")[index])
        return T.float32(self.view("bfloat16")[index])

    @T.inline
    def store(self, index: Index, value: Numeric) -> None:
        for dtype_index, dtype in enumerate(DTYPES):
            if self.dtype_index == dtype_index:
                self.view(dtype)[index] = value


def any_floats(tensor: FloatTensor) -> AnyFloats:
    return AnyFloats(tensor.raw, sum(tensor.has_dtype(dtype) * i for i, dtype in enumerate(DTYPES)))


@T.meta_class
class Epilogue:
    """Scales a sum, adds its element of c, and stores it. Made in host code for the kernels."""

    def __init__(
        self, plugin: MatmulShapes, c: FloatTensor, y: FloatTensor, *, applies_alpha: bool = True
    ) -> None:
        self.alpha, self.beta = plugin.alpha if applies_alpha else 1.0, plugin.beta
        self.channels = y.shape[-1]
        self.y, self.c = any_floats(y), any_floats(c)
        self.c_columns, self.c_rows = c.shape[-1], T.prod(c.shape[:-1])
        self.row_of_c = _rows_of_c(c, y)
        self.is_mapped = self.row_of_c.size > 0

    @T.inline
    def start_of_c(self, token: Index) -> Index:
        row = self.row_of_c[token] if self.is_mapped else token if self.c_rows > 1 else 0
        return row * self.c_columns

    @T.inline
    def finish(self, token: Index, channel: Index, product: Numeric) -> Numeric:
        result = self.alpha * product
        if self.beta != 0:  # Otherwise c may be absent, and even a NaN in it is ignored.
            column = channel if self.c_columns > 1 else 0
            result += self.beta * self.c.load(self.start_of_c(token) + column)
        return result

    @T.inline
    def store(self, token: Index, channel: Index, product: Numeric) -> None:
        self.y.store(T.int64(token) * self.channels + channel, self.finish(token, channel, product))

    @T.inline
    def store_four(self, token: T.Value, channel: T.Value, products: T.Value) -> None:
        """A vector of sums from a channel that is a multiple of 4. The last ones may not exist."""
        if self.channels % 4 == 0 and T.is_aligned(self.y.raw, 16):
            results = T.vector(*[self.finish(token, channel + i, products[i]) for i in range(4)])
            for dtype_index, dtype in enumerate(DTYPES):
                if self.y.dtype_index == dtype_index:
                    at = token * self.channels + channel
                    self.y.view(dtype).vstore([at], T.cast(results, f"{dtype}x4"))
        else:
            rest = products
            for i in T.serial(T.min(self.channels - channel, 4), unroll=False):
                self.store(token, channel + i, rest[0])
                rest = T.vector(*[rest[j] for j in (1, 2, 3, 0)])  # `rest[i]` takes local memory.


@T.inline
def _rows_of_c(c: FloatTensor, y: FloatTensor) -> T.Buffer:
    """For a c that broadcasts along only some leading axes, the row of it for each row of y.

    The map is empty when c has one row, or as many as y.
    """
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
