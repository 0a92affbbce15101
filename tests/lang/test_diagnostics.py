"""Each mistake is reported at the line that is marked with `# <-`."""

import textwrap

import pytest
from kernel_support import define

from ferrule import ArgumentError, FerruleError, KernelError
from ferrule import lang as T

HEADER = """\
@T.prim_func
def kernel(A: T.Buffer((8, 4), "float32"), I: T.Buffer((8,), "int32"), n: T.int32):
"""
ENTRY = "T.device_entry()\ntx = T.thread_id([32])\n"

IN_DEVICE_CODE = [
    ("total = 0.0\nA[0, 0] = totl  # <-", "did you mean `total`?"),
    ("T.cuda.cta_synk()  # <-", "did you mean `cta_sync`?"),
    ("T.aloc_shared((4,))  # <-", "did you mean `alloc_shared`?"),
    ("T.alloc_local((4,), 'flaot32')  # <-", "did you mean `float32`?"),
    ("if n > 0:\n  x = 1\nelse:\n  x = 2\nI[0] = x  # <-", "`x` is not defined here"),
    ("for i in range(4):\n  pass\nI[0] = i  # <-", "`i` is not defined here"),
    ("A[tx] = 1.0  # <-", "`A` has 2 axes, but 1 index is given"),
    ("I[0] = A[tx] + 1  # <-", "`A` has 2 axes, but 1 index is given"),
    ("I[0] = I[0, 1]  # <-", "`I` has 1 axis, but 2 indices are given"),
    ("A[0, 4] = 1.0  # <-", "index 4 is out of range for axis 1"),
    ("for i in T.unroll(9):\n  I[i] = 0  # <-", "index 8 is out of range"),
    ("I[-1] = 1  # <-", "indices do not wrap"),
    ("v = A.vload([0, 2], 'float32x4')  # <-", "a vector of 4 at index 2"),
    ("v = A.vload([0, 0], 'int32x4')  # <-", "cannot be accessed as int32x4"),
    ("v = A.permute(1, 0).vload([0, 0], 'float32x4')  # <-", "not contiguous"),
    ("A[0, 0:2] = 1.0  # <-", "a slice is not one element"),
    ("B = A.view(5, 7)  # <-", "the view has 35 elements"),
    ("B = A.view(5, -1)  # <-", "do not fill that shape"),
    ("T.alloc_shared((4,), align=4096)  # <-", "up to 1024"),
    ("T.cuda.grid_sync()  # <-", "split the work into two launches"),
    ("if A.ndim != 3:\n  raise ValueError('rank')  # <-", "ValueError: rank"),
    ("if n:\n  raise ValueError('n')  # <-", "`raise` is not supported"),
    ("I[A[0, 0]] = 1  # <-", "an index must be an integer"),
    ("s = 0\ns += A[0, 0]  # <-", "start it as `s = T.float32(...)`"),
    ("s = 0\ns += T.int64(n)  # <-", "`s` began as int32"),
    ("s = 0.0\ns += T.float64(n)  # <-", "`s` began as float32"),
    ("s = False\ns = n  # <-", "`s` began as bool"),
    ("I[0] = 1 << 31  # <-", "does not fit in int32"),
    ("I[0] = n / 2  # <-", "use // to divide integers"),
    ("I[0] = A[0, 0] % 2  # <-", "T.fmod"),
    ("I[0] = A[0, 0] & 1  # <-", "`&` takes integers, not float32"),
    ("I[0] = T.uint32(n) + -1  # <-", "-1 is not a uint32"),
    ("I[0] = 2**n  # <-", "1 << n"),
    ("n += 1  # <-", "`n` is a parameter"),
    ("while n < 9:\n  n += 1  # <-", "`n` is a parameter"),
    ("k: T.let = n\nk = 2  # <-", "`k` is a T.let"),
    ("for i in range(4):\n  i += 1  # <-", "`i` is a loop variable"),
    ("k = 4\nr = T.alloc_local((k,))\nk = 5  # <-", "needs its value while compiling"),
    ("r = T.alloc_local((n,))  # <-", "must be a constant"),
    ("r = T.alloc_buffer((4,))  # <-", "cannot allocate global memory"),
    ("for i in T.unroll(n):  # <-\n  pass", "must be a constant"),
    ("for i in range(0, 4, 0):  # <-\n  pass", "cannot be 0"),
    ("I[0] = [1, 2, 3][n]  # <-", "only known at run time"),
    ("w = [0.0]\nw[0] += A[0, 0]  # <-", "T.alloc_local"),
    ("w = []\nif n:\n  w.append(A[0, 0])\nA[1, 0] = w[0]  # <-", "a block that has ended"),
    ("B = A\nif n:\n  B = I  # <-", "cannot change inside a run-time block"),
    ("ty = T.thread_id([64])  # <-", "declares 64 threads along x"),
    ("w = T.warp_id([4])  # <-", "declares 128 threads"),
    ("b = T.cta_id([tx])  # <-", "must be known before the kernel starts"),
    ("b = T.cta_id([I[0]])  # <-", "must be known before the kernel starts"),
    ("x, y = T.cta_id([1, 70000])  # <-", "0 to 65535 blocks along y"),
    ("s = T.alloc_shared((128, 128))  # <-", "65536 bytes of static shared memory"),
    ("s = T.alloc_buffer((1 << 16,), scope='shared.dyn')  # <-", "no GPU gives a block more"),
    ("s = T.SMEMPool()\nt = T.alloc_buffer((4,), scope='shared.dyn')  # <-", "only one allocation"),
    ("T.device_entry()  # <-", "already device code"),
    ("try:  # <-\n  pass\nfinally:\n  pass", "`try` is not supported"),
    ("import math  # <-", "`import` is not supported"),
    ("I[0] = (k := 1)  # <-", "`:=` is not supported"),
    ("return 1  # <-", "cannot return a value"),
    ("T.cuda.cta_sync  # <-", "never called"),
    ("I[0] == 1  # <-", "`=` assigns"),
    ("I[0] = T.exp(1.0, 2.0)  # <-", "wrong arguments for `T.exp`"),
    ("I[0] = 1 // 0  # <-", "ZeroDivisionError"),
    ("assert 1 > 2  # <-", "always fails"),
    ("T.static_assert(A.ndim == 3, 'rank')  # <-", "static assertion failed: rank"),
    ("T.attr({'tirx.max_register': 64})  # <-", "did you mean `tirx.max_registers`?"),
    ("T.cuda.atomic_add(I[0], 1)  # <-", "must be a pointer"),
    ("T.cuda.atomic_add(I.ptr_to([0]), 1.5)  # <-", "the value is a float"),
    ("T.cuda.warp_sum(n, 3)  # <-", "power of two"),
    ("T.cuda.printf('%d %d', n)  # <-", "2 conversions, and 1 values"),
    ("T.cuda.printf('%n', n)  # <-", "`%n` cannot print"),
    ("T.cuda.printf('%d', A[0, 0])  # <-", "must be an integer"),
    ("I[0] = T.reinterpret('int16', n)  # <-", "int32 has 4 bytes"),
    ("T.ptx.prmt.b23(I[0], n, n, n)  # <-", "the closest supported one is `prmt.b32`"),
    ("T.ptx.prmt.b32(I[0], n, n)  # <-", "takes 4 operands, but 3"),
    ("T.ptx.prmt.b32(n, n, n, n)  # <-", "must be a variable"),
    ("T.ptx.lop3.b32(I[0], n, n, n, 256)  # <-", "from 0 to 255"),
    ("T.ptx.ld.shared.b32(I[0], I.data)  # <-", "must point to shared memory"),
    ("T.ptx.ld.global_.v4.b64(I[0], I.data)  # <-", "is not supported"),
    ("T.ptx.ex2.approx.f32(A[0, 0], n)  # <-", "must be float32"),
    ("T.ptx.bar.sync(1, 48)  # <-", "whole warps"),
    ("T.ptx.bar.sync(16, 32)  # <-", "0 to 15"),
    ("def f(x):\n  if x:\n    return 1\nI[0] = f(n)  # <-", "on every path"),
    ("def f(x):\n  return f(x)  # <-\nI[0] = f(n)", "calls deep"),
]
IN_WHOLE_KERNELS = [
    ("A[0, 0] = 1.0  # <-", "call T.device_entry()"),
    ("tx = T.thread_id([32])  # <-", "call T.device_entry()"),
    ("T.device_entry()  # <-\nA[0, 0] = 1.0", "how many threads"),
    ("T.device_entry()\ntx = T.thread_id([2048])  # <-", "1 to 1024 threads"),
    ("T.device_entry()\nx, y = T.thread_id([64, 64])  # <-", "1 to 1024 threads, not 4096"),
    (f"m = T.int32()\n{ENTRY}I[0] = m  # <-", "`m` has no value here"),
    (f"k = n\n{ENTRY}k += 1  # <-", "belongs to the host code"),
    ("for i in T.parallel(8):\n  break  # <-", "separate threads"),
    ("k = 0\nfor i in T.parallel(8):\n  k += I[i]  # <-", "belongs to the host code"),
]
CASES = [(ENTRY + body, text) for body, text in IN_DEVICE_CODE] + IN_WHOLE_KERNELS


