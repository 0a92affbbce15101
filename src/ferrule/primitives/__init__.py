"""Parallel building blocks for plugins, written in the kernel language."""

from ferrule.primitives.compaction import Selection, compact, select, select_values
from ferrule.primitives.device_scans import reduce, scan
from ferrule.primitives.scans import block_reduce, block_scan, warp_reduce, warp_scan
from ferrule.primitives.sorting import Sorted, argsort, sort, top_k

__all__ = [
    "Selection",
    "Sorted",
    "argsort",
    "block_reduce",
    "block_scan",
    "compact",
    "reduce",
    "scan",
    "select",
    "select_values",
    "sort",
    "top_k",
    "warp_reduce",
    "warp_scan",
]
