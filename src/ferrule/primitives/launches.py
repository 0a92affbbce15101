"""What the primitives' GPU kernels do first."""

from ferrule import lang as T


def follow_previous_kernel() -> None:
    """Each kernel is made ready while the one before it runs, which hides most of its launch."""
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
