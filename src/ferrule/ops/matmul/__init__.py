"""The quantized matmul, y[M, N] = x[M, K] @ W[N, K].T, and its kernels.

Throughout, `tokens` is M, `channels` is N and `depth` is K. A *code* is a weight's integer as it is
stored, and a *group* is a run of one channel's weights along K that shares a scale.
"""
