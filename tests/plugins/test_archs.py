"""Which GPUs a default export serves, seen by a driver that only records what it is to launch."""

import subprocess
import sys

import fake_driver
import pytest

import ferrule
from ferrule import lang as T
from ferrule.plugins.exporting.export import Adapter, export_library
from ferrule.plugins.exporting.platforms import choose_platform


@ferrule.plugin(namespace="archs")
class Uneven:
    """It does not compile for Turing with float16, and with float32 it refuses to run there."""

    x = ferrule.Input("float32", "float16", ndim=1)

    def outputs(self, x):
        return x

    def enqueue(self, x, y):
        if x.dtype == "float32" and ferrule.target().compute_capability < 80:
            assert x.size == 0, "it needs Ampere"
            return
        for _ in T.parallel(1):
            T.ptx.cp.async_.commit_group()


LAUNCH = """if True:
    import ctypes, sys
    from pathlib import Path

    driver = ctypes.CDLL(sys.argv[1])
    (ctypes.c_int * 3).in_dll(driver, "capabilities")[:] = list(map(int, sys.argv[3:]))

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def show(config, image, parameters):
        print("cubin" if ctypes.string_at(image, 4) == b"\\x7fELF" else "PTX")

    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(show, ctypes.c_void_p).value

    import ferrule
    from ferrule import loading
    from ferrule.ir.types import TYPE_CODES
    from ferrule.plugins.calling.access import native_plugin
    from ferrule.runtime import abi

    opened = loading.open_library(Path(sys.argv[2]))
    plugin = opened.creators[0]()
    x, y = (ctypes.pointer(abi.tensor(TYPE_CODES["float16"], [1], at)) for at in (256, 512))
    for device in range(3):
        call = abi.Call(abi.Device(2, device), None, 0, 0, 1, 1, x, y)
        try:
            for entry in (opened.entries.prepare, opened.entries.enqueue):
                opened.check(entry(native_plugin(plugin), ctypes.byref(call)))
        except ferrule.FerruleError as error:
            print(error)
"""


def test_a_default_export_serves_every_gpu_and_says_what_it_left_out(tmp_path):
    platform = choose_platform(["cuda"])
    export = export_library([Uneven], tmp_path / "lib.so", Adapter("Plain"), platform)
    left_out, idle = export.notes
    assert left_out.startswith(f"Uneven(float16) for sm_75 is left out: {__file__}:")
    assert "needs sm_80 or later" in left_out
    assert idle == "Uneven has no kernels for sm_75"

    def launches(*capabilities):
        command = [sys.executable, "-c", LAUNCH, fake_driver.build(), export.path, *capabilities]
        return subprocess.check_output(command, text=True).splitlines()

    assert launches("87", "101", "110") == ["PTX", "PTX", "PTX"]
    turing, *desktops = launches("75", "89", "103")
    assert "does not compile for sm_75" in turing
    assert desktops == ["cubin", "cubin"]


def test_an_arch_that_was_asked_for_is_not_left_out(tmp_path):
    platform = choose_platform(["cuda"], ["sm_75"])
    with pytest.raises(ferrule.KernelError, match=r"\(in Uneven\(float16\) for sm_75\)"):
        export_library([Uneven], tmp_path / "lib.so", Adapter("Plain"), platform)
    assert not list(tmp_path.iterdir())
