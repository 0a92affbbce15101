from ferrule import lang as T
from ferrule.compiler import programs
from ferrule.compiler.resources import kernel_resources
from ferrule.ir.target import HOPPER, cpu_target
from ferrule.lang.parser import host


@T.prim_func
def lean(x: T.Buffer((32,))):
    T.device_entry()
    thread = T.thread_id([32])
    fixed, sized = T.alloc_shared((32,)), T.alloc_buffer((64,), scope="shared.dyn")
    fixed[thread] = sized[thread] = x[thread]
    T.cuda.cta_sync()
    x[thread] = fixed[31 - thread] + sized[31 - thread]


@T.prim_func
def spilling(x: T.Buffer((96, 1024))):
    T.device_entry()
    thread = T.thread_id([1024])  # So many leave each 64 registers.
    held = T.alloc_local((96,))
    for i in T.unroll(96):
        held[i] = x[i, thread]
    T.cuda.cta_sync()
    for i in T.unroll(96):
        x[i, 1023 - thread] = held[i]


@T.prim_func
def serialised(x: T.Buffer((128,)), turns: T.int32):
    T.device_entry()
    thread = T.thread_id([128])
    tile, sums = T.alloc_shared((64, 64), "float16", align=1024), T.alloc_local((4,))
    sums.vstore([0], T.Broadcast(0.0, 4))
    operand = T.cuda.wgmma.descriptor(tile.data, swizzle=128)
    T.ptx.wgmma.fence.sync.aligned()
    for _ in range(turns):
        T.ptx.wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16(
            *sums, operand, operand, True, 1, 1, 0, 0
        )
        sums[0] += 1  # While it is in flight.
    T.ptx.wgmma.commit_group.sync.aligned()
    T.ptx.wgmma.wait_group.sync.aligned(0)
    x[thread] = sums[0] + sums[3]


@T.prim_func
def all_three(a: T.Buffer((32,)), b: T.Buffer((96, 1024)), c: T.Buffer((128,)), turns: T.int32):
    lean(a)
    spilling(b)
    serialised(c, turns)


def resources(kernel, target):
    return kernel_resources(programs.generate(host.launcher(kernel.ir_for(target)), target))


def test_each_kernel_has_its_own_figures_and_problems():
    first, second, third = resources(all_three, HOPPER)
    assert (first.kernel, third.kernel) == ("lean_kernel", "serialised_kernel")
    assert (first.dynamic_shared_bytes, second.dynamic_shared_bytes) == (256, 0)
    assert first.static_shared_bytes >= 128 > second.static_shared_bytes
    assert first.problems == ()
    assert 0 < first.registers < second.registers <= 64
    assert min(second.spill_store_bytes, second.spill_load_bytes, second.stack_bytes) >= 4 * 32
    assert ["spills" in problem for problem in second.problems] == [True]
    assert any("serialized" in problem for problem in third.problems)


def test_code_for_the_cpu_has_no_gpu_kernels():
    assert resources(lean, cpu_target()) == ()
