"""Replacing the float layers of a model with quantized ones."""
