"""The quantized mixture-of-experts layer, which runs on the matmul's kernels.

A *pair* is a token and one of the experts that it chose. A call copies each pair's token to a
*row*, in the order of the experts; multiplies the rows by the gate and up *projections*, and
applies the activation; multiplies by the down projection; and adds up each token's weighted rows.
"""
