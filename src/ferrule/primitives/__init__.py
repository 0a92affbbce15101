"""Parallel building blocks for plugins, written in the kernel language."""

from ferrule.primitives.compaction import compact, select
from ferrule.primitives.scans import block_exclusive_sum, warp_inclusive_sum

__all__ = ["block_exclusive_sum", "compact", "select", "warp_inclusive_sum"]
