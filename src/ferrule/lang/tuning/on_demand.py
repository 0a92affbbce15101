"""`ferrule.on_demand`: launches that a direct call compiles only if its shapes can reach them."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec

from ferrule.ir import build
from ferrule.ir.intrinsic import Intrinsic
from ferrule.lang.core import targets
from ferrule.lang.core.context import require_host
from ferrule.lang.core.effects import perform
from ferrule.lang.tuning.configurations import (
    SURVEY,
    current_selection,
    selecting,
    stand_in_for_a_kernel,
)

# Tactic 0 with only some of these launches has this id plus a bit for each, as
# `plugins/native/definition.h` knows. No host is offered such an id, so none is ever stored.
FIRST_PARTIAL_TACTIC = 2 * 10**9
_MOST_LAUNCHES = 27  # Whose bits leave the id an int32. Any more are always compiled.
# What a survey has in place of such a launch. `$0` is its bit.
DEFERRED_LAUNCH = Intrinsic("deferred_launch", "", "", where="host")
_Arguments = ParamSpec("_Arguments")


def on_demand(
    launch: Callable[_Arguments, object], /, *args: _Arguments.args, **options: _Arguments.kwargs
) -> None:
    """Call `launch` with these arguments. A direct call compiles it only if it may be reached."""
    builder, selection = require_host("ferrule.on_demand"), current_selection()
    targets.depend_on_tactic()
    position = next(selection.on_demand_positions)
    bit = 1 << position if position < _MOST_LAUNCHES else 0
    held = selection.tactic - FIRST_PARTIAL_TACTIC
    if bit and selection.tactic == SURVEY:
        perform(DEFERRED_LAUNCH, build.integer(bit))
        stand_in_for_a_kernel()
    elif bit and held >= 0 and not held & bit:
        builder.require(build.FALSE, "argument", "this tactic lacks the kernel for these inputs")
        stand_in_for_a_kernel()
    else:
        with selecting(0):  # A survey would not reach a tuned kernel in there.
            launch(*args, **options)
