"""Hopper's kernels, which are persistent and apply the activation themselves."""
