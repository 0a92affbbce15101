"""The tensors in safetensors files, each read only when it is wanted."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow floats.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ferrule.errors import FileError
from ferrule.files import open_input
from ferrule.quantization.checkpoints.settings import as_mapping, read_json

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies. It is read, not mapped, since mapped pages would stay resident."""

    file: Path
    key: str
    offset: int
    shape: tuple[int, ...]
    type_name: str  # As the file spells it.

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type_name not in _DTYPES:
            raise FileError(f"{self.file}: {self.key!r} is {self.type_name}, which is unsupported")
        return np.dtype(_DTYPES[self.type_name])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int) -> Stored:
        part = replace(self, shape=self.shape[1:])
        return replace(part, offset=self.offset + index * part.nbytes)

    def read(self) -> NDArray[Any]:
        self.read_into(data := np.empty(self.nbytes, np.uint8))
        return data.view(self.dtype).reshape(self.shape)

    def read_into(self, data: NDArray[np.uint8]) -> None:
        with open_input(self.file) as opened:
            opened.seek(self.offset)
            count = opened.readinto(data.data)  # type: ignore[attr-defined]
        if count != self.nbytes:
            raise FileError(f"{self.file} changed while it was being read")


def stored_tensors(path: Path) -> dict[str, Stored]:
    """Those of a file, or of a folder's files."""
    tensors: dict[str, Stored] = {}
    for file in _tensor_files(path) if path.is_dir() else [path]:
        found = _read_header(file)
        if twice := tensors.keys() & found.keys():
            raise FileError(f"several files in {path} hold {min(twice)!r}. Name one file")
        tensors |= found
    return tensors


def indexed_files(folder: Path) -> set[str]:
    """The names of the shards, if the folder has an index."""
    index = folder / "model.safetensors.index.json"
    listed = as_mapping(read_json(index).get("weight_map", {}), index).values()
    return {Path(name).name for name in set(map(str, listed))}


def _tensor_files(folder: Path) -> list[Path]:
    shards, whole = {folder / name for name in indexed_files(folder)}, folder / "model.safetensors"
    # When transformers saves one file over shards, it deletes them and leaves their index.
    if shards and whole.exists() and not any(shard.exists() for shard in shards):
        return [whole]
    files = shards or {
        file for file in folder.glob("*.safetensors") if not file.name.startswith(".")
    }
    if not files:
        raise FileError(
            f"{folder} has no .safetensors file. Pickled checkpoints (.bin, .pt) are not read: "
            "convert them first"
        )
    return sorted(files)


def _read_header(file: Path) -> dict[str, Stored]:
    with open_input(file) as opened:
        try:
            safe_open(file, "numpy")  # It checks the header against the file.
        except (SafetensorError, OSError) as error:
            raise FileError(
                f"{file} is not a whole safetensors file ({error}). Download it again; if it "
                "is only a few lines long, run `git lfs pull`"
            ) from None
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        start = opened.tell()
    return {
        key: Stored(file, key, start + each["data_offsets"][0], (*each["shape"],), each["dtype"])
        for key, each in header.items()
        if key != "__metadata__"
    }
