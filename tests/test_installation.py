"""A wheel carries Ferrule's native libraries, so an exported library needs no compiler."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule.compiler import native
from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.exporting.export import Adapter, Use, export_library
from ferrule.plugins.exporting.platforms import choose_platform

ROOT = Path(__file__).parents[1]
pytest.importorskip("hatchling")

DEPLOYED = """
import os, sys
import numpy as np
import torch

def forbid(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "subprocess.Popen"):
        raise SystemExit(f"{event} {arguments}")

sys.addaudithook(forbid)
import ferrule
from ferrule.hosts.tensorrt import hosting
from ferrule.runtime import checker

assert ferrule.__file__.startswith(os.environ["PYTHONPATH"])
ferrule.load(sys.argv[1])
checker.load(), hosting._host()
weight = ferrule.QuantizedWeight(np.full((512, 512), 3), np.full(512, 0.5))
x = np.ones((8, 512), np.float32)
print("direct", ferrule.ops.quantized_matmul(x, weight).mean())
print("plan", ferrule.Engine.load(sys.argv[2], device="cpu").context().run({"x": x})["y"].mean())
torch.set_num_threads(2)
layer = ferrule.torch.QuantizedLinear.from_weight(weight)
print("torch", layer(torch.from_numpy(x)).numpy().mean(), flush=True)
if os.fork() == 0:
    __import__("signal").alarm(60)
    print("forked", layer(torch.from_numpy(x)).numpy().mean(), flush=True)
    os._exit(0)
os.wait()
"""


def build(project, *command):
    subprocess.run([sys.executable, *command], cwd=project, check=True, capture_output=True)


@pytest.mark.slow
def test_a_wheel_runs_an_export_with_no_compiler_and_writes_nothing(tmp_path):
    build(ROOT, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.endswith(f"-py3-none-linux_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")

    weight = ferrule.QuantizedWeight(np.full((512, 512), 3), np.full(512, 0.5))
    plugin = ferrule.ops.QuantizedMatmulPlugin.create(weight.fields())
    library, plan = tmp_path / "libmatmul.so", tmp_path / "matmul.plan"
    cpu = choose_platform(["cpu"], [runnable_cpu_archs()[0]])
    export_library([Use(plugin, ("float32", "absent"))], library, Adapter("Plain"), cpu)
    network = ferrule.Network()
    network.add_output("y", network.add_plugin(plugin, network.add_input("x", "float32", (8, 512))))
    ferrule.build(network, device="cpu", time_tactics=False).save(plan)

    (tmp_path / "cache").mkdir(0o500)
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "PATH": "",
        "CXX": "/no/compiler",
        "FERRULE_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-B", "-c", DEPLOYED, library, plan]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    wanted = [f"{use} 768.0" for use in ("direct", "plan", "torch", "forked")]
    assert done.stdout.splitlines() == wanted, done.stderr


def test_an_editable_install_has_them_too_and_drops_old_ones(tmp_path):
    pytest.importorskip("editables")
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    folder = tmp_path / "src/ferrule/compiler/prebuilt"
    folder.mkdir(exist_ok=True)
    (folder / "libferrule-old.so").touch()
    build(tmp_path, "-c", "import hatchling.build as b; b.build_editable('dist')")
    (runtime,) = folder.glob("libferrule-*.so")
    assert re.fullmatch(r"libferrule-[0-9a-f]{32}\.so", runtime.name)


def test_a_library_is_not_used_once_a_header_of_it_has_changed(tmp_path, monkeypatch):
    source, header = tmp_path / "answer.cpp", tmp_path / "answer.h"
    source.write_text('#include "answer.h"\nint answer = VALUE;\n')
    header.write_text("#define VALUE 1\n")
    monkeypatch.setattr(native, "PREBUILT", tmp_path)
    installed = native.prebuild_library(tmp_path, "answer", [source])
    assert native.build_library("answer", [source]) == installed
    header.write_text("#define VALUE 2\n")
    assert native.build_library("answer", [source]).parent != tmp_path
