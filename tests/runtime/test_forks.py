"""A child that is forked while another thread is inside Ferrule works, or is refused."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import contextmanager

import numpy as np
import pytest
from hosts.tensorrt.support import export_for_this_machine
from kernel_support import compile_for_gpu, define
from networks import network_of

import ferrule
from ferrule import forks
from ferrule import lang as T
from ferrule.compiler import cache
from ferrule.hosts.tensorrt import hosting

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
PLUGIN = """
import ferrule
import {helper}

@ferrule.plugin(namespace="forks")
class Loaded:
    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        pass
"""
HELPER = """
import os, sys
if os.getpid() == {parent}:
    sys.modules["{events}"].has_started.set()
    sys.modules["{events}"].may_end.wait()
IS_WHOLE = True
"""


@ferrule.plugin(namespace="forks")
class Gated:
    x = ferrule.Input("int32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        for _ in T.parallel(1):
            y[0] = 0
            y[1] = 1
            while x[1] == 0:
                T.cuda.thread_fence()


def in_child(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@contextmanager
def beside(work, end):
    faulthandler.dump_traceback_later(180, exit=True)
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield thread
    finally:
        end()
        thread.join()
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def stuck_in(call):
    """Until the block ends, another thread is in the kernel of `Gated`."""
    gate = np.zeros(2, np.int32)
    call(np.int32([0, 1]))
    with beside(lambda: call(gate), lambda: gate.fill(1)) as thread:
        while time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) < 0.05:
            time.sleep(0.005)
        yield


def test_a_context_that_another_thread_is_running():
    network = network_of(Gated(), x=("int32", (2,)))
    context = ferrule.build(network, {}, device="cpu", time_tactics=False).context()

    def run():
        assert context.run({"x": np.int32([0, 1])})["y"].tolist() == [0, 1]

    with stuck_in(lambda x: context.run({"x": x})):
        in_child(run)


def test_a_tensorrt_plugin_that_another_thread_is_in(tmp_path):
    path = export_for_this_machine([Gated], tmp_path / "lib.so")
    plugin = hosting.open_library(path).creators[0]()

    def run():
        assert plugin(np.int32([0, 1])).tolist() == [0, 1]

    def be_refused():
        with pytest.raises(ferrule.PluginError, match="forked while another thread"):
            run()

    with stuck_in(plugin):
        in_child(be_refused)
    in_child(run)


def test_a_file_and_a_helper_that_another_thread_is_loading(tmp_path, monkeypatch):
    events = type(sys)("fork_events")
    events.has_started, events.may_end = threading.Event(), threading.Event()
    monkeypatch.setitem(sys.modules, "fork_events", events)
    (tmp_path / "slow.py").write_text(HELPER.format(parent=os.getpid(), events="fork_events"))
    (tmp_path / "ops.py").write_text(PLUGIN.format(helper="slow") + "assert slow.IS_WHOLE")

    def load():
        assert ferrule.load(tmp_path / "ops.py")[0].name == "Loaded"

    with beside(load, events.may_end.set):
        events.has_started.wait()
        in_child(load)


def test_a_compile_that_another_thread_is_in(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    source = "@T.prim_func\ndef fill(x: T.Buffer((1,))):\n    for i in T.parallel(1): x[i] = {}"
    first, second = (define(source.format(number))["fill"] for number in (1, 2))
    with beside(lambda: compile_for_gpu(first), lambda: None) as thread:
        while thread.is_alive() and not forks._unfinished:
            time.sleep(0.001)
        in_child(lambda: compile_for_gpu(second))
    assert len(list(cache.directory().glob("*.cubin"))) == 2