def assert_located(source, text):
    with pytest.raises(KernelError) as info:
        define(source)
    lines = textwrap.dedent(source).lstrip("\n").splitlines()
    marked = next(number for number, line in enumerate(lines, 1) if line.endswith("# <-"))
    assert text in str(info.value)
    assert info.value.span.line == marked
    assert lines[marked - 1].strip() in str(info.value)
    return info.value


@pytest.mark.parametrize(("body", "text"), CASES, ids=[text for _, text in CASES])
def test_a_mistake_in_the_body(body, text):
    assert_located(HEADER + textwrap.indent(body, "    "), text)


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        ("A", "needs an annotation"),
        ("A: int", "cannot be annotated with int"),
        ("A: T.handle", "the handle `A` has no buffer"),
        ("A: T.Buffer", "takes its dtype from an argument"),
        ("A: T.Buffer((-1,))", "an extent cannot be -1"),
        ("A: T.Buffer((1,) * 9)", "at most 8 axes"),
        ("N: T.constexpr", "decorate it with @T.jit"),
        ("*A", "*args"),
    ],
)
def test_a_mistake_in_the_signature(parameters, text):
    body = textwrap.indent(ENTRY, "    ")
    assert_located(f"@T.prim_func\ndef kernel({parameters}):  # <-\n{body}", text)


