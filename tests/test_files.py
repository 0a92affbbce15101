import errno
import io
import os

import pytest

import ferrule
from ferrule import FileError
from ferrule.files import open_input, write_atomically


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "No space left on device"), FileError),
    ],
)
def test_an_unfinished_write_leaves_the_old_file_alone(tmp_path, failure, raised):
    path = tmp_path / "result"
    path.write_bytes(b"old")

    def write():
        with write_atomically(path) as file:
            file.write(b"half")
            raise failure

    with pytest.raises(raised):
        write()
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["result"]


def test_writing_keeps_a_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(mode=0o600)
    link.symlink_to(real)
    with write_atomically(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o600)


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "model.onnx").touch()
    for name, message in [("pipe", "a pipe"), ("", "a folder"), ("modle.onnx", "`model.onnx`")]:
        with pytest.raises(FileError, match=message):
            open_input(tmp_path / name)
    with pytest.raises(FileError, match="not a regular file"), write_atomically(tmp_path / "pipe"):
        pass


@pytest.mark.parametrize(
    "call",
    [
        ferrule.load,
        lambda path: ferrule.Engine.load(path),
        lambda path: ferrule.Network.from_onnx(path),
        lambda path: ferrule.QuantizedWeight.load(path, "layer"),
        lambda path: ferrule.hosts.tensorrt.open_library(path),
        lambda path: write_atomically(path).__enter__(),
    ],
)
def test_what_is_not_a_path_is_refused(call):
    with pytest.raises(ferrule.ArgumentError, match="expected the path of"):
        call(io.BytesIO())
