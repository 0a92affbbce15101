from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import to_device
from faulty_kernels import accesses, arguments, races

import ferrule
from ferrule import lang as T


def checked(kernel):
    return ferrule.compile(kernel, check=True)


def test_a_report_shows_both_lines():
    with pytest.raises(ferrule.ExecutionError) as raised:
        checked(races.read_before_barrier.specialize(FAULTY=True))(*arguments())
    lines = [
        line.rpartition(".py:")[2].lstrip("0123456789") for line in str(raised.value).split("\n")
    ]
    assert lines[:-1] == [
        ": data race: thread 1 of block 0 reads tile[0]",
        "    y[i - 1] = tile[i - 1]  # fault",
        "               ^^^^^^^^^^^",
        ": thread 0 of block 0 wrote it, and nothing orders the two",
        "    tile[i] = x[i]  # fault",
        "    ^^^^^^^^^^^^^^",
        "hint: put T.cuda.warp_sync() or T.cuda.cta_sync() between them",
    ]


def test_checking_on_a_gpu_is_refused():
    with pytest.raises(ferrule.ArgumentError, match="runs a GPU kernel on the CPU"):
        ferrule.compile(accesses.left_neighbour.specialize(FAULTY=False), "cuda", check=True)


@pytest.mark.gpu
def test_tensors_on_a_gpu_are_refused():
    kernel = checked(accesses.left_neighbour.specialize(FAULTY=False))
    with pytest.raises(ferrule.ArgumentError, match="check=True, which runs on the CPU"):
        kernel(*(to_device(array, "cuda") for array in arguments()))


@T.prim_func
def gather(
    x: T.Buffer(("n",), "int32"), at: T.Buffer(("m",), "int64"), y: T.Buffer(("m",), "int32")
):
    T.device_entry()
    i = T.cta_id([T.ceildiv(at.shape[0], 64)]) * 64 + T.thread_id([64])
    if i < at.shape[0]:
        assert at[i] != -7, "minus seven"
        y[i] = x[at[i]]


def test_a_kernel_can_be_called_again_and_from_many_threads():
    kernel, x = checked(gather), np.arange(1000, dtype=np.int32)

    def attempt(index):
        at, y = np.arange(1000)[::-1].copy(), np.zeros(1000, np.int32)
        at[700] = index
        try:
            kernel(x, at, y)
        except ferrule.ExecutionError as error:
            return str(error)
        return str(np.array_equal(y, x[at]))

    wild = [1000, -1, 1 << 32, 1 << 62, -(1 << 63)]
    with ThreadPoolExecutor(4) as pool:
        *reports, failed, good = pool.map(attempt, [*wild, -7, 5])
    for index, report in zip(wild, reports, strict=True):
        assert f"thread 60 of block 10 reads x[{index}], but the shape is (1000,)" in report
    assert "minus seven" in failed
    assert good == "True"
    kernel(x, np.zeros(0, np.int64), np.zeros(0, np.int32))


def test_arguments_that_overlap_can_race():
    x = np.arange(100, dtype=np.int32)
    checked(gather)(x, np.arange(100), x)
    with pytest.raises(ferrule.ExecutionError, match="data race"):
        checked(gather)(x, np.arange(100)[::-1].copy(), x)


def test_the_shadow_follows_what_is_touched():
    @T.prim_func
    def sparse(x: T.Buffer((T.int64("n"),), "uint8")):
        T.device_entry()
        x[T.int64(T.thread_id([64])) << 25] += 1

    x = np.zeros(1 << 31, np.uint8)  # Its pages do not exist until they are touched.
    checked(sparse)(x)
    assert x[:: 1 << 25].tolist() == [1] * 64


def test_host_code_is_kept_within_its_arrays():
    @T.prim_func
    def pick(y: T.Buffer((1,), "int32"), which: T.int32):
        sizes = T.alloc_local((2,), "int32")
        sizes[0] = 5
        sizes[which] = 6
        chosen = sizes[0] + sizes[1]
        T.device_entry()
        y[T.thread_id([1])] = chosen

    kernel, y = checked(pick), np.zeros(1, np.int32)
    with pytest.raises(ferrule.ExecutionError, match=r"host code writes sizes\[1073741824\]"):
        kernel(y, 1 << 30)
    with pytest.raises(
        ferrule.ExecutionError, match=r"uninitialised read: host code reads sizes\[1"
    ):
        kernel(y, 0)
    assert y[0] == 0
    kernel(y, 1)
    assert y[0] == 11


def test_raw_cuda_may_compute_but_not_touch_memory():
    @T.jit
    def raw(y: T.Buffer((1,), "int32"), BY_POINTER: T.constexpr):
        T.device_entry()
        T.thread_id([1])
        if BY_POINTER:
            T.cuda.func_call("put", y.data, source_code="__device__ void put(int* p) { p[9] = 1; }")
        else:
            code = "__device__ int twice(int v) { return 2 * v; }"
            y[0] = T.cuda.func_call("twice", y[0], source_code=code, return_type="int32")

    y = np.full(1, 4, np.int32)
    checked(raw.specialize(BY_POINTER=False))(y)
    assert y[0] == 8
    with pytest.raises(ferrule.KernelError, match="cannot see what the raw CUDA `put`"):
        checked(raw.specialize(BY_POINTER=True))


def test_patient_and_indirect_code_is_no_fault():
    @T.prim_func
    def patient(limit: T.Buffer((1,), "int32"), y: T.Buffer((64,), "int32")):
        T.device_entry()
        i = T.thread_id([64])
        flag = T.alloc_shared((1,), "int32")
        flag[0] = 0
        T.cuda.cta_sync()
        turns = 0
        if i < 32:
            # Nothing in memory changes for a long time, while the other warp spins.
            for _ in range(limit[0]):
                turns += T.cuda.warp_max(1)
            while turns < 2 * limit[0]:
                turns += 1
            T.cuda.atomic_exch(flag.ptr_to([0]), 1)
        else:
            while not T.cuda.any_sync(0xFFFFFFFF, T.cuda.atomic_add(flag.ptr_to([0]), 0) == 1):
                pass
        odd, even = T.alloc_local((1,), "int32"), T.local_scalar("int32")
        either = T.decl_buffer((1,), "int32", data=odd.data if i % 2 else T.address_of(even))
        either[0] = turns
        y[i] = odd[0] if i % 2 else even

    y = np.zeros(64, np.int32)
    checked(patient)(np.full(1, 2000, np.int32), y)
    assert y.tolist() == [4000] * 32 + [0] * 32


def test_a_long_chain_of_blocks_is_followed():
    @T.prim_func
    def total(
        x: T.Buffer(("n",), "int32"), sums: T.Buffer(("n",), "int32"), y: T.Buffer((2,), "int32")
    ):
        T.device_entry()
        block, lane = T.cta_id([x.shape[0]]), T.thread_id([2])
        if lane == 1:
            sums[block] = x[block]
        T.cuda.cta_sync()
        if lane == 0:
            T.cuda.thread_fence()
            if T.cuda.atomic_add(y.ptr_to([1]), 1) == x.shape[0] - 1:
                T.cuda.thread_fence()
                for other in range(x.shape[0]):
                    y[0] += sums[other]

    x, y = np.arange(50_000, dtype=np.int32), np.zeros(2, np.int32)
    checked(total)(x, np.empty_like(x), y)
    assert y[0] == x.sum()
