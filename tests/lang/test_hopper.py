"""Hopper's asynchronous instructions against NumPy, on both devices."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from kernel_support import compile_for_gpu, define, run

import ferrule
from ferrule import ArgumentError, ExecutionError, KernelError
from ferrule import lang as T
from ferrule.runtime import devices

SIGNALLED = "shared::cluster.global.mbarrier::complete_tx::bytes"
DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}


@pytest.fixture(autouse=True)
def _needs_hopper(request):
    if request.node.get_closest_marker("gpu"):
        capability = devices.describe(devices.resolve("cuda")).target.compute_capability
        if capability != 90:
            pytest.skip("not a Hopper GPU")


def numbered(*shape, dtype=np.int32):
    return (np.arange(np.prod(shape)) + 1).astype(dtype).reshape(shape)


def swizzled(tile, width):
    """The bytes of a tile: chunk j of each 128 bytes i changes place with chunk j ^ i."""
    lines = tile.reshape(-1).view(np.uint8).reshape(-1, 8, 16)
    chunks = np.arange(8) ^ np.arange(len(lines))[:, None] % max(width // 16, 1)
    return np.take_along_axis(lines, chunks[..., None], 1).reshape(-1)


@T.inline
def new_barrier(arrivals):
    barrier = T.alloc_shared((1,), "uint64")
    if T.thread_id() == 0:
        T.ptx.mbarrier.init.shared.b64(barrier.data, arrivals)
        T.ptx.fence.mbarrier_init.release.cluster()
    T.cuda.cluster_sync()
    return barrier.data


def test_a_ring_of_bulk_copies(device):
    @T.prim_func
    def kernel(x: T.Buffer((9, 64), "int32"), y: T.Buffer((64,), "int32")):
        T.device_entry()
        thread = T.thread_id([96])
        stage = T.alloc_shared((64,), "int32")
        filled, emptied = new_barrier(1), new_barrier(64)
        total = 0
        for row in range(9):
            if thread == 64:
                done = T.uint32(0)
                while done == 0:
                    T.ptx.mbarrier.try_wait.parity.shared.b64(done, emptied, T.uint32(~row & 1))
                T.ptx.mbarrier.expect_tx.shared.b64(filled, 256)
                T.ptx.cp.async_.bulk[SIGNALLED](stage.data, x[row].data, 256, filled)
                T.ptx.mbarrier.arrive.shared.b64(filled)
            elif thread < 64:
                T.cuda.mbarrier_wait(filled, row & 1)
                total += stage[63 - thread] * row
                T.ptx.mbarrier.arrive.shared.b64(emptied, 1)
        T.cuda.cta_sync()
        if thread < 64:
            stage[thread] = total
        T.ptx.fence.proxy.async_.shared__cta()
        T.cuda.cta_sync()
        if thread == 0:
            T.ptx["cp.async.bulk.prefetch.L2.global"](x.data, 256)
            T.ptx["cp.async.bulk.global.shared::cta.bulk_group"](y.data, stage.data, 256)
            T.ptx.cp.async_.bulk.commit_group()
            T.ptx.cp.async_.bulk.wait_group(0)

    x = numbered(9, 64)
    _, y = run(kernel, device, x, np.zeros(64, np.int32))
    np.testing.assert_array_equal(y, np.arange(9) @ x[:, ::-1])


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_boxes_are_swizzled_padded_and_clipped(device, swizzle):
    width = (swizzle or 48) // 2

    @T.prim_func
    def kernel(
        x: T.Buffer((3, 10, 40), "int16"),
        y: T.Buffer((3, 10, 40), "int16"),
        raw: T.Buffer((2, 32 * width), "uint8"),
    ):
        source = T.tensor_map(x[:, :, :37], (2, 8, width), swizzle=swizzle)
        target = T.tensor_map(y, (2, 8, width), swizzle=swizzle)
        T.device_entry()
        thread = T.thread_id([32])
        tile, barrier = T.alloc_shared((32 * width,), "uint8", align=1024), new_barrier(1)
        if thread == 0:
            T.ptx.prefetch.tensormap(source)
            T.ptx.mbarrier.arrive.expect_tx.shared.b64(barrier, source.box_bytes)
            T.ptx[f"cp.async.bulk.tensor.3d.{SIGNALLED}"](tile.data, source, 24, -1, 1, barrier)
        T.cuda.mbarrier_wait(barrier, 0)
        for i in range(thread, tile.size, 32):
            raw[0, i] = tile[i]
            raw[1, i] = tile[T.cuda.swizzle(i, swizzle) if swizzle else i]
        if thread == 0:
            store = T.ptx["cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group"]
            store(target, 8, 5, 0, tile.data)
            T.ptx.cp.async_.bulk.commit_group()
            T.ptx.cp.async_.bulk.wait_group.read(0)

    x = numbered(3, 10, 40, dtype=np.int16)
    _, y, raw = run(kernel, device, x, -x, np.zeros((2, 32 * width), np.uint8))
    box = np.pad(x[:, :, :37], ((0, 0), (1, 0), (0, 64)))[1:, :8, 24 : 24 + width].copy()
    np.testing.assert_array_equal(raw, [swizzled(box, swizzle), swizzled(box, 0)])
    expected = -x
    expected[:2, 5:, 8 : 8 + width] = box[:, :5, :32]
    np.testing.assert_array_equal(y, expected)


@T.prim_func
def gather_from_peers(
    x: T.Buffer((8, 32), "int32"), y: T.Buffer(("n", 3, 32), "int32"), size: T.int32
):
    rows = T.tensor_map(x, (1, 32))
    T.device_entry()
    block, rank, lane = T.cta_id([y.shape[0]]), T.cta_id_in_cluster([size]), T.thread_id([32])
    everyones, own = T.alloc_shared((8, 32), "int32", align=128), T.alloc_shared((2, 32), "int32")
    filled, passed, following = new_barrier(1), new_barrier(1), (rank + 1) % size
    own[0, lane] = block * 100 + lane
    T.ptx.fence.proxy.async_()
    T.cuda.cluster_sync()
    if lane == 0:
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(filled, T.uint32(128 * size))
        T.ptx[f"cp.async.bulk.tensor.2d.{SIGNALLED}.multicast::cluster"](
            everyones[rank].data, rows, 0, rank, filled, T.uint16((1 << size) - 1)
        )
        theirs = T.cuda.map_shared_rank(passed, following)
        T.ptx["mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64"](theirs, 128)
        T.ptx["cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"](
            T.cuda.map_shared_rank(own[1].data, following), own.data, 128, theirs
        )
    T.cuda.mbarrier_wait(filled, 0)
    T.cuda.mbarrier_wait(passed, 0)
    address: T.uint64
    T.ptx.mapa.u64(address, own.data, T.uint32(0))  # noqa: F821
    first = T.decl_buffer((32,), "int32", T.reinterpret(T.handle("int32", "shared"), address))  # noqa: F821
    y[block, 0, lane] = everyones[following, lane]
    y[block, 1, lane] = own[1, lane]
    y[block, 2, lane] = T.cuda.map_shared_rank(own, following)[0, 31 - lane] + first[lane]
    T.cuda.cluster_sync()


@pytest.mark.parametrize("size", [2, 3, 8])
def test_the_blocks_of_a_cluster_share_their_memory(device, size):
    x, block = numbered(8, 32), np.arange(24)[:, None]
    _, y = run(gather_from_peers, device, x, np.zeros((24, 3, 32), np.int32), size)
    ferrule.compile(gather_from_peers, check=True)(x, 0 * y, size)
    first = block - block % size
    np.testing.assert_array_equal(y[:, 0], x[(block[:, 0] + 1) % size])
    np.testing.assert_array_equal(y[:, 1], (first + (block - 1) % size) * 100 + np.arange(32))
    np.testing.assert_array_equal(
        y[:, 2], (2 * first + (block + 1) % size) * 100 + 31 + 0 * y[:, 2]
    )


def laid_out(matrix, width, is_transposed):
    """The bytes of a matrix with rows along K, and a descriptor's leading and stride offsets."""
    lines = np.ascontiguousarray(matrix.T if is_transposed else matrix).view(np.uint8)
    run = width or 16
    lines = np.pad(lines, ((0, 0), (0, -lines.shape[1] % run)))
    columns = lines.reshape(len(lines), -1, run).transpose(1, 0, 2)
    offsets = (len(lines) * run, 8 * run)
    data = swizzled(columns.copy(), width)
    return np.pad(data, (0, 8192 - data.size)), offsets[
        ::-1
    ] if is_transposed and not width else offsets


