"""What an exported library reveals of the machine that made it: nothing."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ferrule
from ferrule import loading
from ferrule.compiler import cache
from ferrule.ir.target import runnable_cpu_archs

PLUGINS = """\
import triton
import triton.language as tl

import ferrule
from ferrule import lang as T

negate = T.cuda.kernel("negate.cu", "negate")


@triton.jit
def double(x, BLOCK: tl.constexpr):
    tl.device_assert(tl.program_id(0) == 0, "one program")
    tl.store(x + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) * 2)


@ferrule.plugin(namespace="shipping")
class Everything:
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        ferrule.require(x.size == 4, "x has four elements")
        return x

    def enqueue(self, x, y):
        for i in T.parallel(x.size):
            assert x[i] >= 0, "x is negative"
            y[i] = x[i]
        double[(1,)](y, BLOCK=4, debug=True)
        if ferrule.target().device == "cuda":
            negate(y, grid=1, block=4)
"""
FILES = {
    "plugins.py": PLUGINS,
    "negate.cu": '#include "sign.cuh"\n__global__ void negate(float* x) { flip(x[threadIdx.x]); }',
    "sign.cuh": "__device__ void flip(float& x) { printf(__FILE__); x = -x; }",
}
ASSERT_LINE = PLUGINS.splitlines().index('            assert x[i] >= 0, "x is negative"') + 1
EXPORT = """if True:
    import sys
    import ferrule

    plugins = ferrule.load(sys.argv[1])
    for host in ferrule.hosts.__all__:
        export = getattr(ferrule.hosts, host).export
        export(plugins, f"{host}.so", devices=["cpu", "cuda"], archs=sys.argv[2:])
"""


def write_sources(folder, time):
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (time, time))
    return folder


@pytest.mark.slow
def test_two_authors_export_the_same_bytes_for_every_host(tmp_path):
    libraries = []
    for seed, author in enumerate(["alice", "bob's (ü)"]):
        folder = write_sources(tmp_path / author, time=10**9 + seed)
        own = {"PYTHONHASHSEED": str(seed), "USER": author, "TRITON_CACHE_DIR": str(folder / "t")}
        archs = runnable_cpu_archs()[-1], "sm_90a", "compute_80"
        command = [sys.executable, "-c", EXPORT, folder / "plugins.py", *archs]
        subprocess.run(command, cwd=folder, env=os.environ | own, check=True)
        libraries.append([(folder / f"{host}.so").read_bytes() for host in ferrule.hosts.__all__])
    assert libraries[0] == libraries[1]
    for private in (tmp_path, sys.prefix, os.path.dirname(ferrule.__file__), cache.directory()):
        assert os.fsencode(private) not in b"".join(libraries[0])

    (shipped,) = loading.open_library(folder / "onnxruntime.so").creators
    assert shipped()(np.float32([0, 1, 2, 3])).tolist() == [0, 2, 4, 6]
    with pytest.raises(ferrule.ExecutionError, match=rf"(^| )plugins.py:{ASSERT_LINE}: "):
        shipped()(np.float32([0, 1, 2, -3]))
    (in_python,) = ferrule.load(folder / "plugins.py")
    with pytest.raises(ferrule.ExecutionError) as failure:
        in_python()(np.float32([0, 1, 2, -3]))
    assert f"{folder / 'plugins.py'}:{ASSERT_LINE}: " in str(failure.value)
