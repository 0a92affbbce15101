"""Inputs whose float type is read at run time, so that it does not multiply the variants."""

from __future__ import annotations

from typing import Protocol

from ferrule import lang as T

FLOATS = ("float32", "float16", "bfloat16")


class UntypedTensor(Protocol):
    """The part of a plugin's tensor that can be used without compiling a variant for its type."""

    raw: T.Buffer
    shape: tuple[T.Value, ...]

    def has_dtype(self, dtype: str) -> T.Value: ...


@T.meta_class
class AnyFloats:
    """A flat tensor of one of `FLOATS`. Made in host code for the kernels."""

    def __init__(self, tensor: UntypedTensor) -> None:
        self.raw = tensor.raw
        self.holds = {dtype: tensor.has_dtype(dtype) for dtype in FLOATS}

    def view(self, dtype: str) -> T.Buffer:
        size = self.raw.size // (4 if dtype == "float32" else 2)
        return T.decl_buffer((size,), dtype, data=T.reinterpret(T.handle(dtype), self.raw.data))

    @T.inline
    def read(self, first: T.Value, count: T.Value | int, into: T.Buffer) -> None:
        """One test of the type serves all the loads, so that they can be in flight together."""
        for dtype in FLOATS:
            if self.holds[dtype]:
                for i in range(count):
                    into[i] = T.float32(self.view(dtype)[first + i])
