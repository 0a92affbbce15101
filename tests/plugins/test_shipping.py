"""What an exported library reveals of the machine that made it: nothing."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from sample_plugins import Lookup

import ferrule
from ferrule import loading
from ferrule.compiler import cache
from ferrule.ir.target import runnable_cpu_archs

HERE = os.path.dirname(__file__)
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
    from ferrule.plugins.exporting.export import Adapter, export_library
    from ferrule.plugins.exporting.platforms import choose_platform

    platform = choose_platform(["cpu", "cuda"], sys.argv[2:])
    export_library(ferrule.load(sys.argv[1]), "lib.so", Adapter("Plain"), platform)
"""


def write_sources(folder, time):
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (time, time))
    return folder


def names_a_folder(library, *more):
    folders = (*more, sys.prefix, os.path.dirname(ferrule.__file__), cache.directory())
    return re.search(b"|".join(re.escape(os.fsencode(folder)) for folder in folders), library)


@pytest.mark.slow
@pytest.mark.parametrize("host", ferrule.hosts.__all__)
def test_no_adapter_names_a_folder(tmp_path, host):
    options = {"devices": ["cpu"], "archs": runnable_cpu_archs()[-1:]}
    export = getattr(ferrule.hosts, host).export([Lookup], tmp_path / "lib.so", **options)
    assert not names_a_folder(export.path.read_bytes(), tmp_path, os.path.dirname(HERE))


@pytest.mark.slow
def test_two_authors_export_the_same_bytes(tmp_path):
    libraries = []
    for seed, author in enumerate(["alice", "bob's (ü)"]):
        folder = write_sources(tmp_path / author, time=10**9 + seed)
        own = {"PYTHONHASHSEED": str(seed), "USER": author, "TRITON_CACHE_DIR": str(folder / "t")}
        archs = runnable_cpu_archs()[-1], "sm_90a", "compute_80"
        command = [sys.executable, "-c", EXPORT, folder / "plugins.py", *archs]
        subprocess.run(command, cwd=folder, env=os.environ | own, check=True)
        libraries.append((folder / "lib.so").read_bytes())
    assert libraries[0] == libraries[1]
    assert not names_a_folder(libraries[0], tmp_path)

    (shipped,) = loading.open_library(folder / "lib.so").creators
    assert shipped()(np.float32([0, 1, 2, 3])).tolist() == [0, 2, 4, 6]
    with pytest.raises(ferrule.ExecutionError, match=rf"(^| )plugins.py:{ASSERT_LINE}: "):
        shipped()(np.float32([0, 1, 2, -3]))
    (in_python,) = ferrule.load(folder / "plugins.py")
    with pytest.raises(ferrule.ExecutionError) as failure:
        in_python()(np.float32([0, 1, 2, -3]))
    assert f"{folder / 'plugins.py'}:{ASSERT_LINE}: " in str(failure.value)
