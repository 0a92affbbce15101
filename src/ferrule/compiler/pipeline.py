"""The passes, in order."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from ferrule.compiler.passes.arithmetic import lower_arithmetic
from ferrule.compiler.passes.dead_code import remove_dead_code
from ferrule.compiler.passes.flatten import flatten_buffers
from ferrule.compiler.passes.full_blocks import split_full_blocks
from ferrule.compiler.passes.parallel_loops import pack_parallel_loops
from ferrule.compiler.passes.polls import poll_in_long_loops
from ferrule.compiler.passes.propagate import propagate_copies
from ferrule.compiler.passes.slices import lower_slices
from ferrule.compiler.passes.spin_waits import yield_in_spin_waits
from ferrule.ir.nodes import Function
from ferrule.ir.target import Target
from ferrule.ir.verifier import verify

_FOR_DEVICE = {
    "cpu": (yield_in_spin_waits, split_full_blocks, poll_in_long_loops),
    "cuda": (pack_parallel_loops,),
}


def lower(function: Function, target: Target) -> Function:
    """Make a function ready for printing."""
    passes: tuple[Callable[[Function], Function], ...] = (
        lower_slices,
        partial(flatten_buffers, target=target),
        propagate_copies,
        remove_dead_code,
        *_FOR_DEVICE[target.device],
        lower_arithmetic,
    )
    for run in passes:
        function = run(function)
        if os.environ.get("FERRULE_VERIFY_IR"):
            verify(function)
    return function
