"""Kernels with one fault each. With FAULTY=False, each is its own corrected twin.

Each takes `x`, which holds 1 to 128, and `y`, which holds zeros. A comment `# fault` marks each
line that the checker must name.
"""

from faulty_kernels import accesses, asynchrony, races, shuffles, waits
from faulty_kernels.cases import CASES, arguments

__all__ = ["CASES", "accesses", "arguments", "asynchrony", "races", "shuffles", "waits"]
