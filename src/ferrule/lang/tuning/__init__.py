"""Kernels with several configurations, each of which is a tactic of the plugin that launches it."""
