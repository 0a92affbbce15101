"""`print` in a kernel, against what Python prints."""

import numpy as np
import pytest
from kernel_support import define, run

from ferrule import KernelError
from ferrule import lang as T

FLOATS = np.float32([0.1, -2, 1 / 3, 16777216, 1e-5, 3.4e38, 0, -0.0, np.inf, np.nan, 123456.79])


def report(i, x):
    print("plain 100%", i, i > 1, [i, "a"], (i,), None)
    print(i - 5, x, sep=" | ", end=";\n")
    print(f"{i=} {i:03d} {i:>4}|{i:<4}|{i:+} {i * 99:#06x} {i:.1f} {x:8.3f} {x:e} {'s':>3}")
    print(*[i + k for k in range(40)])


def test_a_kernel_prints_what_python_would(device, capfd):
    helper = T.inline(report)

    @T.prim_func
    def kernel(x: T.Buffer(FLOATS.shape, "float32"), n: T.int32):
        print("while parsing")
        T.device_entry()
        T.thread_id([1])
        for i in range(n):
            helper(i, x[i])
        print(x.vload([0], "float32x2"), f"{T.vector(n, 2):3d}", T.float16(x[0]), T.uint64(2**63))

    assert capfd.readouterr().out == "while parsing\n"
    run(kernel, device, FLOATS, len(FLOATS))
    found = capfd.readouterr().out

    class Float(float):
        def __str__(self):
            return repr(float(str(np.float32(self))))

    for i, x in enumerate(FLOATS):
        report(i, Float(x))
    assert found == capfd.readouterr().out + f"[0.1, -2.0] [ 11,   2] 0.1 {2**63}\n"


def test_host_code_prints_at_each_call(device, capfd):
    @T.prim_func
    def kernel(x: T.Buffer(("n",), "int32")):
        print("shape", x.shape)
        if len(x) > 2:
            print("long")
        for i in T.parallel(len(x)):
            x[i] = 0

    for n in (2, 3):
        run(kernel, device, np.zeros(n, np.int32))
    assert capfd.readouterr().out == "shape (2,)\nshape (3,)\nlong\n"


@pytest.mark.parametrize(
    ("call", "text"),
    [
        ("print(x)", "T.print_buffer"),
        ("print(f'{x[0]:,}')", "the format `,`"),
        ("print(f'{x[0]:d}')", "cannot print float32"),
        ("print(x[0], file=3)", "standard output"),
    ],
)
def test_what_cannot_be_printed(call, text):
    with pytest.raises(KernelError, match=text):
        define(f"@T.prim_func\ndef f(x: T.Buffer((2,))):\n  for i in T.parallel(1): {call}")
