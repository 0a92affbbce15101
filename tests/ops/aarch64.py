"""The matmul on aarch64, under QEMU. `make test-jetson` runs it."""

import subprocess
from pathlib import Path

import numpy as np

import ferrule
from ferrule.hosts import onnxruntime
from ferrule.plugins.exporting.export import Use
from ferrule.plugins.exporting.platforms import choose_platform


def test_the_portable_kernel(tmp_path):
    rng = np.random.default_rng(0)
    weight = ferrule.quantize(rng.standard_normal((37, 300)), bits=4)
    x, fields = rng.standard_normal((13, 300), np.float32), weight.fields()
    use = Use(ferrule.ops.QuantizedMatmulPlugin(**fields), ("float32", "absent"))
    library = onnxruntime.export([use], tmp_path / "lib.so", devices=["cpu"], machine="aarch64")
    source = Path(__file__).with_name("run_matmul.cpp")
    choose_platform(["cpu"], machine="aarch64").compiler.run(
        ["-std=c++17", "-O2", source, "-o", "run"], tmp_path
    )
    given = b"".join(array.tobytes() for array in (fields["weight"], fields["scales"], x))
    expected = np.float64(x) @ weight.dequantize().T
    for rounds, allowed in (("0", 1e-6), ("1", 0.01)):
        command = [
            "qemu-aarch64",
            "-L",
            "/usr/aarch64-linux-gnu",
            tmp_path / "run",
            library.path,
            rounds,
        ]
        y = np.frombuffer(subprocess.check_output(command, input=given), np.float32)
        assert np.linalg.norm(y - expected.ravel()) < allowed * np.linalg.norm(expected)
