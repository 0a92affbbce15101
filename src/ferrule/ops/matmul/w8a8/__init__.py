"""The matmul with 8-bit weights and 8-bit activations, on tiles.

One kernel rounds x to codes and scales, and another multiplies. A *group* is 128 values along K.
"""
