import os
import subprocess
import sys
from pathlib import Path

import pytest
import sample_plugins
from hosts.tensorrt import more_plugins

from ferrule.compiler.native import build_objects
from ferrule.hosts import tensorrt
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.calling import on_demand
from ferrule.plugins.exporting.export import Use
from ferrule.runtime import bridge, devices

HERE = Path(__file__).parent
SAMPLES = (
    *(getattr(sample_plugins, name) for name in ("Affine", "RowSums", "TwoSides", "Append")),
    sample_plugins.Lookup(table=[1]),
    Use(sample_plugins.Fill(), ("float32",)),
    *(getattr(more_plugins, name) for name in ("Requantize", "Wide", "Blend", "FirstPositive")),
    *(more_plugins.Reorder, more_plugins.Shares, more_plugins.Accumulate, more_plugins.Join),
)
# `make test` installs NVIDIA's lean runtimes there.
RUNTIMES = Path(os.environ.get("FERRULE_TEST_TENSORRT") or Path(sys.prefix, "tensorrt")).absolute()


def export_for_this_machine(plugins, path):
    """With code for the CPU, and for the GPU if there is one."""
    gpus = [devices.Device("cuda")][: devices.cuda_device_count()]
    archs = [runnable_cpu_archs()[-1], *(devices.target_of(gpu).arch for gpu in gpus)]
    return tensorrt.export(plugins, path, devices=["cpu", *["cuda"] * len(gpus)], archs=archs).path


def runtime_file(major, pattern):
    found = sorted(RUNTIMES.glob(f"{major}.*[0-9]/{pattern}"))
    if not found:
        pytest.skip(f"TensorRT {major}'s lean runtime is not in {RUNTIMES}")
    return found[-1]


def run_beside_tensorrt(major, script, *arguments):
    """Runs a script of this folder in a process of its own, with one TensorRT to import."""
    folder = runtime_file(major, "tensorrt_lean_bindings").parent
    paths = os.pathsep.join([str(folder), str(HERE.parents[1]), os.environ["PYTHONPATH"]])
    done = subprocess.run(
        [sys.executable, HERE / script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def link_lifecycle(path, compiler, flags=()):
    """lifecycle.cpp as a program. It expects a library of the first three SAMPLES."""
    sources = [HERE / "lifecycle.cpp", *on_demand.SOURCES, *bridge.CORE_SOURCES]
    objects = build_objects(sources, flags=flags, compiler=compiler)
    compiler.run(
        [*flags, "-O1", *objects, "-o", path, "-pthread", "-ldl", "-rdynamic"], path.parent
    )
    return path
