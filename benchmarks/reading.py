"""A kernel that only reads: the practical floor for any kernel that reads the same bytes."""

from functools import cache

import torch
from timing import copies_to_overflow_l2, graph_time

import ferrule
from ferrule import lang as T

THREADS, LOADS = 256, 4


@T.prim_func
def read_all(data: T.Buffer((T.int64("n"),), "int32x4"), sink: T.Buffer((1,), "int32")):
    n = data.shape[0]
    T.device_entry()
    first = T.cta_id([T.ceildiv(n, THREADS * LOADS)]) * THREADS * LOADS + T.thread_id([THREADS])
    mixed = T.Broadcast(0, 4)
    for i in T.unroll(LOADS):
        mixed ^= data[T.min(first + i * THREADS, n - 1)]
    if mixed[0] ^ mixed[1] ^ mixed[2] ^ mixed[3] == 0x12345678:  # Keeps the loads alive.
        sink[0] = 1


@cache
def read_time(nbytes):
    """Microseconds to read `nbytes` that are not in the cache."""
    read = ferrule.compile(read_all, "cuda")
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    copies = [
        torch.randint(1 << 30, (nbytes // 16, 4), dtype=torch.int32, device="cuda")
        for _ in range(copies_to_overflow_l2(nbytes))
    ]
    return graph_time([lambda data=data: read(data, sink) for data in copies])
