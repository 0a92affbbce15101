"""Faults that one thread commits on its own."""

import numpy as np

from faulty_kernels.cases import Ints, N, X, faulty
from ferrule import lang as T


@faulty(
    "out of bounds", "thread 32 of block 2 writes y[128], but the shape is (128,)", np.full(N, 7)
)
def unguarded_tail(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.cta_id([3]) * 48 + T.thread_id([48])
    if FAULTY or i < N:
        y[i] = 7  # fault


@faulty("out of bounds", "thread 0 of block 0 reads x[-1]", np.ones(N))
def left_neighbour(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    y[i] = x[i] - (x[i - 1] if FAULTY or i > 0 else 0)  # fault


@faulty("out of bounds", "thread (8, 0) of block 0 reads rows[0, 8]", X.reshape(16, 8).T)
def swapped_axes(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    row, column = T.thread_id([16, 8])
    rows = x.view(16, 8)
    y[column * 16 + row] = rows[column, row] if FAULTY else rows[row, column]  # fault


@faulty("out of bounds", "thread 64 of block 0 writes tile[64]", X[::-1])
def shared_tile_too_small(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((64 if FAULTY else N,), "int32")
    tile[i] = x[i]  # fault
    T.cuda.cta_sync()
    y[i] = tile[N - 1 - i]


@faulty("out of bounds", "writes window[4]", X.reshape(32, 4)[:, 0])
def local_array_overrun(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([32])
    window = T.alloc_local((4,), "int32")
    for k in range(5 if FAULTY else 4):
        window[k] = x[(4 * i + k) % N]  # fault
    y[i] = window[x[0] - 1]


@faulty("out of bounds", "starts at byte 256 of memory that has 256 bytes", X)
def view_beyond_its_memory(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    memory = T.alloc_buffer((256 if FAULTY else 512,), "uint8", scope="shared.dyn")
    words = T.decl_buffer((N,), "int32", data=memory.data)
    words[i] = x[i]  # fault
    T.cuda.cta_sync()
    y[i] = words[i]


@faulty("out of bounds", "atomically updates y[128]", np.ones(N))
def histogram_bin_too_large(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    T.cuda.atomic_add(y.ptr_to([x[i] if FAULTY else x[i] - 1]), 1)  # fault


@faulty("out of bounds", "in none of the call's tensors", X)
def wild_pointer(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    address = T.reinterpret("uint64", y.data)
    if FAULTY:
        address = address & 0xFFF
    target = T.decl_buffer((N,), "int32", data=T.reinterpret(T.handle("int32"), address))
    target[i] = x[i]  # fault


@faulty("out of bounds", "reads 16 bytes at x[128]", X)
def copy_without_source_size(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    tile = T.alloc_shared((4 * N,), "int32")
    size = T.uint32(16 if FAULTY or i < 32 else 0)
    T.ptx["cp.async.cg.shared.global"](tile.ptr_to([4 * i]), x.ptr_to([4 * i]), 16, size)  # fault
    T.ptx.cp.async_.wait_all()
    T.cuda.cta_sync()
    y[i] = tile[i] + tile[N + i]


@faulty("misaligned access", "reads 16 bytes at x[6]", X[:64].reshape(8, 8)[:, :4])
def vector_load_from_odd_rows(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    row = T.thread_id([8])
    y.vstore([4 * row], x.vload([row * (6 if FAULTY else 8)], "int32x4"))  # fault


@faulty("misaligned access", "writes 16 bytes at tile[1, 0]", X)
def padded_rows_break_alignment(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    row = T.thread_id([32])
    tile = T.alloc_shared((32, 5 if FAULTY else 8), "int32")
    tile.vstore([row, 0], x.vload([4 * row], "int32x4"))  # fault
    T.cuda.cta_sync()
    for k in range(4):
        y[4 * row + k] = tile[row, k]


@faulty("uninitialised read", "atomically updates total[0]", X.sum())
def shared_sum_never_cleared(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    total = T.alloc_shared((1,), "int32")
    if not FAULTY and i == 0:
        total[0] = 0
    T.cuda.cta_sync()
    T.cuda.atomic_add(total.ptr_to([0]), x[i])  # fault
    T.cuda.cta_sync()
    y[0] = total[0]


@faulty("uninitialised read", "thread 0 of block 1 reads tile[63]", X[:100].sum())
def ragged_tile_not_padded(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    block, i = T.cta_id([2]), T.thread_id([64])
    tile = T.alloc_shared((64,), "int32")
    if block * 64 + i < 100:
        tile[i] = x[block * 64 + i]
    elif not FAULTY:
        tile[i] = 0
    T.cuda.cta_sync()
    T.cuda.atomic_add(y.ptr_to([0]), tile[63 - i])  # fault


@faulty("uninitialised read", "reads sums[0]", X.reshape(32, 2, 2).sum(1))
def accumulator_never_cleared(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([32])
    sums = T.alloc_local((2,), "int32")
    if not FAULTY:
        sums[0], sums[1] = 0, 0
    for k in range(4):
        sums[k % 2] += x[4 * i + k]  # fault
    y[2 * i], y[2 * i + 1] = sums[0], sums[1]


@faulty("uninitialised read", "thread 100 of block 0 reads the variable `sign`", np.sign(101 - X))
def variable_set_on_some_paths(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    sign: T.int32
    if x[i] < 101:
        sign = 1
    elif x[i] > 101:
        sign = -1
    elif not FAULTY:
        sign = 0
    y[i] = sign  # fault


@faulty("division by zero", "thread 15 of block 0", 1000 // np.maximum(X % 16, 1))
def empty_group_average(x: Ints, y: Ints, FAULTY: T.constexpr):
    T.device_entry()
    i = T.thread_id([N])
    count = x[i] % 16
    y[i] = 1000 // (count if FAULTY else max(count, 1))  # fault
