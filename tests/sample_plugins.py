"""Small plugins that between them use every part of the plugin ABI."""

from typing import Literal

import numpy as np

import ferrule
from ferrule import TensorSpec
from ferrule import lang as T


@T.jit
def affine(
    x: T.Buffer(("m", "n"), None), b: T.Buffer(("n",)), y: T.Buffer(("m", "n"), None), a: T.float32
):
    m, n = x.shape
    T.device_entry()
    row = T.cta_id([m])
    thread = T.thread_id([32])
    for i in range(thread, n, 32):
        y[row, i] = a * x[row, i] + b[i]


@ferrule.plugin(namespace="samples")
class Affine:
    """y = a * x + b along the last axis."""

    x = ferrule.Input("float32", "float16")
    a: float = 1.0
    b: ferrule.Array[np.float32]

    def outputs(self, x):
        ferrule.require(x.shape[-1] == self.b.size, f"x is {x.shape}, but b has {len(self.b)}")
        return x

    def enqueue(self, x, y):
        affine(x, self.b, y, self.a)

    def reference(self, x):
        return (np.float32(self.a) * x.astype(np.float32) + self.b).astype(x.dtype)


@T.jit
def count_sides(
    x: T.Buffer,
    mask: T.Optional(T.Buffer),
    below: T.Buffer((), "int32"),
    above: T.Buffer((), "int64"),
    limit: T.float32,
):
    T.device_entry()
    T.thread_id([1])
    low = 0
    high = 0
    for i in range(x.size):
        if mask is None or mask[i]:
            low += x[i] < -limit
            high += x[i] > limit
    below[()] = low
    above[()] = high


@T.jit
def write_sides(
    x: T.Buffer, mask: T.Optional(T.Buffer), values: T.Buffer, pairs: T.Buffer, limit: T.float32
):
    T.device_entry()
    T.thread_id([1])
    low = 0
    high = 0
    for i in range(x.size):
        if mask is None or mask[i]:
            if x[i] < -limit:
                values[low] = x[i]
                low += 1
            if x[i] > limit:
                pairs[high, 0] = i
                pairs[high, 1] = high
                high += 1


@ferrule.plugin(namespace="samples")
class TwoSides:
    """The values below -limit, and the positions above limit, among those that a mask keeps."""

    mask = ferrule.Input("bool")
    limit: float = 0.0

    def outputs(self, x, mask=None):
        if mask is not None:
            ferrule.require(mask.size == x.size, f"mask is {mask.shape}, but x is {x.shape}")
        above = ferrule.size_tensor(upper=x.size, dtype="int64")
        below = ferrule.size_tensor(upper=x.size, opt=x.size // 4)
        return TensorSpec((below,), x.dtype), below, TensorSpec((above, 2), "int64"), above

    def enqueue(self, x, mask, values, below, pairs, above):
        count_sides(x, mask, below, above, self.limit)
        write_sides(x, mask, values, pairs, self.limit)

    def reference(self, x, mask=None):
        kept = np.ones(x.size, bool) if mask is None else mask.ravel()
        values = x.ravel()[kept & (x.ravel() < -self.limit)]
        (positions,) = np.nonzero(kept & (x.ravel() > self.limit))
        pairs = np.stack([positions, np.arange(len(positions))], axis=1)
        return values, np.int32(len(values)), pairs, np.int64(len(positions))


@T.prim_func
def partial_sums(x: T.Buffer(("m", "n")), parts: T.Buffer(("splits", "m"))):
    (m, n), splits = x.shape, parts.shape[0]
    T.device_entry()
    row, part = T.cta_id([m, splits])
    T.thread_id([1])
    total = 0.0
    for i in range(part, n, splits):
        total += x[row, i]
    parts[part, row] = total


@T.prim_func
def add_parts(parts: T.Buffer(("splits", "m")), y: T.Buffer(("m",))):
    splits, m = parts.shape
    T.device_entry()
    row = T.cta_id([m])
    T.thread_id([1])
    total = 0.0
    for part in range(splits):
        total += parts[part, row]
    y[row] = total


@ferrule.plugin(namespace="samples")
class RowSums:
    """Like split-K, it needs the most workspace when there are few rows."""

    x = ferrule.Input("float32", ndim=2)

    def outputs(self, x):
        return TensorSpec((x.shape[0],))

    def enqueue(self, x, y):
        self.in_parts(x, y, 1024 if x.shape[0] <= 2 else 2)

    @ferrule.tactic(7)
    def unsplit(self, x, y):
        partial_sums(x, y.view(1, -1))

    @ferrule.tactic(9, device="cuda")
    def on_gpu_only(self, x, y):
        self.in_parts(x, y, 3)

    def in_parts(self, x, y, splits):
        parts = ferrule.workspace((splits, x.shape[0]))
        partial_sums(x, parts)
        add_parts(parts, y)

    def reference(self, x):
        return x.sum(axis=1)


@ferrule.plugin(namespace="samples")
class Lookup:
    """y = table[x] ** 2, or its negation, from a table that is squared once."""

    x = ferrule.Input("int32")
    table: ferrule.Array[np.float32]
    sign: Literal["plus", "minus"] = "plus"
    offset: float = ferrule.field(default=0.0, name="addThis")

    def validate(self):
        ferrule.require(self.table.size > 0, "the table is empty")

    def outputs(self, x):
        return TensorSpec(x.shape, "float32")

    @ferrule.prepare
    def squares(self):
        squares = ferrule.workspace((self.table.size,))
        for i in T.parallel(self.table.size):
            squares[i] = self.table[i] * self.table[i]
        return squares

    def enqueue(self, x, y):
        squares, positions, results = self.squares, x.view(-1), y.view(-1)
        for i in T.parallel(x.size):
            assert 0 <= positions[i] < squares.shape[0], "a position is outside the table"
            found = squares[positions[i]] + self.offset
            results[i] = -found if self.sign == "minus" else found

    def reference(self, x):
        return (self.table[x] ** 2 + np.float32(self.offset)) * (-1 if self.sign == "minus" else 1)


@ferrule.plugin(namespace="samples")
class Append:
    """Writes its size and its data together, and can be told to break its promise."""

    most: int = 100

    def outputs(self, x):
        count = ferrule.size_tensor(upper=min(x.size, self.most))
        return TensorSpec((count,)), count

    def enqueue(self, x, values, count):
        flat = x.view(-1)
        for _ in T.parallel(1):
            count[()] = 0
        for i in T.parallel(x.size):
            if flat[i] > 0:
                values[T.cuda.atomic_add(count.ptr_to([]), 1)] = flat[i]


@ferrule.plugin(namespace="samples")
class Fill:
    """A tensor whose shape arrives as a shape input, grown by `padding` along each axis."""

    extents = ferrule.ShapeInput(2)
    padding: list[int] = (0, 0)
    mode: str = "first"
    negate: bool = False

    def outputs(self, x, extents):
        ferrule.require(x.size > 0, "x has no first element")
        ferrule.require(self.mode in ("first", "count"), f"unknown mode {self.mode}")
        rows, columns = (size + more for size, more in zip(extents, self.padding, strict=True))
        return TensorSpec((rows, columns), x.dtype)

    def enqueue(self, x, y):
        counts, shift, source, flat = self.mode == "count", self.padding[-1], x.view(-1), y.view(-1)
        for i in T.parallel(y.size):
            value = T.float32(i + shift) if counts else source[0]
            flat[i] = -value if self.negate else value
