"""Triton kernels on the CPU: Triton's IR becomes ours, with one thread for each program."""

from ferrule.foreign.triton.cpu.launch import launch_on_cpu

__all__ = ["launch_on_cpu"]
