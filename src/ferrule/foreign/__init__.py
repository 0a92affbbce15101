"""Kernels that were written in other languages, launched from a plugin as they are."""
