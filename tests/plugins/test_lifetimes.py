import copy
import gc
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from arrays import to_device
from sample_plugins import Affine, Lookup

import ferrule
from ferrule.ir.types import TYPE_CODES
from ferrule.plugins.calling import on_demand
from ferrule.plugins.compiling.definition import Definition
from ferrule.runtime import arrays, bridge

ONES = np.ones(3, np.float32)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_outlives_its_original(device, duplicate):
    plugin = duplicate(duplicate(Affine)(b=[1, 2, 3]))
    tensor = duplicate(ferrule.Tensor.from_numpy(ONES, device))
    gc.collect()
    others = [(Affine(b=7 * ONES), ferrule.Tensor.from_numpy(9 * ONES, device)) for _ in range(9)]
    assert plugin(tensor).numpy().tolist() == [2, 3, 4]
    assert others[0][1].numpy().tolist() == [9, 9, 9]


def test_pickling_says_what_to_send_instead():
    with pytest.raises(ferrule.ArgumentError, match=r"plugin\.fields"):
        pickle.dumps(Affine(b=ONES))
    with pytest.raises(ferrule.ArgumentError, match=r"ferrule\.registry\.find"):
        pickle.dumps(Affine)
    with pytest.raises(ferrule.ArgumentError, match=r"\.numpy\(\)"):
        pickle.dumps(ferrule.Tensor((1,)))


def test_a_call_survives_another_with_other_constant_inputs(monkeypatch):
    plugin, x = Lookup(constant_inputs="table"), np.int32([0])

    def allocate_while_another_thread_calls(_, shape):
        monkeypatch.undo()
        assert plugin(x, np.float32([5])).item() == 25
        return np.empty(shape, np.float32)

    key = np.ndarray, TYPE_CODES["float32"]
    monkeypatch.setitem(arrays._makers, key, allocate_while_another_thread_calls)
    assert plugin(x, np.float32([3])).item() == 9


def test_clones_share_what_was_prepared_from_a_constant_input():
    torch = pytest.importorskip("torch")
    plugin, table, x = Lookup(constant_inputs="table"), torch.tensor([3.0]), np.int32([0])
    assert plugin(x, table).item() == 9
    table.numpy()[0] = 5  # PyTorch does not count this change, so only preparing again shows it.
    assert plugin.clone(offset=1)(x, table).item() == 10
    table += 1
    assert plugin.clone(offset=1)(x, table).item() == 37


@pytest.mark.gpu
def test_a_graph_keeps_the_prepared_data_that_it_captured():
    import torch

    plugin, graph = Lookup(constant_inputs="table"), torch.cuda.CUDAGraph()
    x, table = to_device(np.int32([0]), "cuda"), to_device(np.float32([3]), "cuda")
    plugin(x, table)
    with torch.cuda.graph(graph):
        y = plugin(x, table)
    assert [plugin(x, table * n).item() for n in (2, 3, 4)] == [36, 81, 144]
    graph.replay()
    assert y.item() == 9


FORK_WHILE_PREPARING = """if True:
    import os, signal, threading, time, numpy as np, ferrule
    from sample_plugins import Lookup

    x, source = np.int32([2]), Lookup(table=[1, 2, 3])
    source(x)
    large, is_done = np.ones(1 << 22, np.float32), False

    def keep_preparing():
        plugin = source.clone(table=large)
        while not is_done:
            plugin.clone()(x)

    thread = threading.Thread(target=keep_preparing)
    thread.start()
    try:
        for _ in range(10):
            time.sleep(0.003)
            if os.fork() == 0:
                signal.alarm(10)
                os._exit(int(source.clone(table=[4, 5, 6])(x)[0]))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 36
    finally:
        is_done = True
"""


def test_a_child_that_is_forked_while_a_thread_prepares_can_prepare():
    tests = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", FORK_WHILE_PREPARING], cwd=tests, check=True)


def test_a_thread_can_compile_after_the_main_one_has_ended():
    script = (
        "import threading, numpy as np\n"
        "def late():\n"
        "    threading.main_thread().join()\n"
        "    import sample_plugins\n"
        "    print(sample_plugins.Lookup(table=[3])(np.int32([0])))\n"
        "threading.Thread(target=late).start()"
    )
    folder = sys.modules["sample_plugins"].__file__.rpartition("/")[0]
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True)
    assert done.stdout == b"[9.]\n", done.stderr


@pytest.mark.parametrize("is_caught", [True, False])
def test_an_interrupt_while_compiling_leaves_the_plugin_usable(monkeypatch, is_caught):
    def interrupt(*_):
        raise KeyboardInterrupt

    plugin = ferrule.Creator(Definition(Affine._definition.interface.cls, "Fresh", "1", ""))(b=ONES)
    with monkeypatch.context() as patch:
        patch.setattr(on_demand, "load_programs", interrupt)
        if not is_caught:  # As when the signal arrives just as the callback is entered.
            patch.setattr(bridge, "defer", interrupt)
            patch.setattr(sys, "unraisablehook", lambda _: None)
        with pytest.raises(KeyboardInterrupt if is_caught else ferrule.ToolchainError):
            plugin(ONES)
    assert plugin(ONES).tolist() == [2, 2, 2]
