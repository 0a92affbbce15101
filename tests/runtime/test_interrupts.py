"""A signal's handler runs during a CPU kernel, and stops the kernel if it raises."""

import faulthandler
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from networks import network_of

import ferrule
from ferrule import lang as T
from ferrule import loading
from ferrule.compiler import programs
from ferrule.hosts import onnxruntime
from ferrule.ir.target import cpu_target
from ferrule.lang.parser.host import launcher

WAYS = ["end", "while", "for", "nested", "grid", "barrier", "other_block", "host", "launches"]


@T.jit
def as_loops(x: T.Buffer((2,), "int64"), way: T.int32, n: T.int64):
    T.device_entry()
    block, _ = T.cta_id([(1 << 31) - 1 if way == 4 else 2, 65535 if way == 4 else 1])
    T.thread_id([1])
    total = T.int64(0)
    while total >= 0 and (way == 1 or (way == 6 and block == 1)):
        total += 1
    if way == 2:
        for i in range(n):
            total = total * 3 + x[i % 2]
    if way == 3:
        for _ in range(n):
            for j in range(way - 2):
                total = total * 3 + x[j + 1]
    if block == 0 and (way != 4 or total != 0):
        x[0] = total + 7


@T.jit
def as_fibers(way: T.int32):
    T.device_entry()
    T.thread_id([64])
    turns = T.int64(0)
    while way == 5 and turns >= 0:
        turns += 1
        T.cuda.cta_sync()


@T.prim_func
def endless(x: T.Buffer((2,), "int64"), way: T.int32):
    n = T.int64(way) << 58
    turns = T.int64(0)
    while way == 7 and turns >= 0:
        turns += 1
    for _ in range(n if way == 8 else 1):
        for i in T.parallel(1):
            x[i] = 0
    as_loops(x, way, n)
    as_fibers(way)


@ferrule.plugin(namespace="interrupts")
class Spin:
    x = ferrule.Input("int32", ndim=1)
    in_prepare: int = 0

    def outputs(self, x):
        return x

    @ferrule.prepare
    def one(self):
        one = ferrule.workspace((1,), "int32")
        for i in T.parallel(1):
            one[i] = 1
            while self.in_prepare:
                pass
        return one

    def enqueue(self, x, y):
        one = self.one
        for i in T.parallel(x.size):
            y[i] = x[i] + one[0]
            while x[i] < 0:
                pass


@contextmanager
def handling(handler):
    """Sends a signal once the process has computed for a while, which an endless kernel does."""
    previous = signal.signal(signal.SIGVTALRM, handler)
    faulthandler.dump_traceback_later(120, exit=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGVTALRM, previous)


@contextmanager
def interrupted():
    with pytest.raises(KeyboardInterrupt), handling(signal.default_int_handler):
        yield


@pytest.mark.parametrize("check", [False, True])
def test_each_sort_of_endless_kernel_is_stopped(check):
    kernel, x = ferrule.compile(endless, "cpu", check=check), np.ones(2, np.int64)
    for way in range(1, len(WAYS)):
        kernel(x, 0)
        assert x[0] == 7
        with interrupted():
            kernel(x, way)


def test_a_plugin_its_prepare_step_and_an_engine_are_stopped():
    plugin, good, bad = Spin(), np.int32([1, 2]), np.int32([1, -1])
    context = ferrule.build(network_of(plugin, x=("int32", (2,))), {}, device="cpu").context()
    for call in (plugin, lambda x: context.run({"x": x})["y"]):
        assert call(good).tolist() == [2, 3]
        with interrupted():
            call(bad)
        assert call(good).tolist() == [2, 3]
    with interrupted():
        plugin.clone(in_prepare=1)(good)
    assert plugin.clone(in_prepare=0)(good).tolist() == [2, 3]

    with (
        pytest.raises(ferrule.FerruleError, match="already in the middle"),
        handling(lambda *_: context.run({"x": good})),
    ):
        context.run({"x": bad})


def test_an_exported_library_is_stopped(tmp_path):
    path = onnxruntime.export([Spin], tmp_path / "lib.so", devices=["cpu"], archs=["x86-64"]).path
    plugin = loading.open_library(path).creators[0]()
    with interrupted():
        plugin(np.int32([-1]))
    assert plugin(np.int32([1])).tolist() == [2]


@T.prim_func
def wait_for_flag(flag: T.Buffer((2,), "int32")):
    T.device_entry()
    T.thread_id([1])
    while T.cuda.atomic_add(flag.data, 0) == 0:
        flag[1] = 1
    flag[1] = 2


def test_a_kernel_goes_on_after_a_handler_that_does_not_raise():
    kernel, flag = ferrule.compile(wait_for_flag, "cpu"), np.zeros(2, np.int32)
    kernel(np.ones(2, np.int32))
    with handling(lambda *_: flag.fill(1)):
        kernel(flag)
    assert flag.tolist() == [1, 2]


def test_a_loop_that_steps_through_memory_has_no_poll():
    @T.prim_func
    def sums(x: T.Buffer(("m", "n"), "float32"), y: T.Buffer(("m",), "float32")):
        for row in T.parallel(len(y)):
            for i in range(x.shape[1]):
                y[row] += x[row, i]
            for _ in range(100):
                y[row] *= y[row]

    def code(kernel):
        return programs.generate(launcher(kernel.ir_for(cpu_target())), cpu_target()).host

    assert "poll" not in code(sums)
    assert "poll" in code(wait_for_flag)
