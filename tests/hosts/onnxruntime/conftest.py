import os
from functools import partial

import filelock
import pytest
from hosts.onnxruntime.support import CUDA_PROVIDER, export_samples, open_session


@pytest.fixture(scope="session")
def shared_library(tmp_path_factory, worker_id):
    """One library for each device, which all tests and workers share."""
    base = tmp_path_factory.getbasetemp()

    def shared_library(device):
        path = (base if worker_id == "master" else base.parent) / f"libsamples_ort_{device}.so"
        with filelock.FileLock(f"{path}.lock"):
            return path if path.exists() else export_samples(path, device)

    return shared_library


@pytest.fixture(scope="session")
def library(shared_library):
    """For the CPU. The tests that run again in a child are given their parent's."""
    return os.environ.get("SAMPLES_FOR_ONNXRUNTIME") or shared_library("cpu")


@pytest.fixture
def device_library(request, device, shared_library):
    """It has code for one device, so a node cannot move to the other provider unnoticed."""
    if device == "cpu":
        return request.getfixturevalue("library")
    pytest.importorskip("torch")  # It loads CUDA's libraries.
    if CUDA_PROVIDER not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    return shared_library(device)


@pytest.fixture
def load(device, device_library):
    """Opens a model of the sample plugins on each provider."""
    return partial(open_session, library=device_library, cuda={} if device == "cuda" else None)
