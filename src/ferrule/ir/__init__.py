"""The typed intermediate form that kernels and plugin host code are parsed to."""
