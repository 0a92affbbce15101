"""The kernel for CPUs, and the layouts that it reads."""
