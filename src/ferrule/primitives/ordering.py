"""The order in which keys sort."""

from __future__ import annotations

from ferrule import lang as T
from ferrule.primitives.dtypes import itemsize


def code_type(dtype: str) -> str:
    return f"uint{8 * itemsize(dtype)}"


@T.inline
def sort_code(key: T.Value, descending: bool = False) -> T.Value:
    """An unsigned integer that sorts as `key` does. The zeros are equal, and NaN is largest."""
    is_float, unsigned = T.meta_var(("float" in key.dtype, code_type(key.dtype)))
    sign = T.cast(1 << (8 * itemsize(key.dtype) - 1), unsigned)
    code = T.reinterpret(unsigned, key) if is_float else T.cast(key, unsigned)
    if is_float:
        # With no branch on the sign, which a CPU would often guess wrong. Negating a negative
        # key's bits turns its order round, clears its sign, and makes -0.0 meet 0.0.
        code = T.cast(abs(T.reinterpret(unsigned[1:], key)), unsigned) | ~code & sign
        code |= -T.cast(T.isnan(key), unsigned)
    elif key.dtype.startswith("int"):
        code ^= sign
    return T.cast(~code, unsigned) if descending else code
