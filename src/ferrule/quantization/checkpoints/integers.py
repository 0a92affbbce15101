"""Layers of integers, as GPTQ, AWQ and compressed-tensors store them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import ArgumentError
from ferrule.quantization.checkpoints.layers import Layer, Parts
from ferrule.quantization.checkpoints.settings import Settings
from ferrule.quantization.checkpoints.tensors import Stored
from ferrule.quantization.formats import scheme_of
from ferrule.quantization.packing import pack_codes, unpack_codes

if TYPE_CHECKING:
    from ferrule.quantization.weights import QuantizedWeight

# An AWQ word holds its eight channels in the order 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ROWS = 256  # So many are unpacked at a time, since that takes several times their size.


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The fields of each row's 32-bit words, from the low bits up."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    return unpack_codes(stored, stored.shape[1] * 8 // bits, bits, signed=False)


def _unpack_awq(words: NDArray[Any]) -> NDArray[np.uint8]:
    fields = _unpack(words, 4).reshape(len(words), -1, 8)
    return fields.take(_AWQ_NIBBLES, axis=-1).reshape(len(words), -1).T


def read_gptq_or_awq(parts: Parts, settings: Settings) -> Layer:
    parts.refuse_others("qweight", "qzeros", "scales", "g_idx")
    words, points = parts.matrix("qweight", "int32"), parts.matrix("qzeros", "int32").read()
    scales = parts.matrix("scales").read()
    groups, rows = scales.shape
    width = 32 * points.shape[1] / rows
    is_awq = width == 4 and words.shape[1] == points.shape[1]
    if width not in (4, 8) or len(points) != groups or not (is_awq or words.shape[1] == rows):
        raise ArgumentError(
            f"qweight {words.shape}, qzeros {points.shape} and scales {scales.shape} are "
            "neither GPTQ of 4 or 8 bits nor AWQ's GEMM layout"
        )
    bits = int(width)

    def codes(packed: NDArray[Any], rows: slice) -> NDArray[np.uint8]:
        if is_awq:
            return _unpack_awq(packed[:, rows.start // 8 : rows.stop // 8])
        return _unpack(packed[:, rows].T, bits)

    return _assemble(
        (rows, words.shape[0] * (1 if is_awq else 32 // bits)),
        words,
        codes,
        scales.T,
        _unpack_awq(points) if is_awq else _gptq_points(points, bits, settings).T,
        bits,
        parts.optional("g_idx"),
        settings,
    )


def _gptq_points(packed: NDArray[Any], bits: int, settings: Settings) -> NDArray[np.uint8]:
    points, middle = _unpack(packed, bits), 1 << bits - 1
    may_be_symmetric = settings.always("sym", True) or not settings.layouts
    if may_be_symmetric and middle - 1 <= points.min() == points.max() <= middle:
        return np.full_like(points, middle)  # Some files name the wrong version.
    if settings.layouts == {"gptq_v2"}:
        return points
    if settings.layouts == {"gptq"}:
        # Version 1 takes one from each field of the whole word, so a zero borrows.
        ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        return _unpack(packed.view(np.uint32) + ones, bits)
    named = " and ".join(sorted(settings.layouts))
    raise ArgumentError(
        "GPTQ's versions 1 and 2 store zero points one step apart, and "
        f"{f'the settings name {named}' if named else 'there are no settings'}. Give "
        '`quantization_config` in config.json a `checkpoint_format` of "gptq" or "gptq_v2"'
    )


def read_compressed_tensors(parts: Parts, settings: Settings) -> Layer:
    scales, points = parts["weight_scale"].read(), parts.optional("weight_zero_point")
    is_packed = "weight_packed" in parts
    name = "weight_packed" if is_packed else "weight"
    parts.refuse_others(name, "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
    stored = parts.matrix(name, "int32" if is_packed else "int8")
    if points is None and settings.always("symmetric", False):
        raise ArgumentError("the settings say asymmetric, but it has no `weight_zero_point`")
    if settings.always("type", "float"):
        raise ArgumentError(f"the settings say that its codes are floats, not {stored.dtype}")
    rows, columns, bits = stored.shape[0], stored.shape[1], 8
    if is_packed:
        columns, bits = _packed_width(parts["weight_shape"].read(), stored.shape, settings)
    if points is None:
        points = np.full(scales.shape, 1 << bits - 1, np.uint8)
    elif points.dtype == np.int8:
        points = points.astype(np.int16) + (1 << bits - 1)
    else:
        points = _unpack(parts.matrix("weight_zero_point", "int32").read().T, bits).T[:rows]

    def codes(packed: NDArray[Any], rows: slice) -> NDArray[np.uint8]:
        if is_packed:
            return _unpack(packed[rows], bits)[:, :columns]
        return packed[rows].view(np.uint8) ^ np.uint8(128)

    order = parts.optional("weight_g_idx")
    return _assemble((rows, columns), stored, codes, scales, points, bits, order, settings)


def _packed_width(
    shape: NDArray[Any], words: tuple[int, ...], settings: Settings
) -> tuple[int, int]:
    """K, and the bits of a code."""
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape[0] != words[0]:
        raise ArgumentError(f"`weight_shape` is {shape}, for {words[0]} packed rows")
    fits = {n for n in range(1, 9) if -(-int(shape[1]) * n // 32) == words[1]}
    fits = fits & settings.numbers("num_bits") or fits
    if fits not in ({4}, {8}):
        raise ArgumentError(
            f"{shape[1]} weights in {words[1]} words have "
            f"{' or '.join(map(str, sorted(fits))) or 'no whole number of'} bits; expected 4 or 8"
        )
    return int(shape[1]), fits.pop()


def _assemble(
    shape: tuple[int, int],
    stored: Stored,
    codes_of: Callable[[NDArray[Any], slice], NDArray[np.uint8]],
    scales: NDArray[Any],
    points: NDArray[Any],
    bits: int,
    group_of_column: NDArray[Any] | None,
    settings: Settings,
) -> Layer:
    columns, groups = shape[1], scales.shape[1] if scales.ndim == 2 else 1
    if scales.size != 1 and scales.shape not in (shape[:1], (shape[0], groups)):
        raise ArgumentError(f"it has {scales.shape} scales, but each of {shape[0]} rows needs some")
    order = size = None
    # compressed-tensors fills the index with -1 when it has no act-order.
    if groups > 1 and group_of_column is not None and (group_of_column != -1).any():
        if group_of_column.shape != (columns,):
            raise ArgumentError(f"its g_idx has shape {group_of_column.shape}, but K is {columns}")
        order = np.argsort(group_of_column, kind="stable")
        size = max(int((group_of_column == 0).sum()), 1)
        if not np.array_equal(group_of_column[order], np.arange(columns) // size):
            raise ArgumentError("its g_idx does not give each group the same number of columns")
        order = None if (np.diff(order) > 0).all() else order
    elif groups > 1:
        is_reordered = settings.always("actorder", True, "group", "dynamic") or (
            settings.always("desc_act", True) and not settings.always("static_groups", True)
        )
        if is_reordered and group_of_column is None:
            raise ArgumentError("the settings say act-order, but it has no g_idx")
        size = _group_size(columns, groups, settings)
    middle = np.uint8(1 << bits - 1)
    is_symmetric = points.shape == scales.shape and bool((points == middle).all())
    scheme = scheme_of(bits, size, is_symmetric)

    def read(kind: type[QuantizedWeight]) -> QuantizedWeight:
        theirs, ours = stored.read(), np.empty((shape[0], -(-columns * bits // 8)), np.uint8)
        for rows in (slice(start, start + _ROWS) for start in range(0, shape[0], _ROWS)):
            codes = codes_of(theirs, rows)
            codes = codes if order is None else codes.take(order, axis=1)
            ours[rows] = pack_codes(codes - middle if is_symmetric else codes, bits)
        del theirs
        weight = object.__new__(kind)
        weight._hold_integers(
            scheme, ours, columns, scales, None if is_symmetric else points, order
        )
        return weight

    return Layer(shape, scheme, read, order is not None)


def _group_size(columns: int, groups: int, settings: Settings) -> int:
    """The shapes alone do not tell it, because the last group may be short."""
    stated = settings.numbers("group_size", "q_group_size")
    candidates = stated or ({columns // groups} & {1 << power for power in range(31)})
    fits = [size for size in candidates if size > 0 and -(-columns // size) == groups]
    if len(fits) != 1:
        found = f"config.json has {sorted(stated)}" if stated else "no config.json states one"
        raise ArgumentError(f"no single group size gives {groups} groups of K = {columns}; {found}")
    return fits[0]
