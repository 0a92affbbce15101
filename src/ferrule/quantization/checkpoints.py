"""Reads the layers of GPTQ, AWQ and compressed-tensors checkpoints, without loss."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ml_dtypes  # noqa: F401  With it, safetensors can give bfloat16 to NumPy.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ferrule.errors import ArgumentError, FileError, did_you_mean
from ferrule.files import PathLike, as_path, open_input
from ferrule.quantization.packing import unpack_codes
from ferrule.quantization.settings import Settings, as_mapping, read_json

_MARKS = ("qweight", "weight_scale")  # Every quantized layer has one of these tensors.
_GPTQ_PARTS = {"qweight", "qzeros", "scales", "g_idx", "bias"}
_COMPRESSED_PARTS = {"bias", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"}
# These round activations or the KV cache, which stay floats here.
ACTIVATION_PARTS = frozenset(
    f"{what}_{part}"
    for what in ("input", "output", "q", "k", "v")
    for part in ("scale", "zero_point")
)
# An AWQ word holds its eight channels in the order 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_Weight = TypeVar("_Weight")


class _Arrays(NamedTuple):
    """The arguments of `QuantizedWeight`."""

    codes: NDArray[Any]
    scales: NDArray[Any]
    zero_points: NDArray[Any] | None
    bits: int
    group_size: int | None
    input_order: NDArray[Any] | None


class Checkpoint:
    """A safetensors file, or a folder of them, with the settings that lie beside it."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        folder = self.path if self.path.is_dir() else self.path.parent
        self._homes: dict[str, Any] = {}
        for file in _tensor_files(folder) if self.path.is_dir() else [self.path]:
            open_input(file).close()
            try:
                opened: Any = safe_open(file, "numpy")
            except (SafetensorError, OSError) as error:
                raise FileError(
                    f"{file} is not a whole safetensors file ({error}). Download it again; if it "
                    "is only a few lines long, run `git lfs pull`"
                ) from None
            if twice := self._homes.keys() & opened.keys():
                raise FileError(f"several files in {folder} hold {min(twice)!r}. Name one file")
            self._homes |= dict.fromkeys(opened.keys(), opened)
        self._settings = Settings(folder)
        self.names = tuple(self._homes)
        parts = (key.rpartition(".") for key in self._homes)
        self.layers = tuple(layer for layer, _, last in parts if last in _MARKS)
        if not self.layers:
            raise FileError(
                f"{path} has no GPTQ, AWQ or compressed-tensors layers. For float weights, use "
                "ferrule.quantize"
            )

    def __contains__(self, key: str) -> bool:
        return key in self._homes

    def tensor(self, key: str) -> NDArray[Any]:
        if key not in self._homes:
            raise FileError(f"{self.path} has no tensor {key!r}. Is one of its files missing?")
        try:
            return np.asarray(self._homes[key].get_tensor(key))
        except (SafetensorError, TypeError, AttributeError, ValueError):
            kind = self._homes[key].get_slice(key).get_dtype()
            raise FileError(f"{self.path}: {key!r} is {kind}, which is not supported") from None

    def bias(self, layer: str) -> NDArray[Any] | None:
        return _Layer(self, layer).optional("bias")

    def weight(self, layer: str, make: Callable[..., _Weight]) -> _Weight:
        """What `make`, such as `QuantizedWeight`, makes of the layer's arrays."""
        if layer not in self.layers:
            hint = did_you_mean(str(layer), self.layers) or f"its first is {self.layers[0]!r}"
            raise FileError(f"{self.path} has no quantized layer {layer!r}; {hint}")
        try:
            return make(**_Layer(self, layer).read(self._settings)._asdict())
        except ArgumentError as error:
            raise FileError(f"{self.path}: the layer {layer!r} cannot be read: {error}") from None


