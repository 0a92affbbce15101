"""What the GPU kernels share, and the one that needs no tensor cores."""
