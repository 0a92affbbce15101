"""Users' own CUDA C++ with the files that it includes, and kernels in files with odd names."""

import ml_dtypes
import numpy as np
import pytest
from arrays import to_device, to_numpy
from kernel_support import compile_for_gpu, run

import ferrule
from ferrule import lang as T
from ferrule.compiler import cache, programs
from ferrule.compiler.nvrtc import Nvrtc
from ferrule.ir.target import Target
from ferrule.lang.parser.host import launcher
from ferrule.plugins.calling.access import definition_of

AS_PEOPLE_WRITE_IT = """\
#include <assert.h>
#include <float.h>
#include <stdint.h>
#include <stdio.h>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "detail/outer.cuh"

static_assert(INT32_MIN == -2147483648LL && UINT64_MAX + 1 == 0 && INT_MAX == 0x7fffffff);
static_assert(FLT_MAX == 0x1.fffffep127f && FLT_EPSILON == 0x1p-23f && DBL_MIN == 0x1p-1022);
#if __CUDACC_VER_MAJOR__ >= 13
static_assert(-INFINITY < -FLT_MAX);
#endif
static_assert(UINT64_C(1) << 40 == 1099511627776 && sizeof(std::uintptr_t) == 8);

__global__ void mix(const __half* x, __nv_bfloat16* y, int64_t n) {  // Gr\xf6\xdfe
  const std::size_t i = threadIdx.x;
  assert(n > 0);
  float value = std::fmax(__half2float(x[i]), -INFINITY);
  if (i < n) y[i] = __float2bfloat16(std::isnan(value) ? NAN : value * amount + std::floor(M_PI));
}

#ifndef __CUDACC_RTC__
#include <vector>
void launch(const __half* x, __nv_bfloat16* y, cudaStream_t stream) {
  mix<<<1, 2, 0, stream>>>(x, y, 2);
}
#endif
"""
PLUGIN = """\
import ferrule
from ferrule import lang as T

fill = T.cuda.kernel("local.cu", "fill")

@ferrule.plugin(namespace="includes")
class FromFile:
    x = ferrule.Input("int32")

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        fill(y, grid=1, block=1)
        T.cuda.kernel("local.cu", "fill")(y, grid=1, block=1)
"""
CALLER = """\
import ferrule
from ferrule import lang as T

CODE = '#include "detail/outer.cuh"\\n__device__ int get() { return amount; }'

@ferrule.plugin(namespace="includes")
class Calls:
    x = ferrule.Input("int32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            assert x[i] >= 0, "negative"
            y[i] = T.cuda.func_call("get", source_code=CODE, return_type="int32")
"""
FILL = '#include "detail/outer.cuh"\n__global__ void fill(int* y) { *y = amount; }'
GPU = Target("cuda", "sm_90a")


def write_headers(folder, amount):
    (folder / "detail").mkdir(parents=True, exist_ok=True)
    (folder / "detail/outer.cuh").write_text(
        '#pragma once\n#define INNER "inner.h"\n#include INNER'
    )
    (folder / "detail/inner.h").write_text(
        f'#pragma once\n#include <stdint.h>\n#include "outer.cuh"\nconstexpr int amount = {amount};'
    )


def ptx_of(creator):
    definition = definition_of(creator)
    (source,) = definition.compile(next(definition.variant_keys(GPU)), GPU).sources
    return cache.contents(programs.build_image(source, ptx=True)).decode()


@pytest.fixture
def mixing(tmp_path):
    write_headers(tmp_path, 2)
    (tmp_path / "mix.cu").write_text(AS_PEOPLE_WRITE_IT, encoding="latin-1", newline="\r\n")
    mix = T.cuda.kernel(tmp_path / "mix.cu", "mix")

    @T.prim_func
    def kernel(x: T.Buffer((2,), "float16"), y: T.Buffer((2,), "bfloat16")):
        mix(x, y, 2, grid=1, block=2)

    return kernel


def test_a_file_as_people_write_it_compiles(mixing):
    assert b".text.launch_of_mix_kernel" in compile_for_gpu(mixing).read_bytes()


@pytest.mark.gpu
def test_a_file_as_people_write_it_runs(mixing):
    _, y = run(mixing, "cuda", np.float16([1, 2.5]), np.zeros(2, ml_dtypes.bfloat16))
    assert y.tolist() == [5, 8]


