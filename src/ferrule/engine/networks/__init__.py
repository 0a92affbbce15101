"""Describing a network, and the shapes of its tensors."""
