"""What must hold between a kernel's source and the code that runs."""

import numpy as np
import pytest
from kernel_support import run

import ferrule
from ferrule import lang as T
from ferrule.compiler import cache, programs
from ferrule.ir.target import Target
from ferrule.lang.parser import host


def adding(amount):
    @T.prim_func
    def add(x: T.Buffer((4,), "float32"), y: T.Buffer((4,), "float32")):
        T.device_entry()
        tx = T.thread_id([4])
        y[tx] = x[tx] + amount()

    return add


def test_the_same_source_with_another_helper_is_another_kernel(device):
    x = np.zeros(4, np.float32)
    assert run(adding(lambda: 1), device, x, x)[1].tolist() == [1] * 4
    assert run(adding(lambda: 2), device, x, x)[1].tolist() == [2] * 4


def test_gpu_code_points_at_python_lines():
    target = Target("cuda", "sm_75")
    source = programs.generate(host.launcher(adding(lambda: 1).ir_for(target)), target)
    ptx = cache.contents(programs.build_image(source, ptx=True)).decode()
    assert f'"{__file__}"' in ptx
    assert f".loc\t1 {adding.__code__.co_firstlineno + 5} " in ptx


@pytest.mark.gpu
def test_a_launch_is_captured_on_the_current_stream():
    import torch

    add = ferrule.compile(adding(lambda: 1), target="cuda")
    x, y = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    add(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        add(x, y)
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [6] * 4
