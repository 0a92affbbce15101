import os
import subprocess

import pytest
from hosts.tensorrt.support import SAMPLES, link_lifecycle

from ferrule.hosts.tensorrt.exporting import ADAPTER
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.exporting.export import export_library
from ferrule.plugins.exporting.platforms import choose_platform

FLAGS = ("-O0", "-fsanitize=address")


@pytest.mark.slow
def test_the_whole_lifecycle_has_no_memory_error_and_no_leak(tmp_path):
    platform = choose_platform(["cpu"], runnable_cpu_archs()[-1:])
    library = export_library(SAMPLES[:3], tmp_path / "lib.so", ADAPTER, platform, flags=FLAGS).path
    program = link_lifecycle(tmp_path / "lifecycle", platform.compiler, FLAGS)
    options = {"ASAN_OPTIONS": "detect_leaks=1:detect_odr_violation=0"}
    done = subprocess.run(
        [program, library], env=os.environ | options, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")
