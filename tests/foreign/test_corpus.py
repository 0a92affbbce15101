"""Liger-Kernel's kernels pass the checker, and give what Triton's interpreter does."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl
from foreign.cpu_launches import compile_launch

import ferrule
from ferrule.foreign.triton.descriptors import TensorDescriptor

LIGER = Path(sys.prefix, "liger", "0.8.7")
# The interpreter of Triton 3.6 cannot run a loop with this NumPy.
INTERPRETER = Path(sys.prefix, "triton", "3.9.0")
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-9}


def record(folder):
    paths = os.pathsep.join(map(str, (LIGER, INTERPRETER)))
    command = [sys.executable, Path(__file__).with_name("record_liger.py"), folder]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, check=True)
    return json.loads((folder / "launches.json").read_text(encoding="utf-8"))


def replay(name, launch, folder):
    module, function = name.split(":")
    kernel = getattr(importlib.import_module(module), function)
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn  # The recording has the constants that its decorators chose.
    described = [x.get("base", x) for x in launch["arguments"].values() if isinstance(x, dict)]
    dtypes = {x["storage"]: x["dtype"] for x in described if "storage" in x}

    def load(moment):
        with np.load(folder / f"{launch['number']}.{moment}.npz") as stored:
            return [data.view(dtypes[i]) for i, data in enumerate(stored.values())]

    def argument(value, buffers):
        match value:
            case {"storage": number, "offset": offset}:
                return buffers[number][offset:]
            case {"base": base, "layout": layout}:
                return TensorDescriptor(argument(base, buffers), *layout)
            case {"type": name}:
                return tl.dtype(name)
        return value

    def arguments(*buffers):
        return {key: argument(value, buffers) for key, value in launch["arguments"].items()}

    arrays, expected = load("before"), load("after")
    assert any(x.tobytes() != y.tobytes() for x, y in zip(arrays, expected, strict=True))
    compile_launch(kernel, tuple(launch["grid"]), arrays, arguments)(*arrays)
    for found, wanted in zip(arrays, expected, strict=True):
        tolerance = TOLERANCES.get(str(wanted.dtype), 0)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.skipif(not (LIGER.exists() and INTERPRETER.exists()), reason="see `make test-slow`")
def test_ligers_forward_kernels_agree_with_the_interpreter(tmp_path, monkeypatch):
    launches, failures = record(tmp_path), {}
    monkeypatch.syspath_prepend(LIGER)
    for name, launch in launches.items():
        try:
            replay(name, launch, tmp_path)
        except (ferrule.FerruleError, AssertionError) as failure:
            failures[name] = str(failure)
    assert failures == {}
    assert len(launches) == 48