@pytest.mark.parametrize(
    ("types", "n", "swizzle", "a_place", "is_transposed"),
    [
        ("f32.bf16.bf16", 24, 128, "registers", False),
        ("f32.f16.f16", 8, 0, "shared", False),
        ("f32.f16.f16", 128, 128, "shared", True),
        ("f32.bf16.bf16", 64, 32, "registers", True),
        ("f16.f16.f16", 32, 0, "shared", True),
        ("f32.tf32.tf32", 16, 64, "registers", False),
        ("f32.e4m3.e5m2", 16, 32, "shared", False),
        ("s32.s8.u8", 48, 64, "registers", False),
    ],
)
def test_wgmma(device, types, n, swizzle, a_place, is_transposed):
    total, *factors = types.split(".")
    generator, k = np.random.default_rng(0), 32 // np.dtype(DTYPES[factors[0]]).itemsize
    a, b = (
        generator.integers(0 if kind == "u8" else -4, 5, (rows, k)).astype(DTYPES[kind])
        for kind, rows in zip(factors, (64, n), strict=True)
    )
    (a_bytes, a_offsets), (b_bytes, b_offsets) = (
        laid_out(m, swizzle, is_transposed) for m in (a, b)
    )
    dtype = {"f32": "float32", "f16": "float16", "s32": "int32"}[total]
    flags = [int(is_transposed)] * (1 + (a_place == "shared")) * (k == 16)
    signs = [] if total == "s32" else [1, -1]

    @T.prim_func
    def kernel(
        tiles: T.Buffer((2, 8192), "uint8"),
        words: T.Buffer((64, 8), "uint32"),
        d: T.Buffer((64, n), dtype),
    ):
        T.device_entry()
        warp, lane = T.warp_id([4]), T.lane_id([32])
        shared = T.alloc_shared((2, 8192), "uint8", align=1024)
        for i in range(T.thread_id(), shared.size, 128):
            shared.view(-1)[i] = tiles.view(-1)[i]
        T.ptx.fence.proxy.async_.shared__cta()
        T.cuda.cta_sync()
        row, sums = warp * 16 + lane // 4, T.alloc_local((n // 2,), dtype)
        registers = sums.view("uint32") if total == "f16" else sums
        if a_place == "shared":
            left = [
                T.cuda.wgmma.descriptor(
                    shared[0],
                    swizzle=swizzle,
                    leading_bytes=a_offsets[0],
                    stride_bytes=a_offsets[1],
                )
            ]
        else:
            left = [words[row + i % 2 * 8, i // 2 * 4 + lane % 4] for i in range(4)]
        right = T.alloc_local((1,), "uint64")
        T.cuda.wgmma.encode_matrix_descriptor(
            right.data,
            shared[1].data,
            *(x // 16 for x in b_offsets),
            (0, 32, 64, 128).index(swizzle),
        )
        for i in T.unroll(n // 2):
            sums[i] = 7
        T.cuda.wgmma.noop_barrier(*registers)
        T.ptx.wgmma.fence.sync.aligned()
        for adds in (False, True):
            T.ptx[f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types}"](
                *registers, *left, right[0], adds, *signs, *flags
            )
        T.ptx.wgmma.commit_group.sync.aligned()
        T.ptx.wgmma.wait_group.sync.aligned(0)
        T.cuda.wgmma.noop_barrier(*registers)
        for i in T.unroll(n // 2):
            d[row + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2] = sums[i]

    tiles = np.stack([a_bytes, b_bytes])
    *_, d = run(kernel, device, tiles, a.view(np.uint32), np.zeros((64, n), dtype))
    np.testing.assert_array_equal(d, (-2 if signs else 2) * a.astype(float) @ b.astype(float).T)


def test_warpgroups_trade_registers(device):
    @T.prim_func
    def kernel(y: T.Buffer((384,), "int32")):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        thread = T.thread_id([384])
        if thread < 128:
            T.ptx.setmaxnreg.dec.sync.aligned.u32(40)
            y[thread] = 1
        else:
            T.ptx.setmaxnreg.inc.sync.aligned.u32(232)
            y[thread] = 2

    (y,) = run(kernel, device, np.zeros(384, np.int32))
    assert y.tolist() == [1] * 128 + [2] * 256
    with pytest.raises(KernelError, match="needs sm_90a, but the target is sm_100"):
        compile_for_gpu(kernel, "sm_100")


@T.prim_func
def load_a_box(x: T.Buffer(("m", "n"), "int32"), width: T.int32, offset: T.int32, more: T.int32):
    rows = T.tensor_map(x, (2, width))
    T.device_entry()
    T.thread_id([1])
    tile, barrier = T.alloc_shared((1024,), "int32", align=128), new_barrier(1)
    T.ptx.mbarrier.arrive.expect_tx.shared.b64(barrier, T.uint32(rows.box_bytes + more))
    T.ptx[f"cp.async.bulk.tensor.2d.{SIGNALLED}"](tile.ptr_to([offset]), rows, 0, 0, barrier)
    T.cuda.mbarrier_wait(barrier, 0)


@pytest.mark.parametrize(
    ("columns", "width", "message"),
    [
        (6, 4, "stride .* 16 bytes .* not 24"),
        (8, 3, "row of the box .* not 12"),
        (8, 260, "1 to 256"),
    ],
)
def test_a_map_that_the_hardware_cannot_take_is_refused(device, columns, width, message):
    with pytest.raises(ArgumentError, match=rf"test_hopper.py:\d+.*`x`.*{message}"):
        run(load_a_box, device, numbered(4, columns), width, 0, 0)


@pytest.mark.parametrize(
    ("rows", "offset", "more", "message"),
    [(4, 4, 0, "aligned to 128 bytes"), (4, 0, 16, "deadlock"), (0, 0, 0, "empty tensor")],
)
def test_the_cpu_reports_what_would_stop_a_gpu(rows, offset, more, message):
    with pytest.raises(ExecutionError, match=message):
        ferrule.compile(load_a_box, target="cpu")(numbered(rows, 8), 4, offset, more)


def test_the_manuals_example(device):
    manual = (Path(__file__).parents[2] / "docs" / "hopper.md").read_text()
    kernel = define(re.search(r"```python\n(.*?)```", manual, re.S)[1])["multiply"]
    a, b = (np.float16(np.random.default_rng(0).integers(-3, 4, (rows, 200))) for rows in (64, 8))
    *_, c = run(kernel, device, a, b, np.zeros((64, 8), np.float32))
    np.testing.assert_array_equal(c, np.float32(a) @ np.float32(b).T)
    ferrule.compile(kernel, check=True)(a, b, c)


def test_a_cluster_must_divide_the_grid(device):
    with pytest.raises(ArgumentError, match="cluster"):
        run(gather_from_peers, device, numbered(8, 32), np.zeros((9, 3, 32), np.int32), 9)