def _tensor_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    listed = as_mapping(read_json(index).get("weight_map", {}), index).values()
    files = {folder / Path(str(name)).name for name in listed} or {
        file for file in folder.glob("*.safetensors") if not file.name.startswith(".")
    }
    if not files:
        raise FileError(
            f"{folder} has no .safetensors file. Pickled checkpoints (.bin, .pt) are not read: "
            "convert them first"
        )
    return sorted(files)


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The fields of each row's 32-bit words, from the low bits up."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    return unpack_codes(stored, stored.shape[1] * 8 // bits, bits, signed=False)


class _Layer:
    """Its errors are `ArgumentError`, to which the checkpoint adds the file and the layer."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._prefix = checkpoint, f"{name}." if name else ""

    def optional(self, name: str) -> NDArray[Any] | None:
        key = self._prefix + name
        return self._checkpoint.tensor(key) if key in self._checkpoint else None

    def _matrix(self, name: str, dtype: str = "") -> NDArray[Any]:
        array = self._checkpoint.tensor(self._prefix + name)
        is_right = array.dtype.name == dtype if dtype else "float" in array.dtype.name
        if not is_right or array.ndim != 2 or not array.size:
            raise ArgumentError(
                f"`{name}` must be a matrix of {dtype or 'floats'}, but is {array.dtype} of shape "
                f"{array.shape}"
            )
        return array

    def _refuse_others(self, parts: set[str]) -> None:
        start = len(self._prefix)
        mine = [key[start:] for key in self._checkpoint.names if key.startswith(self._prefix)]
        if others := sorted(set(mine) - parts - ACTIVATION_PARTS):
            raise ArgumentError(
                f"it has the tensor `{others[0]}`, which Ferrule would not apply to its weights"
            )

    def read(self, settings: Settings) -> _Arrays:
        if self._prefix + "qweight" not in self._checkpoint:
            return self._read_compressed_tensors(settings)
        self._refuse_others(_GPTQ_PARTS)
        words, points = self._matrix("qweight", "int32"), self._matrix("qzeros", "int32")
        scales = self._matrix("scales")
        groups, rows = scales.shape
        bits = 32 * points.shape[1] / rows
        is_awq = bits == 4 and words.shape[1] == points.shape[1]
        if bits not in (4, 8) or len(points) != groups or not (is_awq or words.shape[1] == rows):
            raise ArgumentError(
                f"qweight {words.shape}, qzeros {points.shape} and scales {scales.shape} are "
                "neither GPTQ of 4 or 8 bits nor AWQ's GEMM layout"
            )
        if is_awq:
            codes, points = (
                _unpack(each, 4).reshape(len(each), -1, 8)[..., _AWQ_NIBBLES].reshape(-1, rows).T
                for each in (words, points)
            )
            return _assemble(codes, scales.T, points, 4, self.optional("g_idx"), settings)
        return self._read_gptq(words, points, scales, int(bits), settings)

    def _read_gptq(
        self,
        words: NDArray[Any],
        packed_points: NDArray[Any],
        scales: NDArray[Any],
        bits: int,
        settings: Settings,
    ) -> _Arrays:
        points, middle = _unpack(packed_points, bits), 1 << bits - 1
        may_be_symmetric = settings.always("sym", True) or not settings.layouts
        if may_be_symmetric and np.unique(points).tolist() in ([middle - 1], [middle]):
            points = np.full_like(points, middle)  # Some files name the wrong version.
        elif settings.layouts not in ({"gptq"}, {"gptq_v2"}):
            named = " and ".join(sorted(settings.layouts))
            raise ArgumentError(
                "GPTQ's versions 1 and 2 store zero points one step apart, and "
                f"{f'the settings name {named}' if named else 'there are no settings'}. Give "
                '`quantization_config` in config.json a `checkpoint_format` of "gptq" or "gptq_v2"'
            )
        elif settings.layouts == {"gptq"}:
            # Version 1 takes one from each field of the whole word, so a zero borrows.
            ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
            points = _unpack(packed_points.view(np.uint32) + ones, bits)
        codes = _unpack(words.T, bits)
        return _assemble(codes, scales.T, points.T, bits, self.optional("g_idx"), settings)

    def _read_compressed_tensors(self, settings: Settings) -> _Arrays:
        scales = self._checkpoint.tensor(self._prefix + "weight_scale")
        points = self.optional("weight_zero_point")
        is_packed = self._prefix + "weight_packed" in self._checkpoint
        self._refuse_others(_COMPRESSED_PARTS | {"weight_packed" if is_packed else "weight"})
        if points is None and settings.always("symmetric", False):
            raise ArgumentError("the settings say asymmetric, but it has no `weight_zero_point`")
        if settings.always("type", "float"):
            raise ArgumentError(
                "the settings say that its codes are floats, which is not supported"
            )
        if not is_packed:
            codes, bits = self._matrix("weight", "int8").view(np.uint8) ^ np.uint8(128), 8
        else:
            words = self._matrix("weight_packed", "int32")
            shape = self._checkpoint.tensor(self._prefix + "weight_shape")
            if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape[0] != len(words):
                raise ArgumentError(f"`weight_shape` is {shape}, for {len(words)} packed rows")
            fits = {n for n in range(1, 9) if -(-int(shape[1]) * n // 32) == words.shape[1]}
            fits = fits & settings.numbers("num_bits") or fits
            if fits not in ({4}, {8}):
                raise ArgumentError(
                    f"{shape[1]} weights in {words.shape[1]} words have "
                    f"{' or '.join(map(str, sorted(fits))) or 'no whole number of'} bits; "
                    "expected 4 or 8"
                )
            (bits,) = fits
            codes = _unpack(words, bits)[:, : shape[1]]
        if points is None:
            points = np.full(scales.shape, 1 << bits - 1)
        elif points.dtype == np.int8:
            points = points.astype(np.int16) + (1 << bits - 1)
        else:
            points = _unpack(self._matrix("weight_zero_point", "int32").T, bits).T[: len(codes)]
        return _assemble(codes, scales, points, bits, self.optional("weight_g_idx"), settings)


def _assemble(
    codes: NDArray[np.uint8],
    scales: NDArray[Any],
    points: NDArray[Any],
    bits: int,
    group_of_column: NDArray[Any] | None,
    settings: Settings,
) -> _Arrays:
    columns, groups = codes.shape[1], scales.shape[1] if scales.ndim == 2 else 1
    order = size = None
    # compressed-tensors fills the index with -1 when it has no act-order.
    if groups > 1 and group_of_column is not None and (group_of_column != -1).any():
        if group_of_column.shape != (columns,):
            raise ArgumentError(f"its g_idx has shape {group_of_column.shape}, but K is {columns}")
        order = np.argsort(group_of_column, kind="stable")
        size = max(int((group_of_column == 0).sum()), 1)
        if not np.array_equal(group_of_column[order], np.arange(columns) // size):
            raise ArgumentError("its g_idx does not give each group the same number of columns")
        codes, order = (codes, None) if (np.diff(order) > 0).all() else (codes[:, order], order)
    elif groups > 1:
        is_reordered = settings.always("actorder", True, "group", "dynamic") or (
            settings.always("desc_act", True) and not settings.always("static_groups", True)
        )
        if is_reordered and group_of_column is None:
            raise ArgumentError("the settings say act-order, but it has no g_idx")
        size = _group_size(columns, groups, settings)
    if points.shape == scales.shape and (points == 1 << bits - 1).all():
        signed = (codes - np.uint8(1 << bits - 1)).view(np.int8)
        return _Arrays(signed, scales, None, bits, size, order)
    return _Arrays(codes, scales, points, bits, size, order)


def _group_size(columns: int, groups: int, settings: Settings) -> int:
    """The shapes alone do not tell it, because the last group may be short."""
    stated = settings.numbers("group_size", "q_group_size")
    candidates = stated or ({columns // groups} & {1 << power for power in range(31)})
    fits = [size for size in candidates if size > 0 and -(-columns // size) == groups]
    if len(fits) != 1:
        found = f"config.json has {sorted(stated)}" if stated else "put its config.json beside it"
        raise ArgumentError(f"no single group size gives {groups} groups of K = {columns}; {found}")
    return fits[0]
