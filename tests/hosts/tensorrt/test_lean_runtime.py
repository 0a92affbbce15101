"""Against NVIDIA's own binaries, in versions 10 and 11."""

from pathlib import Path

import numpy as np
import pytest
from hosts.tensorrt.support import run_beside_tensorrt, runtime_file

import ferrule
from ferrule.hosts import tensorrt
from ferrule.plugins.exporting.export import Use

DIGITS = Path(__file__).parents[3] / "examples" / "digits"
# Any GPU that the tests may find can run this.
ANY_GPU = ["compute_75"]


def export(path, **options):
    runtime_file(11, "tensorrt_lean_bindings")
    weights = {"weight": np.ones(64, np.int8), "scales": np.ones(2, np.float32)}
    plugins = [
        Use(ferrule.registry.find("NonZeroPlugin")(), ("float32",)),
        Use(ferrule.registry.find("QuantizedMatmulPlugin")(**weights), ("float32", "absent")),
        ferrule.load(DIGITS / "plugins.py")[0],
    ]
    return tensorrt.export(plugins, path, archs=ANY_GPU, **options).path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export(tmp_path_factory.mktemp("plain") / "libplain.so")


@pytest.fixture(scope="module")
def self_registering(tmp_path_factory):
    return export(tmp_path_factory.mktemp("self") / "libself.so", self_register=True)


def test_the_registry_loads_creates_and_unloads(plain, major):
    logged = run_beside_tensorrt(major, "in_registry.py", "load", plain).stderr
    assert 'QuantizedMatmulPlugin (layer "a layer"): the field `weight`' in logged


@pytest.mark.parametrize("mode", ["dlopen", "load once"])
@pytest.mark.slow
def test_a_library_can_register_itself(self_registering, major, mode):
    run_beside_tensorrt(major, "in_registry.py", mode, self_registering)


def test_our_host_against_nvidias_adapters(major):
    run_beside_tensorrt(major, "behind_adapters.py", major)


def test_add_plugin(major):
    run_beside_tensorrt(major, "adding.py", *ANY_GPU)
