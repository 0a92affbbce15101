"""Kernels on whole tiles: NumPy's operators, `@` on tensor cores, and loads that are pipelined."""

from ferrule.tile.functions import arange, atomic_add, full, load, map, store, where, zeros
from ferrule.tile.launch import blocks
from ferrule.tile.rings import CopyRing, TmaRing
from ferrule.tile.values import Tile

__all__ = [
    "CopyRing",
    "Tile",
    "TmaRing",
    "arange",
    "atomic_add",
    "blocks",
    "full",
    "load",
    "map",
    "store",
    "where",
    "zeros",
]

# What a kernel's author is told on reaching for one of Triton's or NumPy's names.
_instead = {
    **dict.fromkeys(("dot", "matmul"), "write `a @ b`"),
    **dict.fromkeys(("trans", "transpose"), "write `x.T`"),
    **dict.fromkeys(("sum", "max", "min"), "reductions are methods, as in `x.sum(axis=1)`"),
    **dict.fromkeys(
        ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "sigmoid", "maximum", "minimum"),
        "the functions of T, such as T.exp and T.max, apply to each element",
    ),
    "program_id": "the indices of `tile.blocks` are the tile's corner",
}
