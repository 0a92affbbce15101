import numpy as np
import pytest
from arrays import to_device
from kernel_support import run

import ferrule
from ferrule import ArgumentError
from ferrule import lang as T

# Each takes a 4 x 6 x 8 tensor to a matrix: in the language, and in NumPy.
VIEWS = [
    (lambda x: x.view(-1, 16), lambda x: x.reshape(-1, 16)),
    (lambda x: x[2], lambda x: x[2]),
    (lambda x: x.sub[1:3, 4, :], lambda x: x[1:3, 4, :]),
    (lambda x: x[:, 1::2, 3], lambda x: x[:, 1::2, 3]),
    (lambda x: x.permute(2, 0, 1)[5], lambda x: x.transpose(2, 0, 1)[5]),
    (lambda x: x[1].view("int16"), lambda x: x[1].view(np.int16)),
    (lambda x: x[:, 2, 2:6].view("int64"), lambda x: x[:, 2, 2:6].view(np.int64)),
    (
        lambda x: T.decl_buffer((3, 5), "int32", x.data, strides=(1, 7), elem_offset=2),
        lambda x: np.lib.stride_tricks.as_strided(x.ravel()[2:], (3, 5), (4, 28)),
    ),
    (
        lambda x: T.decl_buffer((2, 3), "uint8", data=x.ptr_to([1, 0, 0]), byte_offset=4),
        lambda x: x[1].view(np.uint8).ravel()[4:10].reshape(2, 3),
    ),
]


@pytest.mark.parametrize("shape", [(4, 6, 8), ("a", "b", "c")], ids=["fixed", "symbolic"])
def test_views_address_what_numpys_do(device, shape):
    @T.prim_func
    def kernel(x: T.Buffer(shape, "int32"), out: T.Buffer((len(VIEWS), 16, 16), "int64")):
        T.device_entry()
        i, j = T.thread_id([16, 16])
        for case, (make, _) in enumerate(VIEWS):
            view = make(x)
            if i < view.shape[0] and j < view.shape[1]:
                out[case, i, j] = view[i, j]

    x = np.arange(1, 193, dtype=np.int32).reshape(4, 6, 8)
    _, out = run(kernel, device, x, np.zeros((len(VIEWS), 16, 16), np.int64))
    for found, (_, make) in zip(out, VIEWS, strict=True):
        view = make(x)
        np.testing.assert_array_equal(found, np.pad(view, [(0, 16 - n) for n in view.shape]))


def test_every_kind_of_memory(device):
    @T.prim_func
    def kernel(
        x: T.Buffer(("n",), "int32x4"), out: T.Buffer(("n",), "int32"), one: T.Buffer((), "int32")
    ):
        n = T.meta_var(len(x))
        T.device_entry()
        tx = T.thread_id([n])
        pool = T.SMEMPool()
        flags = pool.alloc((3,), "uint8")
        rows = pool.alloc((n,), "int32x4")
        pool.move_base_to(16)
        flat = pool.alloc((n * 4,), "int32")
        pool.commit()
        static = T.alloc_shared((64,), "int32")
        count = T.shared_scalar("int32")
        if tx == 0:
            count = one[()]
            flags[2] = 100
        rows[tx] = x[tx]
        static[tx] = tx
        T.cuda.cta_sync()
        mine = T.alloc_local((1,), "int32")
        mine = flat[(n - 1 - tx) * 4 + 1]
        extra = 0
        alias = T.decl_buffer((1,), "int32", data=T.address_of(extra))
        alias[0] = static[n - 1] + flags[2]
        address = T.reinterpret("uint64", out.data) + 4 * tx
        pointer = T.reinterpret(T.handle("int32"), address)
        T.decl_buffer((1,), "int32", data=pointer)[0] = (
            mine[0] + count + extra + T.cuda.ldg(one.data)
        )

    x = np.arange(40, dtype=np.int32).reshape(10, 4)
    _, out, _ = run(kernel, device, x, np.zeros(10, np.int32), np.array(1000, np.int32))
    np.testing.assert_array_equal(out, x[::-1, 1] + 2000 + 9 + 100)


def test_dynamic_shared_memory_beyond_the_static_limit(device):
    words = 15 * 1024

    @T.prim_func
    def kernel(out: T.Buffer((2,), "int32")):
        T.device_entry()
        tx = T.thread_id([2])
        large = T.alloc_buffer((words,), "int32", scope="shared.dyn")
        large[words - 1 - tx] = tx + 5
        T.cuda.cta_sync()
        out[tx] = large[words - 2 + tx]

    assert run(kernel, device, np.zeros(2, np.int32))[0].tolist() == [6, 5]


def test_a_call_checks_shapes_and_alignment(device):
    @T.prim_func
    def kernel(a: T.handle, b: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n, 4), "float32")
        B = T.match_buffer(b, (n * 4,), "float32")
        T.device_entry()
        row = T.cta_id([n])
        T.thread_id([1])
        B.vstore([row * 4], -A.vload([row, 0], "float32x4"))

    def ones(*shape):
        return to_device(np.ones(shape, np.float32), device)

    call = ferrule.compile(kernel, target=device)
    with pytest.raises(ArgumentError, match=r"`A` must have shape \(n, 4\), but has shape \(8,\)"):
        call(ones(8), ones(8))
    with pytest.raises(
        ArgumentError, match=r"`A` must have shape \(n, 4\), but has shape \(2, 3\)"
    ):
        call(ones(2, 3), ones(8))
    with pytest.raises(ArgumentError, match=r"\(n \* 4,\), but has shape \(9,\), and n is 2"):
        call(ones(2, 4), ones(9))
    with pytest.raises(ArgumentError, match="`B` must start at a multiple of 16 bytes"):
        call(ones(2, 4), ones(9)[1:])
    for rows in (0, 1):
        _, out = run(kernel, device, np.ones((rows, 4), np.float32), np.ones(rows * 4, np.float32))
        assert out.tolist() == [-1] * 4 * rows


def test_an_extent_that_does_not_fit_its_size_is_refused():
    @T.prim_func
    def kernel(x: T.Buffer(("n", "m"), "uint8")):
        T.device_entry()
        T.thread_id([1])

    with pytest.raises(ArgumentError, match=r"`m` is int32.*T\.int64\(\)"):
        ferrule.compile(kernel, target="cpu")(np.empty((0, 2**31), np.uint8))
