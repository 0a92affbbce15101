"""Users' own CUDA C++, and printing."""

import numpy as np
import pytest
from arrays import to_device, to_numpy
from kernel_support import compile_for_gpu, run

import ferrule
from ferrule import FileError, KernelError
from ferrule import lang as T

PLAIN = """
__device__ __forceinline__ float hypotenuse(const float* sides, long long* calls) {
  *calls += 1;
  return sqrtf(sides[0] * sides[0] + sides[1] * sides[1]);
}
"""
KERNELS = """
// A block reverses its part through dynamic shared memory.
extern "C" __global__ void __launch_bounds__(64) reverse(const float* x, float* y, float scale) {
  extern __shared__ float stage[];
  stage[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
  __syncthreads();
  y[blockIdx.x * blockDim.x + threadIdx.x] = scale * stage[blockDim.x - 1 - threadIdx.x];
}
template <int Amount, class T> __global__ void add(T* y) { y[threadIdx.x] += Amount; }
"""


def calling(source):
    @T.prim_func
    def kernel(x: T.Buffer((2,), "float32"), calls: T.Buffer((1,), "int64")):
        T.device_entry()
        T.thread_id([1])
        for i in T.unroll(2):
            hypotenuse = T.cuda.func_call(
                "hypotenuse", x.data, calls.data, source_code=source, return_type="float32"
            )
            x[i] = hypotenuse

    return kernel


def test_plain_code_runs_on_both_devices(device):
    x, calls = run(calling(PLAIN), device, np.float32([3, 4]), np.zeros(1, np.int64))
    np.testing.assert_allclose(x, [5, 41**0.5], 1e-6)
    assert calls == 2


def test_code_that_needs_cuda_is_refused_on_the_cpu():
    kernel = calling(PLAIN.replace("+= 1", "+= threadIdx.x"))
    compile_for_gpu(kernel)
    with pytest.raises(KernelError, match=r"(?s)test_raw.py.*cannot run on the CPU.*threadIdx"):
        ferrule.compile(kernel, target="cpu")


def test_a_mistake_in_raw_code_is_reported_at_its_call():
    with pytest.raises(KernelError, match=r"(?s)test_raw.py.*does not compile.*sqrft"):
        compile_for_gpu(calling(PLAIN.replace("sqrtf", "sqrft")))


@pytest.fixture
def from_file(tmp_path):
    path = tmp_path / 'my "kernels".cu'
    path.write_text(KERNELS)
    reverse, add = T.cuda.kernel(path, "reverse"), T.cuda.kernel(path, "add<3>")

    @T.prim_func
    def kernel(x: T.Buffer(("n",), "float32"), y: T.Buffer(("n",), "float32")):
        reverse(x, y, 2.0, grid=len(x) // 4, block=4, shared_bytes=16)
        add(y, grid=1, block=[2, 1, 1])

    return kernel


def test_kernels_after_a_users_file_are_still_kernels(from_file):
    cubin = compile_for_gpu(from_file).read_bytes()
    assert b".text.launch_of_reverse_kernel" in cubin
    assert b".text.launch_of_add_kernel" in cubin


@pytest.mark.gpu
def test_a_kernel_from_a_file_runs(from_file):
    _, y = run(from_file, "cuda", np.arange(8, dtype=np.float32), np.zeros(8, np.float32))
    assert y.tolist() == [9, 7, 2, 0, 14, 12, 10, 8]


def test_a_kernel_from_a_file_compiles_for_the_gpu_only(from_file):
    compile_for_gpu(from_file)
    with pytest.raises(KernelError, match=r"(?s)`reverse` only runs on a GPU.*reverse\(x, y"):
        ferrule.compile(from_file, target="cpu")


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, "No such file"), (b"\xff\xfe", "no kernel called"), (b"", "no kernel called")],
)
def test_a_file_without_the_kernel(tmp_path, content, text):
    if content is not None:
        (tmp_path / "kernels.cu").write_bytes(content)
    with pytest.raises(FileError, match=text):
        T.cuda.kernel(tmp_path / "kernels.cu", "reverse")


def test_printing(device, capfd):
    @T.prim_func
    def kernel(x: T.Buffer((2, 2), "float16"), n: T.int8):
        T.device_entry()
        T.thread_id([1])
        T.cuda.printf('"%s" $0 ??/ 100%%\n', "text\\")
        T.cuda.printf("%d %x %5.2f %lld %d %c\n", n, n, x[0, 1], 2**40, T.uint64(n), 65)
        T.print_buffer(x)

    compile_for_gpu(kernel)
    x = to_device(np.float16([[1, 2.5], [3, 4]]), device)
    ferrule.compile(kernel, target=device)(x, -2)
    to_numpy(x)
    if device == "cuda":
        import ctypes

        import torch

        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.splitlines() == [
        '"text\\" $0 ??/ 100%',
        f"-2 fe  2.50 {2**40} {2**64 - 2} A",
        "1 2.5 ",
        "3 4 ",
    ]
