"""The cross-compilation for Jetson Orin. It takes minutes, and `make test-jetson` runs it."""

import subprocess

from hosts.tensorrt.support import SAMPLES, link_lifecycle

from ferrule.hosts import tensorrt
from ferrule.plugins.exporting.platforms import choose_platform


def test_a_library_for_orin_runs_under_qemu(tmp_path):
    written = tensorrt.export(
        SAMPLES, tmp_path / "lib.so", devices=["cuda", "cpu"], archs=["sm_87"]
    )
    info = written.build_info
    assert (info["machine"], info["architectures"]) == ("aarch64", ["sm_87", "aarch64"])
    assert info["needs"]["driver"] == "525"
    assert int(info["needs"]["glibc"].split(".")[1]) <= 28
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", written.path], text=True)
    assert sorted(symbols.split()) == ["ferrule_library", "getCreators", "setLoggerFinder"]
    program = link_lifecycle(
        tmp_path / "lifecycle", choose_platform(["cpu"], machine="aarch64").compiler
    )
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, written.path]
    assert subprocess.check_output(command, text=True) == "passed\n"
