import pytest

from ferrule import KernelError
from ferrule import lang as T
from ferrule.ir import verifier, visit
from ferrule.ir.nodes import Assign, Launch, Let
from ferrule.ir.target import HOPPER
from ferrule.ir.types import FLOAT16, FLOAT32
from ferrule.lang.parser import host


@T.prim_func
def scale(A: T.Buffer((256,), "float32"), B: T.Buffer((256,), "float32")):
    T.device_entry()
    tx = T.thread_id([256])
    B[tx] = A[tx] * 2.0


@T.jit
def fill(x: T.Buffer, value: T.float32, bias: T.Optional(T.Buffer), *, THREADS: T.constexpr = 64):
    T.device_entry()
    i = T.cta_id([T.ceildiv(x.size, THREADS)]) * THREADS + T.thread_id([THREADS])
    if i < x.size:
        x[i] = value if bias is None else value + bias[i]


def launches(function):
    return [stmt for stmt in visit.statements(function.body) if isinstance(stmt, Launch)]


def test_a_launcher_binds_every_parameter_from_a_slot():
    function = host.launcher(scale.ir_for(HOPPER))
    verifier.verify(function)
    (launch,) = launches(function)
    assert function.params == ()
    assert launch.name == "scale_kernel"
    assert [type(stmt) for stmt in launch.body] == [Let, Assign]


def test_host_code_launches_one_template_with_several_types():
    def enqueue(x, y):
        scratch = host.workspace((x.size,), "float32")
        fill(scratch, 1.0, None)
        fill(x, 2.0, scratch, THREADS=128)
        scale(scratch, y)
        scale(y, scratch)
        rows = x.view(-1, x.shape[-1])
        for row in T.parallel(T.prod(x.shape[:-1])):
            y[row, 0] = rows[row, x.shape[-1] - 1]

    tensors = [host.SlotTensor("x", 0, FLOAT16), host.SlotTensor("y", 1, FLOAT32, 2)]
    function = host.parse_host(enqueue, lambda: tensors, name="plugin")
    names = [launch.name for launch in launches(function)]
    assert names == ["fill_kernel"] * 2 + ["scale_kernel"] * 2 + ["plugin_kernel"]


def test_a_launch_with_the_wrong_dtype_is_located():
    def enqueue(x):
        scale(x, x)

    with pytest.raises(KernelError, match=r"takes float32, but this tensor holds float16") as info:
        host.parse_host(enqueue, lambda: [host.SlotTensor("x", 0, FLOAT16)], name="plugin")
    assert "scale(x, x)" in str(info.value)


def test_a_kernel_that_is_called_directly_has_no_workspace():
    @T.prim_func
    def kernel(x: T.Buffer((256,), "float32")):
        scale(x, T.alloc_buffer((256,)))

    with pytest.raises(KernelError, match="only a plugin has workspace"):
        host.launcher(kernel.ir_for(HOPPER))


def test_a_triton_launch_names_the_import_that_it_needs(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr("ferrule.lang.core.extensions.stand_ins", {})

    @triton.jit
    def nothing(x):
        pass

    with pytest.raises(KernelError, match=r"add `import ferrule\.foreign`"):

        @T.prim_func
        def kernel(x: T.Buffer((4,), "float32")):
            nothing[(1,)](x)
