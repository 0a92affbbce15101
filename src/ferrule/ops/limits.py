"""The documented limits that the kernels are unrolled for."""

MAX_RANK = 8  # No tensor of a plugin has more axes.
MAX_INPUTS = 32  # No plugin has more.
