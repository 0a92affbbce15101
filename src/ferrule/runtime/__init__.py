"""Devices, tensors, and running compiled code on them."""
