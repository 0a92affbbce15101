import os
import re
import subprocess
import sys

import numpy as np
import pytest
from arrays import to_device, to_numpy
from kernel_support import define
from sample_plugins import Affine, Lookup, RowSums, TwoSides

import ferrule
from ferrule import loading
from ferrule.compiler import toolchain
from ferrule.compiler.nvrtc import Nvrtc
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.exporting.export import Adapter, Use, export_library
from ferrule.plugins.exporting.platforms import choose_platform

PLAIN = Adapter("Plain", casts={"bool": "int32"})
BASELINE = runnable_cpu_archs()[-1]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The CPU at every level, and PTX, which any supported GPU runs."""
    plugins = [
        Use(Affine(b=[1]), ("float32",)),
        Lookup(table=[1], sign="minus"),
        RowSums,
    ]
    path = tmp_path_factory.mktemp("export") / "a folder; $(with) 'odd' names" / "libsamples.so"
    return export_library(plugins, path, PLAIN, choose_platform(["cpu", "cuda"], ["compute_75"]))


@pytest.fixture(scope="module")
def creators(exported):
    return {creator.name: creator for creator in loading.open_library(exported.path).creators}


def test_an_export_computes_what_its_classes_do(creators, device):
    y = creators["Affine"](a=0.5, b=[1, 2, 3])(to_device(np.float32([2, 2, 2]), device))
    assert to_numpy(y).tolist() == [2, 3, 4]
    y = creators["Lookup"](table=[1, 2, 3], sign="minus")(to_device(np.int32([2, 0]), device))
    assert to_numpy(y).tolist() == [-9, -1]
    sums, ones = creators["RowSums"](), to_device(np.ones((2, 5), np.float32), device)
    tactics = sums.tactics(ones, device=device)
    assert tactics == ((0, 7) if device == "cpu" else (0, 7, 9))
    for tactic in tactics:
        assert to_numpy(sums(ones, tactic=tactic)).tolist() == [5, 5]


def test_variants_that_no_use_selects_are_left_out(creators):
    with pytest.raises(ferrule.ArgumentError, match="`x` must be float32, but is float16"):
        creators["Affine"](b=[1])(np.ones(1, np.float16))
    with pytest.raises(ferrule.PluginError, match="exported for another model"):
        creators["Lookup"](table=[1], sign="plus")(np.int32([0]))


def test_an_exports_fingerprint_follows_code_outside_the_classs_file(tmp_path):
    """TensorRT's adapter trusts an engine's workspace only while the fingerprint is the same."""
    source = """
        @ferrule.plugin(namespace="fingerprints")
        class Scratch:
            def outputs(self, x):
                return x

            def enqueue(self, x, y):
                ferrule.workspace((imported_size,))
    """

    def fingerprint(size):
        creator = define(source, ferrule=ferrule, imported_size=size)["Scratch"]
        path = tmp_path / f"{size}.so"
        export_library([creator], path, PLAIN, choose_platform(["cpu"], [BASELINE]))
        return loading.open_library(path).creators[0].fingerprint

    assert fingerprint(1) != fingerprint(1000)


def test_a_library_records_what_it_needs(exported, creators):
    assert creators["Affine"]._library.build_info == exported.build_info
    symbols = subprocess.check_output(["readelf", "-W", "--dyn-syms", exported.path], text=True)
    newest = max(map(int, re.findall(r"@GLIBC_2\.(\d+)", symbols)))
    needs = exported.build_info["needs"]
    assert needs["glibc"].split(".")[:2] == ["2", str(newest)]
    assert needs["driver"] == {"12": "525", "13": "580"}[needs["cuda_for_ptx"].partition(".")[0]]


@pytest.mark.parametrize("level", runnable_cpu_archs())
def test_every_cpu_level_runs_without_a_compiler_and_unloads(exported, level):
    script = """if True:
        import _ctypes, ctypes, pathlib, sys
        import numpy as np
        from ferrule import loading
        from ferrule.runtime import abi

        opened = loading.open_library(pathlib.Path(sys.argv[1]))
        plugin = opened.creators[2]()
        x, y = np.ones((4096, 300), np.float32), np.zeros(4096, np.float32)
        x_, y_ = (abi.tensor(12, a.shape, a.ctypes.data) for a in (x, y))
        call = abi.Call(abi.Device(1, 0), None, 7, 0, 1, 1, ctypes.pointer(x_), ctypes.pointer(y_))
        opened.check(opened.entries.prepare(plugin._handle, ctypes.byref(call)))
        opened.check(opened.entries.enqueue(plugin._handle, ctypes.byref(call)))
        del plugin
        _ctypes.dlclose(opened._owner._handle)
        print(set(y.tolist()), "libsamples" in open("/proc/self/maps").read())
    """
    environment = os.environ | {"FERRULE_CPU_ARCH": level, "CXX": "/no/compiler"}
    output = subprocess.check_output([sys.executable, "-c", script, exported.path], env=environment)
    assert output.split() == [b"{300.0}", b"False"]


def test_types_that_a_host_bars_are_left_out_with_a_note(tmp_path):
    cpu = choose_platform(["cpu"], [BASELINE])
    export = export_library([TwoSides], tmp_path / "lib.so", PLAIN, cpu)
    assert export.notes == (
        "TwoSides is exported without the types that Plain does not allow on a plugin: "
        "`mask` as bool (declare it as int32, and cast)",
    )
    (creator,) = loading.open_library(export.path).creators
    assert creator()(np.float32([-1, 2]))[0].tolist() == [-1]
    with pytest.raises(ferrule.ArgumentError, match="`mask` must be left out"):
        creator()(np.float32([1]), np.array([True]))
    with pytest.raises(ferrule.PluginError, match="has only types that Plain does not allow"):
        export_library([Use(TwoSides(), (None, "bool"))], tmp_path / "other.so", PLAIN, cpu)
    assert os.listdir(tmp_path) == ["lib.so"]


def test_what_cannot_be_exported_is_refused(creators, tmp_path):
    cpu = choose_platform(["cpu"], [BASELINE])
    for plugins, message in [
        ([], "no plugins"),
        (["Affine"], "expected a plugin"),
        ([creators["Affine"]], "needs its Python source"),
    ]:
        with pytest.raises(ferrule.FerruleError, match=message):
            export_library(plugins, tmp_path / "lib.so", PLAIN, cpu)
    with pytest.raises(ferrule.FileError, match="not a regular file"):
        export_library([Affine], tmp_path, PLAIN, cpu)


def test_a_gpu_takes_the_closest_cubin_and_then_ptx():
    archs = choose_platform(["cuda"], ["compute_90", "sm_80", "sm_90", "sm_90a", "sm_86"]).archs

    def chosen(gpu):
        return next((str(a) for a in archs if a.capabilities[0] <= gpu <= a.capabilities[1]), None)

    assert list(map(chosen, (75, 80, 89, 90, 120))) == [
        *(None, "sm_80", "sm_86", "sm_90a", "compute_90")
    ]


def test_jetsons_get_cubins_of_their_own_by_default(monkeypatch):
    monkeypatch.setattr(toolchain, "zig_compiler", toolchain.host_compiler)  # Nothing is built.
    for version, thor in (((12, 9), "sm_101"), ((13, 0), "sm_110")):
        monkeypatch.setattr(Nvrtc, "version", lambda _, version=version: version)
        archs = choose_platform(["cuda"], machine="aarch64").archs
        assert {"sm_87", thor} < set(map(str, archs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["gpu"],), "'cuda' or 'cpu', not 'gpu'"),
        ((["cuda"], ["90"]), "written like sm_90a"),
        ((["cuda"], ["sm_60"]), "sm_75 or later"),
        ((["cpu"], ["sm_80"]), "needs the device cuda"),
        ((["cpu"], ["aarch64"], "x86_64"), "does not run on the machine x86_64"),
        ((["cpu"], [], "riscv"), "x86_64 or aarch64"),
        ((["cuda"], [], None, 11), "12 or 13"),
    ],
)
def test_a_wrong_platform_is_refused(arguments, message):
    with pytest.raises(ferrule.ArgumentError, match=message):
        choose_platform(*arguments)
