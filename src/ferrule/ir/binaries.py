"""GPU kernels that another compiler has built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Binary:
    """One kernel, in an image of its own.

    Its launch has a body of one effect, whose operands are the kernel's parameters. The effect's
    accesses name every pointer, but a "read" is only a pointer that is not known to be written.
    """

    entry: str
    digest: str  # Of its code, wherever its source lies.
    cubin: bytes = field(repr=False, compare=False)
    ptx: bytes = field(repr=False, compare=False)
    # Gives a thread's registers, and the bytes of its stack.
    usage: Callable[[], tuple[int, int]] = field(repr=False, compare=False)
    # Gives the same kernel with no trace of where its source is.
    without_lines: Callable[[], Binary] = field(repr=False, compare=False)
    is_arch_specific: bool = False  # It runs on its own compute capability, and on no later one.
    starts_early: bool = False
    is_cooperative: bool = False
