import filelock
import pytest
from hosts.tensorrt.support import SAMPLES, export_for_this_machine

from ferrule.hosts import tensorrt


@pytest.fixture(scope="session")
def exported(tmp_path_factory, worker_id):
    """One library for all tests and workers."""
    base = tmp_path_factory.getbasetemp()
    path = (base if worker_id == "master" else base.parent) / "libsamples_trt.so"
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            export_for_this_machine(SAMPLES, path)
    return path


@pytest.fixture(scope="session")
def hosted(exported):
    return {creator.name: creator for creator in tensorrt.open_library(exported).creators}


@pytest.fixture(params=[10, 11])
def major(request):
    """Runs a test once with each TensorRT."""
    return request.param
