"""The PTX instructions that kernels can name, each with its emulation on the CPU."""

from ferrule.ir.intrinsics.ptx import (
    bits,
    dependent_launch,
    floats,
    matrices,
    memory,
    synchronization,
)
from ferrule.ir.intrinsics.ptx.table import (
    Immediate,
    Instruction,
    Operand,
    example_instructions,
    find_instruction,
)

# Importing a module adds its families to the table.
_MODULES = (bits, dependent_launch, floats, matrices, memory, synchronization)

__all__ = ["Immediate", "Instruction", "Operand", "example_instructions", "find_instruction"]
