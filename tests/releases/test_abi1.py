"""C code built against the first release's header, on each side of the ABI."""

import subprocess

import numpy as np
import pytest
from releases.support import build_with_timings, compile_c

import ferrule

X = np.float32([3, -1, 0, 4.5])


def test_an_old_host_runs_todays_library(todays_library, tmp_path):
    host = compile_c("host.c", tmp_path / "host", "-ldl")
    done = subprocess.run([host, todays_library], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "ferrule::NonZeroPlugin(x) -> sized",
        "at most 6",
        "0 1 1",
        "1 0 2",
        "ferrule::QuantizedMatmulPlugin(x) -> fixed",
        "{:04x} {:04x}".format(*np.float16([9, -4]).view(np.uint16)),
    ]


def test_python_calls_an_old_library(c_plugin):
    assert [x.tolist() for x in c_plugin(X)] == [[6, 9], 2, 0]
    assert [x.tolist() for x in c_plugin.clone(scale=-1.0)(X, tactic=5)] == [[-3, -4.5], 2, 5]
    assert c_plugin.creator().fields == {"scale": 1}
    assert c_plugin.tactics(X, device="cpu") == (0, 5)
    assert c_plugin.workspace_size(X, device="cpu") == X.nbytes
    with pytest.raises(ferrule.ArgumentError, match="x is a vector of float32"):
        c_plugin(X.reshape(2, 2))


def test_the_engine_saves_and_runs_an_old_librarys_plugin(c_plugin, tmp_path):
    build_with_timings(c_plugin, tmp_path / "timings.json").save(tmp_path / "old.plan")
    context = ferrule.Engine.load(tmp_path / "old.plan", device="cpu", time_tactics=False).context()
    for x, expected in [(X, [6, 9]), (-X[:1], [])]:
        results = context.run({"x": x})
        assert (results["values"].tolist(), results["count"]) == (expected, len(expected))
