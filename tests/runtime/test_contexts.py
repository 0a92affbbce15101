"""What belongs to a CUDA context dies with it, and is made again in the next."""

import os
import subprocess
import sys
from pathlib import Path

import fake_driver
import pytest
from sample_plugins import Lookup

from ferrule.hosts import tensorrt
from ferrule.runtime import devices

HERE = Path(__file__).parent


@pytest.mark.parametrize("driver", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_kernels_plugins_exports_and_engines_outlive_a_context(driver, tmp_path):
    is_real = driver == "real"
    arch = devices.target_of(devices.Device("cuda")).arch if is_real else "sm_86"
    library = tensorrt.export([Lookup(table=[1])], tmp_path / "lib.so", archs=[arch]).path
    path = "libcuda.so.1" if is_real else fake_driver.build()
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", HERE / "in_new_contexts.py", path, library],
        env=os.environ | {"PYTHONPATH": f"{HERE.parent}:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
