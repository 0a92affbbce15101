"""Reading a network's inputs from files, as people save them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ferrule.cli.inputs import binary, fitting, images, text
from ferrule.engine.networks.graph import Input
from ferrule.engine.plans import tensor_file
from ferrule.errors import ArgumentError, FileError
from ferrule.files import open_input
from ferrule.runtime.host_arrays import Array

__all__ = ["read_input"]

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


def _read(
    path: Path, start: bytes, wanted: Input, note: Callable[[str], None], by_name: bool
) -> Array:
    """The contents say what a file is. Only formats without a signature go by their suffix."""
    suffix = path.suffix.lower()
    if not start:
        raise FileError("the file is empty")
    is_npy = start.startswith(binary.NPY_SIGNATURE)
    if start.startswith(b"PK"):
        if start[2:4] in (b"\3\4", b"\5\6"):
            return binary.read_npz(path, wanted.name, by_name)
    elif not is_npy and tensor_file.has_signature(start):
        return binary.read_safetensors(path, wanted.name, by_name)
    if by_name:
        raise FileError("expected an .npz or .safetensors file, with an array for each input")
    if is_npy:
        return binary.read_npy(path)
    if images.has_signature(start):
        return images.read_image(path, wanted, note)
    if suffix in _PICKLE_SUFFIXES or (start[0] == 0x80 and start[1:2] in b"\2\3\4\5"):
        raise FileError(binary.PICKLE_REFUSAL)
    if suffix == ".pb":
        return binary.read_onnx_tensor(path)
    if suffix in (".npy", ".npz", ".safetensors", ".png", ".jpg", ".jpeg", ".pgm", ".ppm"):
        raise FileError(f"it does not begin like a {suffix} file")
    return text.read_matrix(path, wanted, note)


def read_input(
    path: Path, wanted: Input, note: Callable[[str], None], *, by_name: bool = False
) -> Array:
    """A file's contents in the type and shape of an input.

    `note` hears of everything that was skipped, rounded or rearranged on the way. With
    `by_name`, the file must have an array with the input's name.
    """

    def located(remark: str) -> None:
        note(f"{path}: {remark}")

    with open_input(path) as file:
        start = file.read(16)
    try:
        array = _read(path, start, wanted, located, by_name)
        array = fitting.convert(array, wanted.dtype, located)
        return fitting.reshape(array, wanted.shape, located)
    except (ArgumentError, FileError, OSError) as error:
        raise FileError(f"{path} cannot be read as input {wanted.name!r}: {error}") from None