def test_a_function_without_device_code():
    assert_located("@T.prim_func\ndef kernel(n: T.int32):  # <-\n    pass", "has no device code")


@pytest.mark.parametrize(
    ("decorator", "line", "text"),
    [
        ("@T.inline", "return x / 2", "use // to divide"),
        ("", "return x / 2", "use // to divide"),
        ("", "return 1 if x else 2", "decorate the function with @T.inline"),
        ("", "return x + missing", "NameError"),
    ],
)
def test_a_mistake_in_a_helper_names_both_lines(decorator, line, text):
    body = textwrap.indent(ENTRY + "I[0] = half(n)", "    ")
    failure = assert_located(
        f"#\n{decorator}\ndef half(x):\n    {line}  # <-\n{HEADER}{body}", text
    )
    assert str(failure).endswith(f"called from {failure.span.file}:9")


def test_a_helper_with_too_many_arguments_is_refused_before_any_target_is_chosen():
    body = textwrap.indent(ENTRY + "clear(I, 1)  # <-", "    ")
    assert_located(f"@T.inline\ndef clear(B):\n    B[0] = 0\n{HEADER}{body}", "too many positional")


def test_the_underline_marks_the_faulty_part():
    failure = assert_located(HEADER + textwrap.indent(ENTRY + "I[0] = 1 + nn  # <-", "    "), "nn")
    assert "    I[0] = 1 + nn  # <-\n               ^^\n" in str(failure)


def test_source_that_cannot_be_read():
    with pytest.raises(KernelError, match="define it in a file or a notebook cell"):
        exec("@T.prim_func\ndef kernel(): pass", {"T": T})


def test_the_language_outside_a_kernel():
    with pytest.raises(FerruleError, match="inside a"):
        T.thread_id([32])
    with pytest.raises(FerruleError, match="inside a"):
        T.exp(1.0)
    kernel = define(HEADER + textwrap.indent(ENTRY, "    "))["kernel"]
    with pytest.raises(ArgumentError, match=r"ferrule.compile\(kernel\)"):
        kernel(1, 2, 3)
