import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Child processes import the same sources as the tests.
_SOURCES = str(Path(__file__).parents[1] / "src")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SOURCES, os.environ.get("PYTHONPATH")]))
os.environ["FERRULE_VERIFY_IR"] = "1"


def pytest_collection_finish():
    """Compiling makes many objects, and each full collection would walk all of PyTorch's too."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once on each device."""
    return request.param


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        from ferrule.runtime import devices

        if not devices.cuda_device_count():
            pytest.skip("no GPU")
        if marker.args and devices.target_of(devices.resolve("cuda")).arch not in marker.args:
            pytest.skip(f"the GPU is not {' or '.join(marker.args)}")
