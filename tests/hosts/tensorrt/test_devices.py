"""How an export treats several GPUs, seen by a driver that only counts."""

import subprocess
import sys

import fake_driver
from hosts.tensorrt.support import HERE
from sample_plugins import Affine

from ferrule.hosts import tensorrt
from ferrule.plugins.exporting.export import Use

SCRIPT = """if True:
    import _ctypes, ctypes, sys
    import numpy as np
    import slots

    driver = ctypes.CDLL(sys.argv[1])
    library = slots.Library(sys.argv[2])
    weights, x = slots.field("b", np.float32([1, 2, 3])), np.ones(3, np.float32)

    def counts(name, length):
        return list((ctypes.c_int * length).in_dll(driver, name))

    def enter(device):
        context = ctypes.c_void_p()
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        driver.cuCtxPushCurrent_v2(context)

    enter(0)
    built, floats = library.create("Affine", weights, on_cpu=False), [slots.dynamic("float32", [3])]
    assert built.configure(floats, floats)
    stored = [slots.field(*item) for item in built.serialized().items()]
    source, contexts = library.create("Affine", *stored, phase=slots.RUNTIME, on_cpu=False), []
    source.set_tactic(0)
    driver.cuCtxPopCurrent_v2(None)
    for device in (0, 1, 0, 1, 1):
        enter(device)
        contexts.append(source.clone().attach())
        assert counts("allocations", 3)[device] == 1  # Before the first request.
        assert contexts[-1].run([x], [x.copy()]) == 0
        driver.cuCtxPopCurrent_v2(None)
    assert counts("launches", 3) == [2, 3, 0]
    assert counts("allocations", 3) == [1, 1, 0]

    enter(2)
    assert library.create("Affine", weights, on_cpu=False) is None
    assert library.create("Affine", weights, on_cpu=True) is None

    del built, source, contexts
    _ctypes.dlclose(library.handle._handle)
    assert counts("live_allocations", 1) == counts("live_libraries", 1) == [0]
"""


def test_weights_exist_once_on_each_gpu_and_an_unsupported_one_is_refused(tmp_path):
    path = tensorrt.export(
        [Use(Affine(b=[1]), ("float32",))], tmp_path / "lib.so", archs=["sm_80"]
    ).path
    command = [sys.executable, "-c", SCRIPT, fake_driver.build(), path]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "holds code for sm_80, and none for cuda:2, which is sm_75" in done.stderr
    assert "holds code for sm_80, and none for this CPU" in done.stderr
