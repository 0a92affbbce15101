"""What goes wrong in a Triton kernel on the CPU is reported at the user's Triton line."""

import numpy as np
import pytest
import triton
import triton.language as tl
from foreign.cpu_launches import launch
from triton.language.extra import libdevice

import ferrule
from ferrule import lang as T


def assert_reported(failure, *texts):
    for text in (__file__, *texts):
        assert text in str(failure.value)


@triton.jit
def fetch(pointers, mask):
    return tl.load(pointers, mask)


@triton.jit
def faulty(source, target, n, fault):
    program = tl.program_id(0)
    i = program * 64 + tl.arange(0, 64)
    values = fetch(source + i, i < n + (fault == 1))
    tl.device_assert((values >= 0) | (fault != 2), "no negative values")
    tl.assume(fault != 3)
    tl.store(target + i - (fault == 4) * program * 16, values + i // tl.minimum(n - i, 1), i < n)
    if fault == 6:
        tl.atomic_add(target + 100, 1.0, sem="relaxed", scope="cta")
    while fault == 5:
        fault += tl.atomic_add(target.to(tl.pointer_type(tl.int32)) + 100, 0)


@T.prim_func
def with_fault(x: T.Buffer((96,)), y: T.Buffer((101,)), fault: T.int32):
    faulty[(2,)](x, y, 96, fault, debug=True)


@pytest.mark.parametrize(
    ("fault", "texts"),
    [
        (1, ("out of bounds", "source[96]", "return tl.load(pointers, mask)")),
        (2, ("no negative values",)),
        (3, ("tl.assume is false",)),
        (4, ("data race", "target[48]", "tl.store(target + i - (fault == 4)")),
        (5, ("deadlock", "while fault == 5")),
        (6, ("data race", 'scope="cta"')),
    ],
)
def test_a_fault_is_found_at_its_line(fault, texts):
    checked, x = ferrule.compile(with_fault, target="cpu", check=True), -np.ones(96, "float32")
    y = np.zeros(101, "float32")
    checked(x, y, 0)
    np.testing.assert_array_equal(y[:96], x + np.arange(96))
    with pytest.raises(ferrule.ExecutionError) as failure:
        checked(x, y * 0, fault)
    assert_reported(failure, *texts)


@triton.jit
def overlapping(target):
    i = tl.program_id(0) * 16 + tl.arange(0, 32)
    tl.store(target + i, i + 1)


def test_programs_may_store_the_same_values_to_overlapping_blocks():
    y = np.zeros(64, "int32")
    launch(overlapping, (3,), y)
    np.testing.assert_array_equal(y, np.arange(1, 65))


@triton.jit
def copy(source, target, n):
    i = tl.arange(0, 64)
    tl.store(target + i, tl.load(source + i, i < n), i < n)


@ferrule.plugin(namespace="tests.triton")
class ThroughWorkspace:
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        scratch = ferrule.workspace((64,))
        copy[(1,)](x, scratch, T.min(x.shape[0], 40))
        copy[(1,)](scratch, y, x.shape[0])


@pytest.mark.parametrize("arch", ["cpu", "sm_90a"])
def test_a_read_of_unwritten_workspace(arch):
    plugin, x = ferrule.emulated(ThroughWorkspace, arch, check=True)(), np.ones(41, "float32")
    np.testing.assert_array_equal(plugin(x[:40]), x[:40])
    with pytest.raises(ferrule.ExecutionError) as failure:
        plugin(x)
    assert_reported(failure, "uninitialised read", "source[40]", "tl.load(source + i, i < n)")


@triton.jit
def keep_positive(x, kept, count, n):
    i = tl.arange(0, 64)
    values = tl.load(x + i, i < n, 0.0)
    is_kept = values > 0
    tl.store(kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1, values, is_kept)
    tl.store(count, tl.minimum(tl.sum(is_kept.to(tl.int32)), n // 2))


@ferrule.plugin(namespace="tests.triton")
class AtMostHalfPositive:
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.shape[0] // 2)
        return ferrule.TensorSpec((count,), x.dtype), count

    def enqueue(self, x, kept, count):
        keep_positive[(1,)](x, kept, count, x.shape[0])


def test_an_output_whose_size_depends_on_data_is_kept_within_its_bound():
    kept, count = AtMostHalfPositive()(np.float32([1, -2, -3, 4, -5, -6]))
    assert (np.asarray(kept).tolist(), int(np.asarray(count))) == ([1, 4], 2)
    with pytest.raises(ferrule.ExecutionError) as failure:
        AtMostHalfPositive()(np.ones(64, "float32"))
    assert_reported(failure, "beyond the end of the output `kept`")


@ferrule.plugin(namespace="tests.triton")
class Backwards:
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        copy[(1,)](y, x, x.shape[0])


def test_a_store_to_an_input_is_refused():
    with pytest.raises(ferrule.KernelError) as failure:
        Backwards()(np.ones(4, "float32"))
    assert_reported(failure, "writes to an input", "tl.store(target + i")


@triton.jit
def for_gpus(x, USE_ASSEMBLY: tl.constexpr):
    a = tl.load(x + tl.arange(0, 4))
    if USE_ASSEMBLY:
        a = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [a], tl.float32, True, 1)
    else:
        a = libdevice.add_rd(a, a)
    tl.store(x + tl.arange(0, 4), a)


@pytest.mark.parametrize(
    ("uses_assembly", "texts"),
    [(True, ("inline assembly", "mov.b32")), (False, ("__nv_fadd_rd", "libdevice.add_rd(a, a)"))],
)
def test_what_the_cpu_cannot_do_is_refused(uses_assembly, texts):
    with pytest.raises(ferrule.KernelError) as failure:
        launch(for_gpus, (1,), np.zeros(4, "float32"), uses_assembly)
    assert_reported(failure, "only runs on a GPU", *texts)
