"""Output that cannot be written is an error that says so, and never half a result."""

import contextlib
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from releases.support import STORED

from ferrule import FileError
from ferrule.cli.runs import records

INSPECT = ["inspect", STORED / "samples.plan"]


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return open(writing, "wb")


def full_disk():
    return open("/dev/full", "wb")


@pytest.mark.parametrize(
    ("arguments", "destination", "reason"),
    [
        ([*INSPECT, "--json"], full_disk, "No space left on device"),
        (["--version"], closed_pipe, "Broken pipe"),
        (["--help"], full_disk, "No space left on device"),
    ],
)
def test_standard_output(arguments, destination, reason):
    with destination() as file:
        done = subprocess.run(
            [sys.executable, "-m", "ferrule", *arguments],
            stdout=file,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
            text=True,
            check=False,
        )
    assert done.returncode == 1
    assert done.stderr.endswith(f"error: standard output cannot be written: {reason}\n")
    assert "Traceback" not in done.stderr


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [50, 50_000])
def test_an_array_that_does_not_fit_leaves_the_old_file(tmp_path, size):
    old = np.arange(6).reshape(2, 3).T
    records.save_outputs({"y": old}, tmp_path, [])
    with pytest.raises(FileError, match="File too large"), room_for(200):
        records.save_outputs({"y": np.zeros(size)}, tmp_path, [])
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), old, strict=True)
