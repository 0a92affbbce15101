"""Reads the layers of quantized checkpoints, without loss."""
