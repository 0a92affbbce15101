"""Programmatic dependent launch, with which the primitives' GPU kernels begin."""

from ferrule import lang as T


def follow_previous_kernel() -> None:
    """Waits for the previous kernel, and lets the next start, which hides most of its launch."""
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
