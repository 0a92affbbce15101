"""The PTX instructions that kernels can name, each with its emulation on the CPU."""

from ferrule.ir.intrinsics.ptx import (
    barriers,
    bits,
    bulk_copies,
    dependent_launch,
    floats,
    matrices,
    memory,
    synchronization,
    warpgroups,
)
from ferrule.ir.intrinsics.ptx.table import (
    Immediate,
    Instruction,
    Operand,
    example_instructions,
    find_instruction,
)

# Importing a module adds its families to the table.
_MODULES = (
    barriers,
    bits,
    bulk_copies,
    dependent_launch,
    floats,
    matrices,
    memory,
    synchronization,
    warpgroups,
)

__all__ = ["Immediate", "Instruction", "Operand", "example_instructions", "find_instruction"]
