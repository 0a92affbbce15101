"""Hopper's copies, products and clusters, without the waits that they need."""

import numpy as np

from faulty_kernels.cases import Ints, N, X, faulty
from ferrule import lang as T

LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.global.shared::cta.bulk_group"
PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.u8"
ONES = 0x01010101


@T.inline
def new_barrier(arrivals):
    barrier = T.alloc_shared((1,), "uint64")
    T.ptx.mbarrier.init.shared.b64(barrier.data, arrivals, pred=T.thread_id() == 0)
    T.cuda.cta_sync()
    return barrier.data


@T.inline
def publish():
    T.ptx.fence.proxy.async_.shared__cta()
    T.cuda.cta_sync()


@T.inline
def finish_products():
    T.ptx.wgmma.commit_group.sync.aligned()
    T.ptx.wgmma.wait_group.sync.aligned(0)


@T.inline
def tile_of_ones():
    tile = T.alloc_shared((N,), "int32", align=256)
    tile[T.thread_id([N])] = ONES
    publish()
    return tile


@faulty("unfinished copy", "phase of the copy's mbarrier", X)
def reads_a_copy_after_a_block_barrier(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile, filled = T.alloc_shared((N,), "int32"), new_barrier(1)
    if i == 0:
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(filled, 4 * N)
        T.ptx[LOAD](tile.data, x.data, 4 * N, filled)  # fault
    T.cuda.cta_sync() if FAULTY else T.cuda.mbarrier_wait(filled, 0)
    y[i] = tile[i]  # fault


@faulty("data race", "cp.async.bulk", X[:64] + X[64:])
def refills_a_stage_that_is_being_read(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([96])
    stage = T.alloc_shared((64,), "int32")
    filled, emptied = new_barrier(1), new_barrier(32 if FAULTY else 64)
    for turn in range(2):
        if i == 64:
            T.cuda.mbarrier_wait(emptied, turn ^ 1)
            T.ptx.mbarrier.arrive.expect_tx.shared.b64(filled, 256)
            T.ptx[LOAD](stage.data, x.ptr_to([64 * turn]), 256, filled)  # fault
        elif i < 64:
            T.cuda.mbarrier_wait(filled, turn)
            y[i] += stage[i]  # fault
            T.ptx.mbarrier.arrive.shared.b64(emptied, pred=not FAULTY or i >= 32)


@faulty("data race", "initialisation", X[::-1])
def uses_a_barrier_too_early(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile, barrier = T.alloc_shared((N,), "int32"), T.alloc_shared((1,), "uint64")
    T.ptx.mbarrier.init.shared.b64(barrier.data, N, pred=i == 0)  # fault
    if not FAULTY:
        T.cuda.cta_sync()
    tile[i] = x[i]
    T.ptx.mbarrier.arrive.shared.b64(barrier.data)  # fault
    T.cuda.mbarrier_wait(barrier.data, 0)
    y[i] = tile[N - 1 - i]


@faulty("deadlock", "mbarrier_wait", X, may_hang=True)
def expects_too_many_bytes(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile, filled = T.alloc_shared((N,), "int32"), new_barrier(1)
    if i == 0:
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(filled, 4 * N + 16 * FAULTY)
        T.ptx[LOAD](tile.data, x.data, 4 * N, filled)
    T.cuda.mbarrier_wait(filled, 0)  # fault
    y[i] = tile[i]


@faulty("missing fence", "fence.proxy.async", X)
def stores_without_a_proxy_fence(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((N,), "int32")
    tile[i] = x[i]  # fault
    T.cuda.cta_sync() if FAULTY else publish()
    if i == 0:
        T.ptx[STORE](y.data, tile.data, 4 * N)  # fault
        T.ptx.cp.async_.bulk.commit_group()
        T.ptx.cp.async_.bulk.wait_group.read(0)


@faulty("unfinished copy", "cp.async.bulk.wait_group", X)
def reuses_the_source_of_a_store(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([64])
    tile = T.alloc_shared((64,), "int32")
    for half in range(2):
        tile[i] = x[64 * half + i]  # fault
        publish()
        if i == 0:
            T.ptx[STORE](y.ptr_to([64 * half]), tile.data, 256)  # fault
            T.ptx.cp.async_.bulk.commit_group()
            T.ptx.cp.async_.bulk.wait_group.read(int(FAULTY))
        T.cuda.cta_sync()


@faulty("absent block", "wait for the copy", np.full(N, ONES))
def ends_during_a_store(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    tile = tile_of_ones()
    if T.thread_id() == 0:
        T.ptx[STORE](y.data, tile.data, 4 * N)  # fault
        T.ptx.cp.async_.bulk.commit_group()
        if not FAULTY:
            T.ptx.cp.async_.bulk.wait_group.read(0)


@faulty("unfinished wgmma", "that register", np.full(N, 32))
def reads_a_sum_before_the_wait(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    b, sums = T.cuda.wgmma.descriptor(tile_of_ones(), swizzle=32), T.alloc_local((4,), "int32")
    sums.vstore([0], T.Broadcast(0, 4))
    T.ptx.wgmma.fence.sync.aligned()
    T.ptx[PRODUCT](*sums, *[ONES] * 4, b, True)  # fault
    T.ptx.wgmma.commit_group.sync.aligned()
    T.ptx.wgmma.wait_group.sync.aligned(int(FAULTY))
    T.cuda.wgmma.noop_barrier(*sums)
    y[T.thread_id()] = sums[3]  # fault


@faulty("unfinished wgmma", "in each warp", np.full(N, 32))
def overwrites_another_warps_operand(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    tile, sums = tile_of_ones(), T.alloc_local((4,), "int32")
    sums.vstore([0], T.Broadcast(0, 4))
    T.ptx.wgmma.fence.sync.aligned()
    T.ptx[PRODUCT](*sums, *[ONES] * 4, T.cuda.wgmma.descriptor(tile, swizzle=32), True)  # fault
    if FAULTY:
        T.cuda.cta_sync()
    finish_products()
    if not FAULTY:
        T.cuda.cta_sync()
    tile[T.thread_id()] = 0  # fault
    T.cuda.wgmma.noop_barrier(*sums)
    y[T.thread_id()] = sums[0]


@faulty("data race", "cluster_sync", np.roll(X, 64))
def reads_a_peer_after_a_block_barrier(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    rank, i = T.cta_id_in_cluster([2]), T.thread_id([64])
    tile = T.alloc_shared((64,), "int32")
    tile[i] = 0
    T.cuda.cluster_sync()
    tile[i] = x[64 * rank + i]  # fault
    T.cuda.cta_sync() if FAULTY else T.cuda.cluster_sync()
    y[64 * rank + i] = T.cuda.map_shared_rank(tile, 1 - rank)[i]  # fault
    T.cuda.cluster_sync()


@faulty("absent block", "not have started", np.roll(X, 64))
def writes_to_a_peer_at_once(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    rank, i = T.cta_id_in_cluster([2]), T.thread_id([64])
    tile = T.alloc_shared((64,), "int32")
    if not FAULTY:
        T.cuda.cluster_sync()
    T.cuda.map_shared_rank(tile, 1 - rank)[i] = x[64 * rank + i]  # fault
    T.cuda.cluster_sync()
    y[64 * rank + i] = tile[i]


@faulty("absent block", "end the kernel with", np.roll(X, 64))
def ends_while_a_peer_reads(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    rank, i = T.cta_id_in_cluster([2]), T.thread_id([64])
    tile = T.alloc_shared((64,), "int32")
    tile[i] = x[64 * rank + i]
    T.cuda.cluster_sync()
    y[64 * rank + i] = T.cuda.map_shared_rank(tile, 1 - rank)[i]  # fault
    if not FAULTY:
        T.cuda.cluster_sync()
