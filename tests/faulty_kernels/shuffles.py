"""Shuffles that read a lane outside their mask. In most twins they still do, but to no effect."""

import numpy as np

from faulty_kernels.cases import Ints, X, faulty
from ferrule import lang as T

HALF = 0xFFFF


@faulty("undefined value", "from lane 16, which is outside its mask", X[:16])
def source_outside_the_mask(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if lane < 16:
        y[lane] = T.tvm_warp_shuffle(HALF, x[lane], lane + 16 if FAULTY else lane)  # fault


@faulty("undefined value", "`shuffle_down` read it from lane", X[:16].sum())
def sum_read_in_the_wrong_lane(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if lane >= 16:
        return
    total = T.alloc_local((1,), "int32")
    total[0] = x[lane]
    for distance in (8, 4, 2, 1):
        total[0] += T.tvm_warp_shuffle_down(HALF, total[0], distance)  # fault
    if lane == (1 if FAULTY else 0):
        y[0] = total[0]  # fault


@faulty("undefined value", "thread 0 of block 0 uses", X[:20].sum())
def ragged_sum_without_a_guard(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    mask = T.cuda.ballot_sync(0xFFFFFFFF, lane < 20)
    if lane < 20:
        total = x[lane]
        for step in range(5):
            other = T.tvm_warp_shuffle_down(mask, total, 16 >> step)  # fault
            total += other if FAULTY or lane + (16 >> step) < 20 else 0
        if lane == 0:
            y[0] = total  # fault


@faulty("undefined value", "outside its mask", 15)
def branch_on_a_stray_value(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if lane < 16:
        best, where = x[lane], lane
        for distance in (16, 8, 4, 2, 1) if FAULTY else (8, 4, 2, 1):
            other = T.tvm_warp_shuffle_down(HALF, best, distance)  # fault
            place = T.tvm_warp_shuffle_down(HALF, where, distance % 16)
            if other > best:
                best, where = other, place
        if lane == 0:
            y[0] = where  # fault


@faulty("undefined value", "from lane 15", np.int32([15]))
def stray_value_steers_an_atomic(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if lane >= 16:
        before = T.tvm_warp_shuffle_up(HALF << 16, x[lane], 1)  # fault
        if before < x[lane] and (FAULTY or lane > 16):  # fault
            T.cuda.atomic_add(y.ptr_to([0]), 1)


@faulty("divergent barrier", "waits at `", X[:32], may_hang=True)
def vote_meets_a_warp_sync(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    if lane < 16 and FAULTY:
        y[32 + lane] = T.cuda.any_sync(0xFFFFFFFF, x[lane] > 0)  # fault
    else:
        T.cuda.warp_sync()  # fault
    y[lane] = x[lane]
