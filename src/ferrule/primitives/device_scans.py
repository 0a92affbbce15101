"""Scans and reductions over any number of elements, for host code.

The elements are cut into chunks. One launch finds each chunk's total, and a second combines the
totals. The cuts depend only on the size, so floats round the same way on every run.
"""

from __future__ import annotations

from ferrule import lang as T
from ferrule import target, workspace
from ferrule.primitives.annotations import (
    Index,
    Read,
    Write,
)
from ferrule.primitives.scans import Operation, as_function, block_reduce, block_scan

_WARPS = 16
_THREADS = 32 * _WARPS
_ITEMS = 4  # Adjacent elements in one thread.
_TILE = _THREADS * _ITEMS
_MOST_CHUNKS = _THREADS  # So that one CTA can combine their totals in one step.


@T.inline
def reduce(
    size: Index, read: Read, total: T.Buffer, *, identity: T.Value, op: Operation = "sum"
) -> None:
    """In host code: combine `read(index)` for the indices below `size` into the scalar `total`.

    `identity` is the result for no elements, and its type is the one that is computed in.
    """
    _Chunks(size, read, identity, op).finish(None, total.view(1))


@T.inline
def scan(
    size: Index,
    read: Read,
    write: Write,
    *,
    identity: T.Value,
    op: Operation = "sum",
    total: T.Buffer | None = None,
) -> None:
    """In host code: `write(index, result)`, where `result` combines `read(0)` to `read(index)`.

    `read` runs twice for each index. `identity` and `total` are as in `reduce`.
    """
    _Chunks(size, read, identity, op).finish(write, None if total is None else total.view(1))


@T.meta_class
class _Chunks:
    @T.inline
    def __init__(self, size: Index, read: Read, identity: T.Value, op: Operation) -> None:
        elements, nothing = T.int64(size), identity
        span = T.max(T.ceildiv(elements, _TILE * _MOST_CHUNKS), 1) * _TILE
        count = T.max(T.ceildiv(elements, span), 1)
        self.size, self.span, self.count, self.identity = elements, span, count, nothing
        self._read, self._op = read, as_function(op)
        self.totals = workspace((_MOST_CHUNKS,), nothing.dtype)

    def read(self, index: T.Value) -> T.Value:
        return T.cast(self._read(index), self.identity.dtype)

    def combine(self, a: T.Value, b: T.Value) -> T.Value:
        return T.cast(self._op(a, b), self.identity.dtype)

    def finish(self, write: Write | None, total: T.Buffer | None) -> None:
        (self._on_gpu if target().device == "cuda" else self._on_cpu)(write, total)

    @T.inline
    def _bounds(self, chunk: T.Value) -> tuple[T.Value, T.Value]:
        return chunk * self.span, T.min((chunk + 1) * self.span, self.size)

    @T.inline
    def _on_cpu(self, write: Write | None, total: T.Buffer | None) -> None:
        for chunk in T.parallel(self.count):
            running = self.identity
            for index in T.serial(*self._bounds(chunk)):
                running = self.combine(running, self.read(index))
            self.totals[chunk] = running
        for _ in T.parallel(1):
            running = self.identity
            for chunk in range(self.count):
                self.totals[chunk], running = running, self.combine(running, self.totals[chunk])
            if total is not None:
                total[0] = running
        if write is not None:
            for chunk in T.parallel(self.count):
                running = self.totals[chunk]
                for index in T.serial(*self._bounds(chunk)):
                    running = self.combine(running, self.read(index))
                    write(index, running)

    @T.inline
    def _on_gpu(self, write: Write | None, total: T.Buffer | None) -> None:
        self._total_chunks()
        T.device_entry("scan")
        chunk = T.cta_id([1 if write is None else self.count])
        thread = T.thread_id([_THREADS])
        counted = self.count if write is None else chunk
        earlier = self.totals[thread] if thread < counted else self.identity
        running = block_reduce(earlier, _WARPS, self.combine)
        if write is not None:
            running = self._sweep(chunk, running, write)
        if total is not None and thread == 0 and (write is None or chunk == self.count - 1):
            total[0] = running

    @T.inline
    def _total_chunks(self) -> None:
        T.device_entry("total_chunks")
        chunk = T.cta_id([self.count])
        thread = T.thread_id([_THREADS])
        running = self._sweep(chunk, self.identity, None)
        if thread == 0:
            self.totals[chunk] = running

    @T.inline
    def _sweep(self, chunk: T.Value, running: T.Value, write: Write | None) -> T.Value:
        """A CTA goes through a chunk, tile by tile, and gives `running` combined with it."""
        start, stop = self._bounds(chunk)
        for tile in range(start, stop, _TILE):
            first = tile + T.thread_id() * _ITEMS
            items = [
                self.read(first + i) if first + i < stop else self.identity for i in range(_ITEMS)
            ]
            own = self.identity
            for item in items:
                own = self.combine(own, item)
            before, in_tile = block_scan(own, _WARPS, self.combine, self.identity)
            if write is not None:
                before = self.combine(running, before)
                for i, item in enumerate(items):
                    before = self.combine(before, item)
                    if first + i < stop:
                        write(first + i, before)
            running = self.combine(running, in_tile)
        return running
