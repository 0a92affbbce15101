"""Threads that do not meet as they should."""

import numpy as np

from faulty_kernels.cases import Ints, N, X, faulty
from ferrule import lang as T

FULL = 0xFFFFFFFF


@faulty("divergent barrier", "which thread 100 skips", X[:100][::-1])
def barrier_inside_the_guard(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((N,), "int32")
    if not FAULTY and i >= 100:
        return
    if i < 100:
        tile[i] = x[i]
        T.cuda.cta_sync()  # fault
        y[i] = tile[99 - i]


@faulty("divergent barrier", "waits at another", np.roll(X, 64))
def barrier_in_each_branch(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((N,), "int32")
    if i < 64:
        tile[i + 64] = x[i]
        T.cuda.cta_sync() if FAULTY else T.ptx.bar.sync(0)  # fault
    else:
        tile[i - 64] = x[i]
        T.cuda.cta_sync() if FAULTY else T.ptx.bar.sync(0)  # fault
    y[i] = tile[i]


@faulty("divergent barrier", "which thread 32 skips", X)
def barrier_in_a_ragged_loop(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([96])
    for start in range(0, N - i if FAULTY else N, 96):
        if start + i < N:
            y[start + i] = x[start + i]
        T.cuda.cta_sync()  # fault


@faulty("divergent barrier", "needs lane 20", X[:20].sum())
def warp_sum_after_lanes_return(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if FAULTY and lane >= 20:
        return
    y[0] = T.cuda.warp_sum(x[lane] if lane < 20 else 0)  # fault


@faulty("divergent barrier", "the mask leaves its lane out", np.full(32, 0xAAAA), may_hang=True)
def mask_without_the_lane(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    votes = T.cuda.ballot_sync(0xFFFF if FAULTY else FULL, x[lane] % 2 == 0)  # fault
    y[lane] = T.int32(votes & 0xFFFF)


@faulty("divergent barrier", "expects 64 threads at barrier 1", X, may_hang=True)
def barrier_counts_disagree(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    if i < 64:
        T.ptx.bar.sync(1, N)  # fault
    else:
        T.ptx.bar.sync(1, 64 if FAULTY else N)  # fault
    y[i] = x[i]


@faulty("deadlock", "which needs 128 threads", X[:64], may_hang=True)
def barrier_for_more_threads_than_come(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    if i < 64:
        T.ptx.bar.sync(1, N if FAULTY else 64)  # fault
        y[i] = x[i]


@faulty("deadlock", "and 15 more wait for ever", np.ones(16), may_hang=True)
def full_mask_in_half_a_warp(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if lane < 16:
        y[lane] = T.tvm_warp_shuffle(FULL if FAULTY else 0xFFFF, x[lane], 0)  # fault
    T.cuda.cta_sync()  # fault


@faulty("deadlock", "of block 0 never leaves this loop", 4, may_hang=True)
def block_waits_for_a_later_one(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    block = T.cta_id([4])
    T.thread_id([1])
    turn = 3 - block if FAULTY else T.cuda.atomic_add(y.ptr_to([1]), 1)
    spins = 0
    while T.cuda.atomic_add(y.ptr_to([0]), 0) != turn:  # fault
        spins += 1
    y[2 + block] = spins
    T.cuda.atomic_add(y.ptr_to([0]), 1)


@faulty("deadlock", "never leaves this loop", np.ones(2), may_hang=True)
def flag_set_after_the_barrier(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([64])
    if not FAULTY and i == 32:
        T.cuda.atomic_exch(y.ptr_to([0]), 1)
    if i == 0:
        while T.cuda.atomic_add(y.ptr_to([0]), 0) == 0:  # fault
            T.cuda.nano_sleep(20)
    T.cuda.cta_sync()
    if i == 32:
        T.cuda.atomic_exch(y.ptr_to([0]), 1)
        y[1] = 1
