"""The order in which keys sort."""

from __future__ import annotations

from typing import Any

from ferrule import lang as T
from ferrule.ir.types import SCALARS


def code_type(dtype: str) -> str:
    return f"uint{8 * SCALARS[dtype].bytes}"


@T.inline
def sort_code(key: Any, descending: bool = False) -> Any:
    """An unsigned integer that sorts as `key` does. The zeros are equal, and NaN is largest."""
    kind, unsigned = SCALARS[key.dtype], code_type(key.dtype)
    sign = T.cast(1 << (8 * kind.bytes - 1), unsigned)
    code = T.reinterpret(unsigned, key) if kind.is_float else T.cast(key, unsigned)
    if kind.is_float:
        # With no branch on the sign, which a CPU would often guess wrong. Negating a negative
        # key's bits turns its order round, clears its sign, and makes -0.0 meet 0.0.
        code = T.cast(abs(T.reinterpret(unsigned[1:], key)), unsigned) | ~code & sign
        code |= -T.cast(T.isnan(key), unsigned)
    elif kind.lowest < 0:
        code ^= sign
    return T.cast(~code, unsigned) if descending else code
