"""The quantized matmul: its plugin, its weights, and a file for each family of kernels."""
