"""The quantized matmul, y[M, N] = x[M, K] @ W[N, K].T, and its kernels.

Throughout, `tokens` is M, `channels` is N and `depth` is K. A *code* is a weight as it is stored:
an integer, or a float of 8 or 4 bits. A *group* is a run of one channel's weights along K that
shares a scale.
"""
