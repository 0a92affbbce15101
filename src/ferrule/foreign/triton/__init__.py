"""`@triton.jit` kernels. Only these modules import Triton, and only once a plugin uses it."""
