"""Loading and saving quantized models."""
