"""Each mistake is reported at the line that is marked with `# <-`, with its fix."""

import math
import textwrap

import numpy as np
import pytest
from kernel_support import define

from ferrule import KernelError, tile
from ferrule.ir.target import Target, cpu_target

AMPERE, TURING = Target("cuda", "sm_80"), Target("cuda", "sm_75")
HEADER = """\
@T.prim_func
def kernel(A: T.Buffer((64, 64), "float16"), I: T.Buffer((64,), "int32"), n: T.int32):
"""
LOOP = "for m in tile.blocks(n):\n  x = tile.load(A, (0, 0), (16, 32))\n"

IN_HOST_CODE = [
    ("tile.zeros(4)  # <-", "tiles exist only in the body of"),
    ("T.device_entry()\ntile.load(A, (0, 0), (4, 4))  # <-", "tiles exist only in the body of"),
    ("list(tile.blocks(4))  # <-", "only for a `for` statement"),
    ("for m in tile.blocks((4, 4), (2,)):  # <-\n  pass", "needs as many steps"),
    ("for m in tile.blocks(4, 0):  # <-\n  pass", "steps from 1 to"),
    ("for m in tile.blocks(4, n):  # <-\n  pass", "must be a constant"),
    ("for m in tile.blocks(2.5):  # <-\n  pass", "must be an integer"),
    ("for m in tile.blocks(4, warps=33):  # <-\n  pass", "1 to 32 warps"),
    (
        "for m in tile.blocks(4, warps=3):\n  tile.store(I, 0, tile.arange(1001))  # <-",
        "its extents and `warps`",
    ),
    ("for m in tile.blocks(4, stages=0):  # <-\n  pass", "1 to 16 stages"),
    ("for m in tile.blocks(4):  # <-\n  T.cta_id([2])", "shapes the grid itself"),
    ("for m in tile.blocks(4):  # <-\n  T.thread_id([64])", "with `warps=`"),
    ("for m in tile.blocks(4):  # <-\n  T.warp_id([2])", "declares 64 threads"),
    ("for m in tile.blocks(4):\n  break  # <-", "`break`"),
]
IN_THE_BODY = [
    ("for k in tile.blocks(4):  # <-\n  pass", "only possible in host code"),
    ("tile.zeros((n, 4))  # <-", "the extent of a tile must be a constant"),
    ("tile.zeros((0, 4))  # <-", "not the shape (0, 4)"),
    ("tile.zeros(4, 'float32x4')  # <-", "are numbers, not float32x4"),
    ("tile.full(4, x)  # <-", "16 x 32 tile"),
    ("tile.load(A, 0, (4, 4))  # <-", "give an index for each axis"),
    ("tile.load(I, 0, (4, 4))  # <-", "the tile has 2 axes"),
    ("tile.load(A, (0.5, 0), (4, 4))  # <-", "an index must be an integer"),
    ("tile.load(x, (0, 0), (4, 4))  # <-", "in global or shared memory, not a 16 x 32 tile"),
    ("tile.load(T.alloc_local((4,)), 0, 4)  # <-", "in global or shared memory"),
    ("tile.load(A, (0, tile.arange(4)), (4, 4))  # <-", "columns cannot be picked"),
    ("tile.load(A, (tile.arange(8), 0), (4, 4))  # <-", "it takes 4 integers"),
    ("tile.load(I, 0, 4, fill=1 << 40)  # <-", "does not fit in int32"),
    ("tile.store(A, (0, 0), 1.0)  # <-", "tile.full makes one"),
    ("tile.atomic_add(A.view('int8'), (0, 0), x)  # <-", "not int8"),
    ("tile.where(n > 0, 1, 2)  # <-", "`a if condition else b`"),
    ("tile.map(abs, n)  # <-", "tile.arange gives positions"),
    ("tile.map(lambda v: T.cuda.atomic_add(I.ptr_to([0]), 1), x)  # <-", "can only compute"),
    ("tile.map(lambda v: x.sum(), x)  # <-", "can only compute"),
    ("tile.map(lambda v: T.vector(v, v), x)  # <-", "are numbers, not float16x2"),
    ("tile.dot(x, x.T)  # <-", "`a @ b`"),
    ("tile.exp(x)  # <-", "such as T.exp and T.max"),
    ("x.to('float32')  # <-", ".astype(dtype)"),
    ("x.argmax(1)  # <-", "tile.arange where"),
    ("np.exp(x)  # <-", "a function of T"),
    ("math.exp(x)  # <-", "the functions of T"),
    ("tile.zeros(len(x) - 16)  # <-", "not the shape (0,)"),
    ("tile.store(A, (0, 0), A[:16])  # <-", "tile.load makes one"),
    ("A[:16, :32] = x  # <-", "or tile.store"),
    ("A[tile.arange(4), 0]  # <-", "tile.load gathers rows"),
    ("T = n + 1\nT.exp(x)  # <-", "hides the language"),
    ("x + x.T  # <-", "transpose with .T"),
    ("x - x.max(axis=1)  # <-", "keepdims=True"),
    ("x.sum(axis=2)  # <-", "cannot be reduced along"),
    ("x[0]  # <-", "can only be indexed by `None`"),
    ("x[:, :4]  # <-", "load the part that you need"),
    ("x[:, :] = 0  # <-", "tile.where"),
    ("A[0, 0] = x  # <-", "tile.store writes a tile"),
    ("x + A  # <-", "`A`"),
    ("if x > 0:  # <-\n  pass", "tile.where chooses by element"),
    ("a, b = x  # <-", "cannot be unpacked"),
    ("x @ x  # <-", "transpose the right side with .T"),
    ("x @ x.sum(0)  # <-", "two tiles of two axes"),
    ("x @ x.T.astype('float32')  # <-", "convert both with .astype"),
    ("x if n else x.T  # <-", "tile.where chooses by element"),
    ("for k in range(n):\n  x = x.T  # <-", "start it with the shape that it will have"),
    ("for k in range(n):\n  x += x.sum(0)  # <-", 'convert with .astype("float16")'),
    ("s = 0.0\nfor k in range(n):\n  s += x  # <-", "start it as a tile"),
    ("if T.thread_id() < 32:\n  x = x + 1  # <-\ntile.store(A, (0, 0), x)", "differs between"),
    ("if T.cuda.elect_sync():\n  tile.store(A, (0, 0), tile.zeros(4))  # <-", "differs between"),
    (
        "own = T.alloc_local((2,), 'int32')\nown[1:][0] = T.thread_id()\n"
        "tile.store(A, (own[1], 0), x)  # <-",
        "differs between",
    ),
    ("tile.store(A, (T.thread_id(), 0), x)  # <-", "differs between"),
]
ON_A_GPU = [
    (
        "tile.store(A, (0, 0), x.T @ tile.zeros((16, 4), 'float16'))  # <-",
        "multiples of 16, 16 and 8",
    ),
    ("tile.store(A, (0, 0), tile.zeros((512, 256)))  # <-", "use a smaller tile, or more warps"),
    ("tile.store(I, 0, tile.arange(1001))  # <-", "round its extents up to powers of two"),
    (
        "y = tile.load(A, (0, 0), (64, 1024))  # <-\ntile.store(A, (0, 0), y @ y.T)",
        "even with one stage",
    ),
]


