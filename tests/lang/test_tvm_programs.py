"""Programs in TVM's spellings."""

import numpy as np
import pytest
from kernel_support import define, run

import ferrule
from ferrule import ArgumentError, KernelError, tvm
from ferrule import lang as T

START = T.int32(3)


@T.prim_func
def count_from(out: T.Buffer((4,), "int32"), step: T.int32):
    T.device_entry()
    tx = T.thread_id([4])
    out[tx] = START + step * tx


def test_a_target_is_the_default_inside_its_with():
    with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}) as target:
        with tvm.target.Target("llvm"):
            on_cpu = tvm.compile(count_from).mod.imports[0]
        on_gpu = tvm.compile(tvm.IRModule({"main": count_from})).mod.imports[0]
    assert (on_cpu.target.device, on_gpu.target.arch) == ("cpu", target.arch)
    assert "__global__" in on_gpu.inspect_source("cuda") == on_gpu.inspect_source()
    with pytest.raises(ArgumentError, match="format 'cuda', not 'ptx'"):
        on_gpu.inspect_source("ptx")


def test_cuda_source_needs_no_gpu():
    with tvm.target.Target("cuda"):
        module = tvm.compile(count_from)
    assert "__global__" in module["main"].inspect_source("cuda")
    with pytest.raises(ferrule.FerruleError, match=r"cuda|GPU"):
        module(np.zeros(4, np.int32), 1)


def test_a_typed_constant_is_a_number_outside_a_kernel(device):
    assert START == 3
    assert START != -1
    assert not T.int32(0)
    assert (int(START * 2 + 1), int(T.uint8(START - 4)), float(T.float32(0.5))) == (7, 255, 0.5)
    assert [*range(START)] == [0, 1, {3: 2}[START]]
    assert run(count_from, device, np.zeros(4, np.int32), T.int32(2))[0].tolist() == [3, 5, 7, 9]


def test_narrow_loads_and_stores_take_any_register_that_is_wide_enough(device):
    loads = [(kind, register) for kind in ("u8", "s8") for register in ("uint8", "int16", "uint32")]
    loads += [("u16", "uint32"), ("s16", "int64"), ("b16", "int32"), ("s32", "int64")]

    @T.prim_func
    def kernel(out: T.Buffer((len(loads),), "int64"), stored: T.Buffer((4,), "uint8")):
        T.device_entry()
        T.thread_id([1])
        memory = T.alloc_shared((1,), "uint32")
        memory[0] = 0xF1F2F3F4
        for i, (kind, dtype) in enumerate(loads):
            register = T.alloc_local((1,), dtype)
            T.ptx[f"ld.shared.{kind}"](register[0], memory.data)
            out[i] = register[0]
        T.ptx.st.global_.u16(stored.data, memory[0])
        T.ptx.st.global_.u8(stored.ptr_to([2]), T.uint8(out[0] + 1))

    out, stored = run(kernel, device, np.zeros(len(loads), np.int64), np.zeros(4, np.uint8))
    memory = np.uint32([0xF1F2F3F4])
    for found, (kind, dtype) in zip(out, loads, strict=True):
        loaded = memory.view(f"{'u' * (kind[0] != 's')}int{kind[1:]}")
        assert found == loaded.astype(dtype)[0], (kind, dtype)
    assert stored.tolist() == [0xF4, 0xF3, 0xF5, 0]


def test_raw_cuda_can_print(device, capfd):
    source = '__device__ void print(int32_t n) { printf("got %d", n); printf("\\n"); }'

    @T.prim_func
    def kernel(x: T.Buffer((2,), "int32")):
        T.device_entry()
        T.thread_id([1])
        for i in range(2):
            T.cuda.func_call("print", x[i], source_code=source)

    run(kernel, device, np.int32([5, -6]))
    assert capfd.readouterr().out == "got 5\ngot -6\n"


