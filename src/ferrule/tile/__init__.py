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