def test_a_file_is_found_beside_its_plugin_and_every_edit_is_seen(tmp_path, monkeypatch):
    folder, elsewhere = tmp_path / "plugin", tmp_path / "elsewhere"
    write_headers(folder, 11111)
    write_headers(elsewhere, 99999)
    (elsewhere / "local.cu").write_text("fill")
    monkeypatch.chdir(elsewhere)
    (folder / "local.cu").write_text(FILL)
    (folder / "ops.py").write_text(PLUGIN)
    (creator,) = ferrule.load(folder / "ops.py")
    assert "11111" in ptx_of(creator)
    assert ferrule.load(folder / "ops.py") == (creator,)
    write_headers(folder, 22222)
    assert "22222" in ptx_of(creator)
    (folder / "local.cu").write_text(FILL.replace("= amount", "= amount * 2"))
    assert "44444" in ptx_of(creator)
    assert ferrule.load(folder / "ops.py") != (creator,)


def test_a_called_function_sees_an_edited_header_in_a_folder_with_an_odd_name(tmp_path, device):
    folder = tmp_path / 'a "b" \\ \n é \udcff ??/'
    for amount in (11111, 22222):
        write_headers(folder, amount)
        (folder / 'o"ps.py').write_text(CALLER)
        (creator,) = ferrule.load(folder / 'o"ps.py')
        assert to_numpy(creator()(to_device(np.int32([0]), device))) == amount
    assert "22222" in ptx_of(creator)
    definition = definition_of(creator)
    programs.build_image(definition.compile(next(definition.variant_keys(GPU)), GPU).sources[0])
    with pytest.raises(ferrule.ExecutionError, match="negative"):
        creator()(np.int32([-1]))


def test_a_header_of_the_toolkit_or_the_system_is_in_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(Nvrtc, "include_folders", lambda _: (tmp_path,))
    monkeypatch.setenv("CPATH", str(tmp_path))
    code = "#include <detail/outer.cuh>\n__device__ int get() { return amount; }"

    @T.prim_func
    def kernel(y: T.Buffer((1,), "int32")):
        for i in T.parallel(1):
            y[i] = T.cuda.func_call("get", source_code=code, return_type="int32")

    for amount in (11111, 22222):
        write_headers(tmp_path, amount)
        source = programs.generate(launcher(kernel.ir_for(GPU)), GPU)
        assert str(amount).encode() in programs.build_image(source, ptx=True).read_bytes()
        ferrule.compile(kernel, "cpu")(y := np.int32([0]))
        assert y == amount


def test_two_folders_may_have_a_header_of_one_name_but_not_of_one_guard(tmp_path):
    def both(opening, closing):
        for name, amount in (("a", 11111), ("b", 22222)):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "common.h").write_text(
                f"{opening}\n#undef AMOUNT\n#define AMOUNT {amount}\n{closing}"
            )
            (tmp_path / name / "k.cu").write_text(
                f'#include "common.h"\n__global__ void {name}(int* y) {{ *y = AMOUNT; }}'
            )
        a, b = (T.cuda.kernel(tmp_path / name / "k.cu", name) for name in "ab")

        @T.prim_func
        def kernel(y: T.Buffer((1,), "int32")):
            a(y, grid=1, block=1)
            b(y, grid=1, block=1)

        source = programs.generate(launcher(kernel.ir_for(GPU)), GPU)
        return programs.build_image(source, ptx=True).read_bytes()

    ptx = both("#pragma once", "")
    assert 0 < ptx.find(b" 11111;") < ptx.find(b" 22222;")
    with pytest.raises(ferrule.FileError, match="both have the include guard COMMON_H"):
        both("// Mine.\n#ifndef COMMON_H\n#define COMMON_H", "#endif")


@pytest.mark.slow
def test_cooperative_groups_compile_beside_our_64_bit_types(tmp_path):
    (tmp_path / "k.cu").write_text(
        "#include <stdint.h>\n#include <limits.h>\n#include <cooperative_groups.h>\n"
        "__global__ void fill(int64_t* y, int64_t n) {"
        "  y[cooperative_groups::this_thread_block().thread_rank()] = n; }"
    )
    fill = T.cuda.kernel(tmp_path / "k.cu", "fill")

    @T.prim_func
    def kernel(y: T.Buffer((1,), "int64"), n: T.int64):
        fill(y, n, grid=1, block=1)

    assert b".text.launch_of_fill_kernel" in compile_for_gpu(kernel).read_bytes()


def test_a_host_launcher_gets_a_hint(tmp_path):
    (tmp_path / "k.cu").write_text("#include <vector>\n__global__ void fill(int* y) {}")
    fill = T.cuda.kernel(tmp_path / "k.cu", "fill")

    @T.prim_func
    def kernel(y: T.Buffer((1,), "int32")):
        fill(y, grid=1, block=1)

    with pytest.raises(ferrule.KernelError, match=r"(?s)k\.cu\(1\).*__CUDACC_RTC__"):
        compile_for_gpu(kernel)
