"""Compiling plugins ahead of time into a library for a host."""
