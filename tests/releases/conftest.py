import pytest
from releases import support

from ferrule.ir.target import runnable_cpu_archs
from ferrule.plugins.exporting.export import Use


@pytest.fixture(scope="session")
def todays_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("today") / "lib.so"
    return support.export_for_tensorrt(path, runnable_cpu_archs()[-1], Use)


@pytest.fixture(scope="session")
def c_plugin(tmp_path_factory):
    return support.load_c_plugin(tmp_path_factory.mktemp("abi1"))(scale=2.0)
