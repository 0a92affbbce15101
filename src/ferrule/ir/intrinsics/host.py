"""What host code can ask about its call. A slot holds one argument, field or constant."""

from __future__ import annotations

from typing import Any

from ferrule.ir.intrinsic import Intrinsic
from ferrule.ir.types import MAX_ELEMENTS, MAX_RANK

MAX_TENSORS = 32  # A plugin's inputs, or its outputs.


def _host(name: str, text: str, **traits: Any) -> Intrinsic:
    return Intrinsic(name, text, text, where="host", **traits)


SLOT_DATA = _host("slot_data", "frame.data<$T>($0)")
SLOT_RANK = _host("slot_rank", "frame.rank($0)", bounds=lambda _: (0, MAX_RANK))
# A negative axis counts from the end. An axis that the tensor lacks has extent 1.
SLOT_EXTENT = _host("slot_extent", "frame.extent($*)", bounds=lambda *_: (0, MAX_ELEMENTS))
# The product of the extents in a Python slice of the axes.
SLOT_PRODUCT = _host("slot_product", "frame.product($*)", bounds=lambda *_: (0, MAX_ELEMENTS))
SLOT_TYPE = _host("slot_type", "frame.slots[$0].type")
SLOT_BYTES = _host("slot_bytes", "frame.bytes($0)")
# An element of a slot that lies in host memory: a scalar argument or a field.
SLOT_ELEMENT = _host("slot_element", "frame.data<const $T*>($0)[$1]")
SLOT_EQUALS_TEXT = _host("slot_equals_text", "frame.equals($*)")
# The whole shape, which can only be a part of a failure's message.
SLOT_SHAPE = _host("slot_shape", "frame.slots[$0]")
# The largest value that a size tensor may hold.
SLOT_BOUND = _host("slot_bound", "frame.bounds[$0]")
# The bytes that the host really allocated, which for a data-dependent output may be fewer than
# its shape says.
SLOT_CAPACITY = _host("slot_capacity", "frame.capacities[$0]")
# The address, or 0, at which the host wants a copy of output number `$0`, a size tensor.
OUTPUT_MIRROR = _host("output_mirror", "frame.mirror($0)")
MULTIPROCESSORS = _host("multiprocessors", "frame.multiprocessors", bounds=lambda: (1, 1 << 16))

# A variadic input has a slot for each part. To every analysis, all its pointers are the first's.
PART_COUNT = _host("part_count", "frame.part_count", bounds=lambda: (1, MAX_TENSORS))
PART_DATA = _host("part_data", "frame.data<$T>($0 + $1)")
# For each question about a slot, the same about every part from that slot on.
PART_TABLES = {
    question: _host(name, f"frame.of_parts(&fr::Frame::{member}, $*)")
    for question, name, member in (
        (SLOT_DATA, "part_addresses", "data<void*>"),
        (SLOT_EXTENT, "part_extents", "extent"),
        (SLOT_PRODUCT, "part_sizes", "product"),
        (SLOT_BYTES, "part_bytes", "bytes"),
    )
}
PART_POINTERS = (PART_DATA, PART_TABLES[SLOT_DATA])
TABLE_NUMBER = Intrinsic("table_number", "$0.of[$1]", "$0.of[$1]")
# Told that the memory is global, the compiler picks the loads that need not find that out.
TABLE_POINTER = Intrinsic(
    "table_pointer", "(($T)__cvta_global_to_generic($0.of[$1]))", "(($T)$0.of[$1])"
)

# An extent that has been checked to fit the result's type.
CHECKED_EXTENT = Intrinsic("checked_extent", "$T($0)", "$T($0)")
IS_ALIGNED = Intrinsic("is_aligned", "fr::is_aligned($*)", "fr::is_aligned($*)")
# The same question, from code which promises to need no alignment where the answer is no.
ADAPTS_TO_ALIGNMENT = Intrinsic("is_aligned", "fr::is_aligned($*)", "fr::is_aligned($*)")
# Whether `$1` bytes at `$0` lie within the `$3` bytes at `$2`.
IS_WITHIN = Intrinsic("is_within", "fr::is_within($*)", "fr::is_within($*)")

# Effects. `$1` says whether the next launch needs a data-dependent output, and `$2` is the mask
# of outputs that it writes. `$0` tells whether it belongs to the half that is being run.
ENTER_LAUNCH = _host("enter_launch", "$0 = frame.enter_launch($1, $2)")
# `$0` is the mask of outputs that are mirrored, by a `MIRROR_SIZE` beside each of their stores.
NOTE_MIRRORED = _host("note_mirrored", "frame.mirrored = $0")
MIRROR_SIZE = Intrinsic("mirror_size", "fr::mirror_size($*)", "fr::mirror_size($*)")
# Result number `$0` of a prepare step is the memory at `$1`, with the extents that follow.
KEEP_RESULT = _host("keep_result", "frame.keep($*)")
# Or it is the number that will be at `$1` when the step has ended, for host code to read.
KEEP_NUMBER = _host("keep_number", "frame.keeper->keep_number($*)")
