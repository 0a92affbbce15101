"""Accesses that nothing orders."""

import numpy as np

from faulty_kernels.cases import Ints, N, X, faulty
from ferrule import lang as T


@faulty("data race", "thread 0 of block 0 wrote it", X[:-1])
def read_before_barrier(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((N,), "int32")
    tile[i] = x[i]  # fault
    if not FAULTY:
        T.cuda.cta_sync()
    if i > 0:
        y[i - 1] = tile[i - 1]  # fault


@faulty("data race", "reads tile[", X.reshape(2, 64).sum(0)[::-1])
def tile_reused_without_barrier(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([64])
    tile = T.alloc_shared((64,), "int32")
    total = 0
    for step in range(2):
        tile[i] = x[64 * step + i]  # fault
        T.cuda.cta_sync()
        total += tile[63 - i]  # fault
        if not FAULTY:
            T.cuda.cta_sync()
    y[i] = total


@faulty("data race", "warp_sync", X[:32].sum())
def warp_assumed_in_lockstep(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    lane = T.thread_id([32])
    sums = T.alloc_shared((32,), "int32")
    sums[lane] = x[lane]
    T.cuda.warp_sync()
    for distance in (16, 8, 4, 2, 1):
        if lane < distance:
            sums[lane] += sums[lane + distance]  # fault
        if not FAULTY:
            T.cuda.warp_sync()
    if lane == 0:
        y[0] = sums[0]


@faulty("data race", "thread 32 of block 0 reads tile[0]", X[np.arange(N) % 32])
def warp_barrier_between_warps(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((32,), "int32")
    if i < 32:
        tile[i] = x[i]  # fault
    T.cuda.warp_sync() if FAULTY else T.cuda.cta_sync()
    y[i] = tile[i % 32]  # fault


@faulty("data race", "thread 1 of block 0 writes winner[0]", 1)
def flag_with_different_values(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    winner = T.alloc_shared((1,), "int32")
    winner[0] = x[i] if FAULTY else 1  # fault
    T.cuda.cta_sync()
    y[0] = winner[0]


@faulty("data race", "writes halves[", X[:64] * 0x10001)
def narrow_store_overlaps_wide(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    words = T.alloc_shared((64,), "int32")
    halves = words.view("int16")
    if i < 64:
        words[i] = -1  # fault
    if not FAULTY:
        T.cuda.cta_sync()
    halves[i] = T.int16(x[i // 2])  # fault
    T.cuda.cta_sync()
    if i < 64:
        y[i] = words[i]


@faulty("data race", "atomically updated it", np.full(N, N))
def count_read_while_it_grows(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    count = T.alloc_shared((1,), "int32")
    count[0] = 0
    T.cuda.cta_sync()
    T.cuda.atomic_add(count.ptr_to([0]), 1)  # fault
    if not FAULTY:
        T.cuda.cta_sync()
    if not FAULTY or i == N - 1:
        y[i] = count[0]  # fault


@faulty("data race", "thread 0 of block 1 reads y[0]", X[:4].sum())
def blocks_add_without_atomics(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    block = T.cta_id([4])
    T.thread_id([1])
    if FAULTY:
        y[0] += x[block]  # fault
    else:
        T.cuda.atomic_add(y.ptr_to([0]), x[block])


@faulty("data race", "thread 63 of block 1 reads x[0]", np.roll(X, -1))
def rotation_in_place(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.cta_id([2]) * 64 + T.thread_id([64])
    value = x[(i + 1) % N]  # fault
    T.cuda.cta_sync()
    (x if FAULTY else y)[i] = value  # fault


@faulty("data race", "thread 0 of block 0 wrote it", X[:4].sum())
def first_block_clears_for_all(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    block = T.cta_id([4])
    T.thread_id([1])
    if FAULTY and block == 0:
        y[0] = 0  # fault
    T.cuda.cta_sync()
    T.cuda.atomic_add(y.ptr_to([0]), x[block])  # fault


@faulty("data race", "thread_fence", X[:8].sum())
def last_block_without_release(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    block = T.cta_id([8])
    T.thread_id([1])
    y[8 + block] = x[block]  # fault
    if not FAULTY:
        T.cuda.thread_fence()
    if T.cuda.atomic_add(y.ptr_to([1]), 1) == 7:
        T.cuda.thread_fence()
        y[0] = sum(y[8 + other] for other in range(8))  # fault
        y[1] = 0


@faulty("data race", "of block 3 reads y[32]", X[:64].reshape(4, 16).sum(0))
def last_block_without_acquire(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    block, i = T.cta_id([4]), T.thread_id([16])
    y[32 + 16 * block + i] = x[16 * block + i]  # fault
    T.cuda.thread_fence()
    T.cuda.cta_sync()
    if T.cuda.syncthreads_or(i == 0 and T.cuda.atomic_add(y.ptr_to([N - 1]), 1) == 3):
        if not FAULTY:
            T.cuda.thread_fence()
        for other in range(4):
            y[i] += y[32 + 16 * other + i]  # fault


@faulty("data race", "of block 1 reads y[0]", np.cumsum(X[:8]))
def chain_with_relaxed_flags(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    T.cta_id([8])
    T.thread_id([1])
    turn = T.cuda.atomic_add(y.ptr_to([N - 1]), 1)
    ready = T.int32(turn == 0)
    while ready == 0:
        T.ptx["ld.acquire.gpu.global.b32"](ready, y.ptr_to([64 + turn - 1]))
    y[turn] = x[turn] + (y[turn - 1] if turn > 0 else 0)  # fault
    T.ptx[f"st.{'relaxed' if FAULTY else 'release'}.gpu.global.b32"](y.ptr_to([64 + turn]), 1)


@faulty("data race", "scope .gpu", X.sum())
def block_scoped_atomic_between_blocks(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.cta_id([2]) * 64 + T.thread_id([64])
    T.ptx[f"red.{'cta' if FAULTY else 'gpu'}.global.add.s32"](y.ptr_to([0]), x[i])  # fault


@faulty("data race", "reads y[0]", X[:32].sum())
def lock_released_without_fence(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.cta_id([32]) + T.thread_id([1])
    while T.cuda.atomic_cas(y.ptr_to([1]), 0, 1) != 0:
        pass
    T.cuda.thread_fence()
    y[0] += x[i]  # fault
    if not FAULTY:
        T.cuda.thread_fence()
    T.cuda.atomic_exch(y.ptr_to([1]), 0)


@faulty("data race", "reads stage[", X[:32])
def producer_arrives_before_storing(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    warp, lane = T.warp_id([2]), T.lane_id([32])
    stage = T.alloc_shared((32,), "int32")
    if warp == 0:
        if FAULTY:
            T.ptx.bar.arrive(1, 64)
        stage[lane] = x[lane]  # fault
        if not FAULTY:
            T.ptx.bar.arrive(1, 64)
    else:
        T.ptx.bar.sync(1, 64)
        y[lane] = stage[lane]  # fault


@faulty("unfinished copy", "reads stages[1, 0]", X[:32] + X[32:64])
def one_copy_group_too_many_in_flight(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([32])
    stages = T.alloc_shared((2, 32), "int32")
    for k in range(2):
        source = x.ptr_to([32 * k + i])
        T.ptx["cp.async.ca.shared.global"](stages.ptr_to([k, i]), source, 4)  # fault
        T.ptx.cp.async_.commit_group()
    for k in T.unroll(2):
        T.ptx.cp.async_.wait_group(1 if FAULTY else 1 - k)
        y[i] += stages[k, i]  # fault


@faulty("unfinished copy", "reads tile[0]", X)
def copy_never_committed(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((N,), "int32")
    T.ptx["cp.async.ca.shared.global"](tile.ptr_to([i]), x.ptr_to([i]), 4)  # fault
    if not FAULTY:
        T.ptx.cp.async_.commit_group()
    T.ptx.cp.async_.wait_group(0)
    T.cuda.cta_sync()
    y[i] = tile[i]  # fault


@faulty("data race", "only the thread's own copies", X[np.arange(N) // 2])
def barrier_before_the_copy_wait(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((N,), "int32")
    T.ptx["cp.async.ca.shared.global"](tile.ptr_to([i]), x.ptr_to([i]), 4)  # fault
    if FAULTY:
        T.cuda.cta_sync()
    T.ptx.cp.async_.wait_all()
    if not FAULTY:
        T.cuda.cta_sync()
    y[i] = tile[i // 2]  # fault


@faulty("data race", "reads 16 bytes at tile[0, 0]", X[:32])
def matrix_loaded_before_it_is_stored(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    warp, lane = T.warp_id([2]), T.lane_id([32])
    tile = T.alloc_shared((8, 4), "int32")
    if warp == 0:
        tile[lane // 4, lane % 4] = x[lane]  # fault
    if not FAULTY:
        T.cuda.cta_sync()
    if warp == 1:
        # Only the first eight lanes' addresses are used.
        T.ptx["ldmatrix.sync.aligned.m8n8.x1.shared.b16"](y[lane], tile.ptr_to([lane, 0]))  # fault


@faulty("data race", "the kernel before this one may still be running", 2 * X)
def read_before_the_grid_wait(x: Ints, y: Ints, FAULTY: T.constexpr):
    for i in T.parallel(N):
        y[i] = x[i]
    T.device_entry()
    i = T.thread_id([N])
    constant = x[i]
    if not FAULTY:
        T.ptx.griddepcontrol.wait()
    earlier = y[i]  # fault
    T.ptx.griddepcontrol.wait()
    y[i] = earlier + constant
