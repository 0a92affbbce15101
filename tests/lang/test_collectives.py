"""Ids, barriers, shuffles, votes and atomics."""

import ml_dtypes
import numpy as np
import pytest
from kernel_support import run

from ferrule import lang as T

FULL = 0xFFFFFFFF


def test_ids(device):
    @T.prim_func
    def kernel(out: T.Buffer((6, 256, 9), "int32")):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 2})
        cluster, member = T.cluster_id([3]), T.cta_id_in_cluster([2])
        x, y, z = T.thread_id([16, 4, 4])
        ids = (T.thread_id(), T.warp_id([8]), T.lane_id([32]), T.warpgroup_id([2]))
        more = (T.warp_id_in_wg([4]), T.thread_id_in_wg([128]), cluster, member, T.cta_id_in_pair())
        for position, value in enumerate(ids + more):
            out[T.cta_id(), (z * 4 + y) * 16 + x, position] = value

    b, t = np.indices((6, 256))
    expected = [t, t // 32, t % 32, t // 128, t // 32 % 4, t % 128, b // 2, b % 2, b % 2]
    (out,) = run(kernel, device, np.zeros((6, 256, 9), np.int32))
    np.testing.assert_array_equal(out, np.stack(expected, -1))


def test_a_block_declared_by_its_warps_in_a_grid_of_three_axes(device):
    @T.prim_func
    def kernel(out: T.Buffer((2, 3, "n", 2, 32), "int32")):
        T.device_entry()
        x, y, z = T.cta_id([out.shape[2], 3, 2])
        out[z, y, x, T.warp_id([2]), T.lane_id([32])] += 1

    assert (run(kernel, device, np.zeros((2, 3, 5, 2, 32), np.int32))[0] == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_shuffles_and_warp_reductions(device, dtype):
    @T.prim_func
    def kernel(x: T.Buffer((64,), dtype), out: T.Buffer((9, 64), dtype)):
        T.device_entry()
        tx = T.thread_id([64])
        v = x[tx]
        out[0, tx] = T.tvm_warp_shuffle(FULL, v, tx + 3, 8, 32)
        out[1, tx] = T.tvm_warp_shuffle_up(FULL, v, 3, 16, 32)
        out[2, tx] = T.tvm_warp_shuffle_down(FULL, v, 5, 16, 32)
        out[3, tx] = T.tvm_warp_shuffle_xor(T.tvm_warp_activemask(), v, 9, 32, 32)
        out[4, tx] = T.cuda.warp_sum(v)
        out[5, tx] = T.cuda.warp_max(v, 4)
        out[6, tx] = T.cuda.warp_min(v, width=16)
        out[7, tx] = T.tvm_warp_shuffle_xor(FULL, T.vector(v, v, -v, v), 1)[2]
        if tx % 32 < 16:
            out[8, tx] = T.tvm_warp_shuffle(0xFFFF, v, 2)

    x, t = np.random.default_rng(0).integers(-50, 50, 64).astype(dtype), np.arange(64)
    expected = [
        x[t // 8 * 8 + (t + 3) % 8],
        x[np.where(t % 16 >= 3, t - 3, t)],
        x[np.where(t % 16 < 11, t + 5, t)],
        x[t ^ 9],
        x.reshape(-1, 32).sum(1).repeat(32),
        x.reshape(-1, 4).max(1).repeat(4),
        x.reshape(-1, 16).min(1).repeat(16),
        -x[t ^ 1],
        np.where(t % 32 < 16, x[t // 32 * 32 + 2], 0),
    ]
    np.testing.assert_array_equal(run(kernel, device, x, np.zeros((9, 64), dtype))[1], expected)


def test_votes(device):
    @T.prim_func
    def kernel(out: T.Buffer((7, 64), "uint32")):
        T.device_entry()
        tx = T.thread_id([64])
        out[0, tx] = T.cuda.ballot_sync(FULL, tx % 3 == 0)
        out[1, tx] = T.cuda.any_sync(FULL, tx == 40)
        out[2, tx] = T.cuda.all_sync(FULL, tx != 40)
        out[3, tx] = T.cuda.syncthreads_or(tx == 40) + 2 * T.cuda.syncthreads_or(tx == 64)
        out[4, tx] = T.cuda.syncthreads_and(tx != 40) + 2 * T.cuda.syncthreads_and(tx != 64)
        out[5, tx] = T.cuda.elect_sync()
        if tx % 2:
            out[6, tx] = T.tvm_warp_activemask() & 0x55555555

    t = np.arange(64)
    ballots = np.packbits(t % 3 == 0, bitorder="little").view(np.uint32).repeat(32)
    expected = np.broadcast_arrays(ballots, t >= 32, t < 32, 1, 2, t % 32 == 0, 0)
    np.testing.assert_array_equal(
        run(kernel, device, np.ones((7, 64), np.uint32) * np.uint32(t % 2))[0], expected
    )


@pytest.mark.parametrize("warps", [1, 5, 32])
def test_block_reductions_can_share_their_scratch(device, warps):
    @T.prim_func
    def kernel(x: T.Buffer((warps * 32,), "int32"), out: T.Buffer((3, warps * 32), "int32")):
        T.device_entry()
        tx = T.thread_id([warps * 32])
        scratch = T.alloc_shared((warps,), "int32")
        out[0, tx] = T.cuda.cta_sum(x[tx], warps, scratch.ptr_to([0]))
        out[1, tx] = T.cuda.cta_max(x[tx], warps, scratch)
        out[2, tx] = T.cuda.cta_min(x[tx], warps, scratch)

    x = np.random.default_rng(0).integers(1, 10**6, warps * 32, np.int32)
    _, out = run(kernel, device, x, np.zeros((3, len(x)), np.int32))
    assert ([x.sum(), x.max(), x.min()] == out.T).all()


def test_named_barriers_pass_data_between_warpgroups(device):
    @T.prim_func
    def kernel(out: T.Buffer((128,), "int32")):
        T.device_entry()
        group, tx = T.warpgroup_id([2]), T.thread_id_in_wg([128])
        stage = T.alloc_shared((2, 128), "int32")
        if group == 1:
            stage[0, tx] = tx * 2
            T.cuda.warpgroup_sync(1)
            stage[1, tx] = stage[0, 127 - tx]
            T.ptx.bar.arrive(2, 256)
        else:
            T.ptx.bar.sync(2, 256)
            out[tx] = stage[1, tx]
        T.ptx.bar.sync(0)

    assert run(kernel, device, np.zeros(128, np.int32))[0].tolist() == list(range(254, -1, -2))


@pytest.mark.parametrize("name", ["int32", "int64", "uint64", "bfloat16", "float32", "float64"])
def test_atomics(device, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    operations = {"add": np.add, "min": np.minimum, "max": np.maximum}
    if "int" in name:
        operations |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    @T.prim_func
    def kernel(
        x: T.Buffer((4, 16), name), out: T.Buffer((7, 2), name), old: T.Buffer((4, 16), name)
    ):
        T.device_entry()
        block, tx = T.cta_id([4]), T.thread_id([16])
        for row, operation in enumerate(operations):
            getattr(T.cuda, f"atomic_{operation}")(out.ptr_to([row, tx % 2]), x[block, tx])
        old[block, tx] = T.cuda.atomic_exch(out.ptr_to([6, 0]), x[block, tx])

    # The values are small enough for every order of addition to be exact.
    x = np.random.default_rng(0).integers(0 if name[0] == "u" else -6, 7, (4, 16)).astype(dtype)
    _, out, old = run(kernel, device, x, np.full((7, 2), 3, dtype), np.zeros_like(x))
    for found, function in zip(out, operations.values(), strict=False):
        np.testing.assert_array_equal(found, function.reduce(x.reshape(-1, 2), initial=3))
    assert sorted([*old.ravel(), out[6, 0]]) == sorted([*x.ravel(), 3])


def test_blocks_wait_for_earlier_blocks(device):
    @T.prim_func
    def kernel(
        x: T.Buffer((40,), "int32"), sums: T.Buffer((41,), "int32"), state: T.Buffer((2,), "int32")
    ):
        T.device_entry()
        T.cta_id([40])
        if T.thread_id([32]) == 0:
            ticket = T.cuda.atomic_add(state.ptr_to([0]), 1)
            start, turn = T.cuda.clock64(), -1
            while turn != ticket:
                T.ptx.ld.acquire.gpu.global_.s32(turn, state.ptr_to([1]))
                T.cuda.nano_sleep(20)
            sums[ticket + 1] = sums[ticket] + x[ticket] * (T.cuda.clock64() > start)
            T.ptx.st.release.gpu.global_.s32(state.ptr_to([1]), ticket + 1)

    x = np.arange(40, dtype=np.int32)
    _, sums, _ = run(kernel, device, x, np.zeros(41, np.int32), np.zeros(2, np.int32))
    np.testing.assert_array_equal(sums[1:], x.cumsum())


def test_a_lock_in_shared_memory(device):
    @T.prim_func
    def kernel(out: T.Buffer((1,), "int32")):
        T.device_entry()
        tx = T.thread_id([64])
        lock, total = T.shared_scalar("int32"), T.shared_scalar("int32")
        if tx == 0:
            lock, total = 0, 0
        T.cuda.cta_sync()
        while T.cuda.atomic_cas(T.address_of(lock), 0, 1) != 0:
            pass
        T.cuda.thread_fence()
        total += tx
        T.cuda.thread_fence()
        T.cuda.atomic_exch(T.address_of(lock), 0)
        T.cuda.cta_sync()
        out[0] = total

    assert run(kernel, device, np.zeros(1, np.int32))[0] == sum(range(64))