def test_strides_and_offsets_of_parameters(device):
    @T.prim_func
    def kernel(a: T.handle, b: T.handle, c: T.handle, d: T.handle, pitch: T.int32):
        n, row, column, offset = T.int32(), T.int32(), T.int64(), T.int32()
        out = T.match_buffer(a, (2, n), "int32", strides=(row, column), elem_offset=offset)
        dense = T.match_buffer(b, (2, n), "int32", strides=(n, 1), elem_offset=0)
        padded = T.match_buffer(c, (2, 3), "int32", strides=(pitch, 1), elem_offset=1)
        turned = T.match_buffer(d, (2, 3), "int32", strides=[1, 2])
        T.device_entry()
        i, j = T.thread_id([2, 3])
        out[i, j] = dense[i, j] + padded[i, j] * 10 + turned[i, j] * 100 + offset
        out[i, j] += (row * 10 + column) * 1000

    x, wide = np.arange(6, dtype=np.int32).reshape(2, 3), np.arange(8, dtype=np.int32).reshape(2, 4)
    out, *_ = run(kernel, device, x, x, wide, x.T.copy(), 4)
    np.testing.assert_array_equal(out, x + wide[:, 1:] * 10 + x * 100 + 31000)
    with pytest.raises(ArgumentError, match="`padded` needs 9 elements, but the tensor has 8"):
        run(kernel, device, x, x, wide, x, 5)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu("sm_90a"))])
def test_tensor_maps_from_the_drivers_arguments(where):
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

    @T.prim_func
    def kernel(x: T.Buffer((6, 16), "int32"), y: T.Buffer((4, 8), "int32")):
        source: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        axes = T.meta_var((16, 6, 64, 8, 4, 1, 1))
        T.call_packed(
            "runtime.cuTensorMapEncodeTiled", source, "int32", 2, x.data, *axes, 0, 1, 2, 0
        )
        target = T.tvm_stack_alloca("tensormap", 1)
        T.tensormap_encode_tiled(
            target, y.data, 8, 4, 32, 8, 4, 1, 1, descriptor_dtype="int32", rank=2, swizzle=1
        )
        T.device_entry()
        T.thread_id([1])
        tile, barrier = T.alloc_shared((4, 8), "int32", align=1024), T.shared_scalar("uint64")
        T.ptx.mbarrier.init.shared.b64(T.address_of(barrier), 1)
        T.ptx.fence.proxy.async_()
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(T.address_of(barrier), 128)
        T.ptx[load](tile.data, T.address_of(source), 4, 1, T.address_of(barrier))
        T.cuda.mbarrier_wait(T.address_of(barrier), 0)
        store = T.ptx["cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"]
        store(T.address_of(target), 0, 0, tile.data)
        T.ptx.cp.async_.bulk.commit_group()
        T.ptx.cp.async_.bulk.wait_group(0)

    x = np.arange(96, dtype=np.int32).reshape(6, 16)
    np.testing.assert_array_equal(
        run(kernel, where, x, np.zeros((4, 8), np.int32))[1], x[1:5, 4:12]
    )


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("T.address_of(m)", "is empty"),
        ("T.call_packed('other', m)", "the only packed function"),
        ("T.tensormap_encode_tiled(m, x.data, 8, 8, descriptor_dtype='int32', rank=1)", "takes 3"),
        ("T.call_packed(ENCODE, m, 'int32', 1, x.data, 8, 8, 2, 0, 0, 0, 0)", "must be 1"),
        ("T.call_packed(ENCODE, m, 'int32', 1, x.data, 8, 8, 1, 0, 0, 0, 1)", "oob_fill=1"),
    ],
)
def test_a_tensor_map_that_cannot_be_made(line, text):
    head = "@T.prim_func\ndef f(x: T.Buffer(8, 'int32')):\n  m = T.tvm_stack_alloca('tensormap', 1)"
    with pytest.raises(KernelError, match=text):
        define(f"{head}\n  {line}", ENCODE="runtime.cuTensorMapEncodeTiled")
