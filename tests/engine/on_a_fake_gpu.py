"""Faults and copies, where a kernel's work is done only once something waits for it."""

import ctypes
import logging
import sys
from typing import Literal

import numpy as np
import pytest
from networks import network_of

import ferrule
from ferrule import lang as T

driver = ctypes.CDLL(sys.argv[1])
queued, logged = [], []
logging.getLogger("ferrule").addFilter(lambda record: logged.append(record.getMessage()))


@ferrule.plugin
class Touch:
    state = ferrule.Input("float32", ndim=1, inplace=True)
    checks: Literal[True, False] = True

    def outputs(self, state):
        return state

    def enqueue(self, state):
        for _ in T.parallel(1):
            if self.checks:
                assert state[0] >= 0, "it is negative"
            state[0] += 1


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def on_launch(_config, _image, parameters):
    """The parameters are the state, the number of iterations and an fr::Faults."""
    if ctypes.c_float.from_address(ctypes.c_uint64.from_address(parameters[0]).value).value < 0:
        queued.append(list((ctypes.c_uint64 * 2).from_address(parameters[2])))


@ctypes.CFUNCTYPE(None)
def on_wait():
    while queued:
        slot, table = queued.pop()
        ctypes.c_uint64.from_address(slot).value = table


for name, hook in {"on_launch": on_launch, "on_wait": on_wait}.items():
    ctypes.c_void_p.in_dll(driver, name).value = ctypes.cast(hook, ctypes.c_void_p).value


def context_of(plugin, **options):
    engine = ferrule.build(network_of(plugin, state=("float32", [4])), device="cuda")
    return engine.context(cuda_graphs=False, **options)


on_host = {"state": np.ones(4, np.float32)}
good, bad = ({"state": ferrule.Tensor.from_numpy(on_host["state"] * n, "cuda")} for n in (1, -1))

context = context_of(Touch())
for _ in range(2):
    with pytest.raises(ferrule.ExecutionError, match=r"layer 'only': .*it is negative"):
        context.run(bad)
    context.run(good)
assert (context.synchronize().waits, logged) == (4, [])

context = context_of(Touch(), wait_for_faults=False)
for count, then in enumerate((lambda: context.run(on_host), context.synchronize), 1):
    context.run(bad)
    context.run(good)
    assert len(logged) == count - 1
    then()
    assert len(logged) == count
context.run(bad)
then = context = None
assert len(logged) == 3
assert all("layer 'only', in an earlier run: " in text for text in logged)

context, copied = context_of(Touch(checks=False)), ctypes.c_int64.in_dll(driver, "copied_bytes")
copied.value = 0
context.run(good, outputs=good)
assert (copied.value, context.synchronize().waits) == (0, 0)
context.run(good)
assert copied.value == 16
