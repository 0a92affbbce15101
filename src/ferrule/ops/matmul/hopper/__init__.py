"""Hopper's kernels, and the choice between them."""
