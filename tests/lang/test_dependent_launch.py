import numpy as np
import pytest
from kernel_support import compile_for_gpu, run

from ferrule import lang as T
from ferrule.compiler import programs
from ferrule.ir.target import Target
from ferrule.lang.parser import host

N = 1 << 14


@T.prim_func
def rotate(x: T.Buffer((N,), "int32"), y: T.Buffer((N,), "int32")):
    T.device_entry()
    i = T.cta_id([N // 256]) * 256 + T.thread_id([256])
    T.ptx.griddepcontrol.launch_dependents()
    T.ptx.griddepcontrol.wait()
    y[i] = x[(i + 1000) % N] + 1


@T.prim_func
def chain(x: T.Buffer((N,), "int32"), y: T.Buffer((N,), "int32")):
    for _ in range(50):
        rotate(x, y)
        rotate(y, x)


def test_each_kernel_sees_what_the_one_before_wrote(device):
    x = np.arange(N, dtype=np.int32)
    found, _ = run(chain, device, x, 0 * x)
    np.testing.assert_array_equal(found, np.roll(x, -100_000) + 100)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_only_hopper_and_later_wait(arch):
    compile_for_gpu(rotate, arch)
    target = Target("cuda", arch)
    source = programs.generate(host.launcher(rotate.ir_for(target)), target)
    text = programs.build_image(source, ptx=True).read_bytes()
    assert (b"griddepcontrol.wait;" in text) == (arch == "sm_90a")
    assert b"ld.global.nc" not in text.partition(b"griddepcontrol.wait;")[2]
