import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from arrays import to_device, to_numpy

import ferrule
from ferrule import lang as T
from ferrule.runtime.devices import cuda_device_count


@T.prim_func
def add(x: T.Buffer(("n",)), y: T.Buffer(("n",)), amount: T.int8):
    n = x.shape[0]
    T.device_entry()
    i = T.cta_id([T.ceildiv(n, 256)]) * 256 + T.thread_id([256])
    if i < n:
        y[i] = x[i] + amount


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, *script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_kernel_example():
    printed = python([Path(__file__).parents[2] / "examples" / "first_kernel.py"])
    assert "PyTorch's tensors on" in printed
    assert (
        'extern "C" __global__ void __launch_bounds__(256) scale_kernel('
        "float* __restrict__ A, float* __restrict__ B) {\n"
        "  int tx = int(threadIdx.x);\n"
        "  B[tx] = A[tx] * 2.0f;\n"
        "}\n"
    ) in printed


class Foreign:
    """A library that offers nothing but the oldest form of DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def test_every_library_is_written_in_place(device):
    import torch

    kernel = ferrule.compile(add, device)
    for wrap in (
        lambda t: t,
        torch.as_tensor,
        lambda t: torch.nn.Parameter(torch.as_tensor(t)),
        Foreign,
    ):
        x, y = to_device(np.float32([1, 2]), device), to_device(np.zeros(2, "f"), device)
        kernel(wrap(x), wrap(y), -3)
        assert y.tolist() == [-2, -1]
    own = ferrule.Tensor((2,), "float32", device)
    kernel(x, own, 1)
    assert own.numpy().tolist() == torch.from_dlpack(own).tolist() == [2, 3]


def test_numpy_bfloat16():
    @T.prim_func
    def double(x: T.Buffer((2,), "bfloat16")):
        T.device_entry()
        x[T.thread_id([2])] *= 2

    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    ferrule.compile(double, "cpu")(x)
    assert x.tolist() == [3, -6]


@pytest.mark.gpu
def test_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    kernel, x, y = ferrule.compile(add), cupy.ones(4, "f"), cupy.zeros(4, "f")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel(x, y, 1)
        graph = stream.end_capture()
        assert y.tolist() == [0] * 4
        graph.launch()
        assert y.tolist() == [2] * 4


@pytest.mark.gpu
def test_devices_must_agree():
    on_cpu, on_gpu = np.ones(2, "f"), to_device(np.ones(2, "f"), "cuda")
    with pytest.raises(ferrule.ArgumentError, match="`x` is on cpu and `y` is on cuda:0"):
        ferrule.compile(add)(on_cpu, on_gpu, 1)
    with pytest.raises(
        ferrule.ArgumentError, match="compiled for cpu, but its tensors are on cuda:0"
    ):
        ferrule.compile(add, "cpu")(on_gpu, on_gpu, 1)
    with pytest.raises(ferrule.DeviceError, match="compiled for sm_75"):
        ferrule.compile(add, arch="sm_75")(on_gpu, on_gpu, 1)


def test_arguments_may_overlap(device):
    @T.prim_func
    def store_then_load(a: T.Buffer((2,)), b: T.Buffer((2,))):
        T.device_entry()
        T.thread_id([1])
        first = b[0]
        a[0] = first + 1
        a[1] = b[0]

    x = to_device(np.zeros(2, "f"), device)
    ferrule.compile(store_then_load, device)(x, x)
    assert to_numpy(x).tolist() == [1, 1]


def test_threads_share_an_executable(device):
    kernel = ferrule.compile(add, device)

    def count_up(step):
        x = to_device(np.zeros(100_000, "f"), device)
        for _ in range(50):
            kernel(x, x, step)
        return set(x.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_up, range(4))) == [{0}, {50}, {100}, {150}]


def test_a_deadlock_on_the_cpu_is_an_error():
    @T.prim_func
    def stuck(x: T.Buffer((1,))):
        T.device_entry()
        if T.thread_id([32]) == 0:
            T.cuda.warp_sync()
        else:
            T.cuda.cta_sync()

    with pytest.raises(
        ferrule.ExecutionError, match=r"stuck_kernel .*deadlock in block \(0, 0, 0\)"
    ):
        ferrule.compile(stuck, "cpu")(np.ones(1, "f"))


X = np.ones(4, "f")
READ_ONLY = np.frombuffer(bytes(16), "f")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X), "expected 3 arguments, but got 2"),
        ((np.ones(4), X, 1), "`x` must be float32, but is float64"),
        ((X.astype(">f"), X, 1), "native byte order"),
        ((X.astype("F"), X, 1), "booleans, integers or real floats"),
        ((X[None], X, 1), r"`x` must have shape \(n,\), but has shape \(1, 4\)"),
        ((X, X[:3], 1), r"has shape \(3,\), and n is 4"),
        ((X[::-1], X, 1), r"must be contiguous, but its shape \(4,\) has strides \(-1,\)"),
        ((np.frombuffer(bytes(17), "f", offset=1), X, 1), "multiple of 4 bytes"),
        ((X, READ_ONLY, 1), "`y` is written to, but it is read-only"),
        (([1.0], X, 1), "must be a tensor .* but is of type list"),
        ((None, X, 1), "of type NoneType"),
        ((X, X, 128), "an integer that fits int8, but is 128"),
        ((X, X, 1.0), "an integer that fits int8, but is 1.0"),
        ((X, X, 10**30), "fits int8"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        ferrule.compile(add, "cpu")(*arguments)


def test_a_torch_tensor_without_memory():
    import torch

    for tensor in (torch.ones(4, device="meta"), torch.ones(4).to_sparse()):
        with pytest.raises(ferrule.ArgumentError, match="`x`"):
            ferrule.compile(add, "cpu")(tensor, X, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "'auto', 'cpu' or 'cuda'"),
        ({"arch": "sm_50"}, "sm_75 or later"),
        ({"target": "cuda", "arch": "sm_90 --bad"}, "written like"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        ferrule.compile(add, **options)


def test_cuda_without_a_driver():
    if cuda_device_count():
        pytest.skip("there is a GPU")
    with pytest.raises(ferrule.DeviceError, match=r"Install the driver|sees no GPU"):
        ferrule.compile(add, "cuda")
    with pytest.raises(
        ferrule.ArgumentError, match="compiled for cuda, but its tensors are on cpu"
    ):
        ferrule.compile(add, arch="sm_90a")(X, X, 1)


FORKING = """
import os, sys, numpy as np, ferrule
from ferrule import lang as T

def threads():
    return len(os.listdir("/proc/self/task"))

@T.prim_func
def increment(x: T.Buffer((1 << 20,))):
    T.device_entry()
    x[T.cta_id([4096]) * 256 + T.thread_id([256])] += 1

before = threads()
ferrule.ops.NonZeroPlugin()
kernel = ferrule.compile(increment, sys.argv[1])
if sys.argv[1] == "cpu":
    assert threads() == before and "libcuda" not in open("/proc/self/maps").read()
x = ferrule.Tensor.from_numpy(np.zeros(1 << 20, "f"), sys.argv[1])
kernel(x)
if os.fork() == 0:
    try:
        kernel(x)
        print(set(x.numpy().tolist()), threads())
    except ferrule.DeviceError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
"""


def test_nothing_starts_until_a_launch_and_fork_is_safe(device, tmp_path):
    (tmp_path / "forking.py").write_text(FORKING)
    printed = python([tmp_path / "forking.py", device], FERRULE_NUM_THREADS="3")
    assert printed == "{2.0} 3\n" if device == "cpu" else "'spawn'" in printed
