import os

import filelock
import pytest
from hosts.onnxruntime.support import export_samples


@pytest.fixture(scope="session")
def library(tmp_path_factory, worker_id):
    """One library for all tests and workers, and for the tests that run again in a child."""
    base = tmp_path_factory.getbasetemp()
    path = (
        os.environ.get("SAMPLES_FOR_ONNXRUNTIME")
        or (base if worker_id == "master" else base.parent) / "libsamples_ort.so"
    )
    with filelock.FileLock(f"{path}.lock"):
        return path if os.path.exists(path) else export_samples(path, "cpu")
