"""A kernel that several programs launch is compiled once, and lies once in an export."""

import gc
import re

import numpy as np
import pytest
from kernel_support import run

import ferrule
from ferrule import lang as T
from ferrule.compiler import kernels, programs
from ferrule.compiler.folders import without_folders
from ferrule.compiler.nvrtc import Nvrtc
from ferrule.ir.target import HOPPER
from ferrule.lang.parser import host
from ferrule.plugins.exporting.export import Adapter, export_library
from ferrule.plugins.exporting.platforms import choose_platform


@T.jit
def add(x: T.Buffer((4,)), *, amount: T.constexpr):
    T.device_entry()
    x[T.thread_id([4])] += amount


@T.prim_func
def two_then_three(x: T.Buffer((4,))):
    add(x, amount=2.0)
    add(x, amount=3.0)


@T.prim_func
def three_five_three(x: T.Buffer((4,))):
    add(x, amount=3.0)
    add(x, amount=5.0)
    add(x, amount=3.0)


@ferrule.plugin(namespace="images")
class Overlapping:
    x = ferrule.Input("float32", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        two_then_three(y)

    @ferrule.tactic(1)
    def other(self, x, y):
        three_five_three(y)


def source_of(kernel):
    return programs.generate(host.launcher(kernel.ir_for(HOPPER)), HOPPER)


def test_an_export_holds_each_kernel_once_in_each_form(tmp_path):
    platform = choose_platform(["cuda"], ["sm_80", "compute_80"])
    library = export_library([Overlapping], tmp_path / "lib.so", Adapter("Plain"), platform)
    contents = library.path.read_bytes()
    assert contents.count(b"\x7fELF") == 1 + 3
    # The bits of 2, 3 and 5.
    amounts = re.findall(rb"add\.rn\.f32.*0f(\w+);", contents)
    assert sorted(amounts) == [b"40000000", b"40400000", b"40A00000"]


def test_a_second_program_compiles_only_its_new_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    compiled, original = [], Nvrtc.compile

    def counting(self, text, *options):
        compiled.append(re.search(r"\+ (\d)\.0f", text)[1])
        return original(self, text, *options)

    @T.prim_func
    def two_then_five(x: T.Buffer((4,))):
        add(x, amount=2.0)
        add(x, amount=5.0)

    monkeypatch.setattr(Nvrtc, "compile", counting)
    for kernel in (two_then_three, two_then_five):
        programs.build_loadable(source_of(kernel))
    assert sorted(compiled) == ["2", "3", "5"]


def test_a_kernel_that_is_launched_twice_runs_twice(device):
    (x,) = run(three_five_three, device, np.zeros(4, np.float32))
    assert x.tolist() == [11] * 4


TALLY = """
__device__ int tally;
__device__ void put(int number) { tally = number; }
__device__ int get() { return tally; }
"""


def test_kernels_share_the_variables_of_raw_cuda(device):
    @T.prim_func
    def relay(x: T.Buffer((2,), "int32")):
        for _ in T.parallel(1):
            T.cuda.func_call("put", x[0], source_code=TALLY)
        for _ in T.parallel(1):
            x[1] = T.cuda.func_call("get", source_code=TALLY, return_type="int32")

    assert len(programs.images_of(source_of(relay))) == 1
    (x,) = run(relay, device, np.array([7, 0], np.int32))
    assert x.tolist() == [7, 7]


def test_references_to_an_arrays_elements_change_no_machine_code(monkeypatch):
    @T.prim_func
    def accumulate(x: T.Buffer((32, 4), "uint32")):
        T.device_entry()
        row, sums = T.thread_id([32]), T.alloc_local((4,), "uint32")
        for i in T.serial(4, unroll=True):
            sums[i] = x[row, i]
        for i in tuple(range(8)):
            T.ptx.fma.rn.f16x2(sums[i % 4], sums[(i + 1) % 4], sums[3], sums[0])
        x.vstore([row, 0], sums.vload([0], "uint32x4"))

    plain = without_folders(source_of(accumulate))
    monkeypatch.setattr(kernels, "_MANY_MENTIONS", 4)
    referring = without_folders(source_of(accumulate))
    assert "uint32_t& sums_at_3" in referring.cuda
    assert "sums_at" not in plain.cuda
    assert programs.images_of(plain)[0].build() == programs.images_of(referring)[0].build()


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        source_of(two_then_three)
        with pytest.raises(ferrule.FerruleError):
            add.specialize(amount="text")
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