def assert_located(body, text, target=AMPERE):
    source = HEADER + textwrap.indent(body, "    ")
    with pytest.raises(KernelError) as info:
        define(source, tile=tile, np=np, math=math)["kernel"].ir_for(target)
    lines = source.splitlines()
    assert text in f"{info.value.problem} {info.value.hint}"
    assert lines[info.value.span.line - 1].endswith("# <-")


@pytest.mark.parametrize(("body", "text"), IN_HOST_CODE, ids=[x[1] for x in IN_HOST_CODE])
def test_a_mistake_around_the_loop(body, text):
    assert_located(body, text)


@pytest.mark.parametrize(
    ("body", "text"), IN_THE_BODY + ON_A_GPU, ids=[x[1] for x in IN_THE_BODY + ON_A_GPU]
)
def test_a_mistake_in_the_body(body, text):
    assert_located(LOOP + textwrap.indent(body, "  "), text)


def test_tiles_that_are_too_large_for_the_cpu():
    body = (
        "for m in tile.blocks(n):  # <-\n  x = tile.load(A.view('float64'), (0, 0), (256, 512))\n"
    )
    assert_located(body + "  tile.store(A, (0, 0), x)", "use smaller tiles", cpu_target())


def test_a_product_on_a_gpu_without_the_tensor_cores_for_it():
    assert_located(LOOP + "  tile.store(A, (0, 0), x @ x.T)  # <-", "needs sm_80 or later", TURING)
