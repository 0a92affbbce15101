"""Matrices as text, from programs and from spreadsheets in any locale."""

from __future__ import annotations

import codecs
import csv
import math
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule.cli.inputs import fitting
from ferrule.engine.networks.graph import Input
from ferrule.errors import FileError
from ferrule.files import open_input
from ferrule.ir.types import SCALARS
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import Array

_NUMBER = re.compile(
    r"[+-]?(?:(?:\d++(?:[.,]\d*+)?|[.,]\d++)(?:e[+-]?\d++)?|inf|infinity|nan)|true|false",
    re.IGNORECASE | re.ASCII,
)
_FILLER = ' \t,;|"'  # All that a spreadsheet writes for an empty row.
_INTEGER = re.compile(r"[+-]?\d{1,20}")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_FAULTY_VALUE = re.compile(r"[+-]?[.,]?\d\S*|n/?a|#.*|null|none|-+|\?", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # Spreadsheets write errors like #DIV/0!.
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\ufeff": "", "\x1a": ""})


class _Row(NamedTuple):
    line: int
    cells: list[str]


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8"
    # A title may be in any code page. Among numbers, an unknown character is refused later.
    text = data.decode(encoding, errors="replace")
    if "\0" in text:
        raise FileError(
            "expected text, an image (PGM, PPM, PNG, JPEG), .npy, .npz, .safetensors or .pb"
        )
    return text.translate(_TYPOGRAPHY)


def _separator(line: str) -> str:
    bare = re.sub(r'"[^"]*"', "0", line).strip()
    for separator in ";|":
        if separator in bare:
            return separator
    # In "1,5 2,5" the commas are decimal, and in "1, 5, 2" they are not.
    if "," in bare and (re.search(r",\s|\s,", bare) or not re.search(r"\s", bare)):
        return ","
    return "\t" if "\t" in bare else " "


def _split(text: str) -> tuple[list[_Row], str]:
    """The lines that are neither blank nor comments, and what separates their cells."""
    lines = [
        (number, line)
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1)
        if line.strip(" ") and not _COMMENT.match(line)
    ]
    filled = [line for _, line in lines if line.strip(_FILLER)]
    numeric = [line for line in filled if not re.search(r"[^\W\deE]", line)]
    votes = Counter(map(_separator, numeric or filled[-1:]))
    separator = max(votes, key=lambda candidate: votes[candidate], default=",")
    rows = []
    for number, line in lines:
        if not line.strip(_FILLER):
            rows.append(_Row(number, []))
            continue
        try:
            tidy = " ".join(line.split()) if separator == " " else line
            cells = next(csv.reader([tidy], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise FileError(f"line {number}: {error}") from None
        rows.append(_Row(number, [cell.strip() for cell in cells]))
    return rows, separator


def _is_heading(row: _Row, width: int) -> bool:
    """Whether a row is a title or a header. A row of data with a mistake in it is neither."""
    cells = [cell for cell in row.cells if cell]
    if not cells or _NUMBER.fullmatch(cells[0]) or _FAULTY_VALUE.fullmatch(cells[0]):
        return False
    return len(cells) != width or not any(map(_NUMBER.fullmatch, cells))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((column + 1 for column, cell in enumerate(cells) if cell), default=0)]


def _drop_labels(rows: list[_Row], wanted: Input, note: Callable[[str], None]) -> list[_Row]:
    """Without titles, a header, and a column that labels the rows."""
    width = sum(map(bool, rows[-1].cells))
    first = next((i for i, row in enumerate(rows) if not _is_heading(row, width)), len(rows) - 1)
    for row in rows[:first]:
        note(f"line {row.line} was skipped as a title or a header")
    header, rows = rows[first - 1].cells if first else [], rows[first:]
    names = [column for column, name in enumerate(header) if name]
    for column in names if len(names) > 1 else ():
        if all(row.cells[column : column + 1] == [""] for row in rows):
            raise FileError(
                f"the column {header[column][:40]!r} is empty in every row; fill it in or remove it"
            )

    # pandas numbers the columns in a first row, and the rows in a column that has no name.
    counting = [str(column) for column in range(width)]
    if len(rows) > 1 and _trimmed(rows[0].cells) == ["", *counting[:-1]] and rows[-1].cells[0]:
        note(f"line {rows[0].line} was skipped as a header")
        header, rows = rows[0].cells, rows[1:]
    elif len(rows) > 1 and width > 1 and _trimmed(rows[0].cells) == counting and not header:
        with_it, without_it = (
            fitting.fits((count, width), wanted.shape)
            or fitting.can_flatten((count, width), wanted.shape)
            for count in (len(rows), len(rows) - 1)
        )
        if without_it and not with_it:
            note(f"line {rows[0].line} was skipped as a header")
            rows = rows[1:]
        elif without_it:
            note(f"line {rows[0].line} was read as data; remove it if it numbers the columns")
    if len(_trimmed(header)) == width > 1 and not header[0] and all(row.cells[0] for row in rows):
        note("the first column was skipped as the rows' labels")
        rows = [_Row(row.line, row.cells[1:]) for row in rows]
    return rows


def _drop_margins(rows: list[_Row], note: Callable[[str], None]) -> list[_Row]:
    """Without the columns at either side that are empty in every row."""
    used = [[column for column, cell in enumerate(row.cells) if cell] or [0] for row in rows]
    start, end = min(columns[0] for columns in used), max(columns[-1] for columns in used) + 1
    if start:
        note(f"the empty cells before column {start + 1} were skipped")
    if any(len(row.cells) > end for row in rows):
        note(f"the empty cells after column {end} were skipped")
    return [_Row(row.line, row.cells[start:end]) for row in rows]


def _check_cells(rows: list[_Row], separator: str) -> None:
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    marks: dict[str, str] = {}
    surely_decimal = separator == ";"
    for line, cells in rows:
        for column, cell in enumerate(cells, start=1):
            if not _NUMBER.fullmatch(cell):
                found = repr(cell[:40]) if cell else "an empty cell"
                raise FileError(f"line {line}, column {column}: expected a number, got {found}")
            for mark in ".,":
                if mark in cell and mark not in marks:
                    marks[mark] = f"line {line} has {cell!r}"
            surely_decimal |= "," in cell and not _MAYBE_THOUSANDS.fullmatch(cell)
        if len(cells) != width:
            raise FileError(f"line {line} has {len(cells)} values, but other lines have {width}")
    if len(marks) == 2:
        raise FileError(f"{marks['.']} and {marks[',']}; use one decimal mark, and no other")
    if "," in marks and not surely_decimal:
        raise FileError(
            f"{marks[',']}, where the comma could mark decimals or thousands; use decimal "
            "points, and no thousands separators"
        )


def _value(cell: str) -> int | float:
    if _INTEGER.fullmatch(cell) and (value := int(cell)):
        return value  # A float would lose the last digits of a large one, and this the sign of 0.
    word = cell.lower()
    return float(word == "true") if word in ("true", "false") else float(word.replace(",", "."))


def read_matrix(path: Path, wanted: Input, note: Callable[[str], None]) -> Array:
    with open_input(path) as file:
        limits.check("its size in bytes", os.fstat(file.fileno()).st_size, limits.TEXT_FILE_BYTES)
        rows, separator = _split(_decode(file.read()))
    empty, rows = [row.line for row in rows if not row.cells], [row for row in rows if row.cells]
    if not rows:
        raise FileError("it holds no numbers")
    rows = _drop_margins(_drop_labels(rows, wanted, note), note)
    if skipped := [line for line in empty if line >= rows[0].line - 1]:
        note(f"line {skipped[0]} was skipped, like any row whose cells are all empty")
    _check_cells(rows, separator)

    values = [[_value(cell) for cell in row.cells] for row in rows]
    for row, numbers in zip(rows, values, strict=True):
        for cell, number in zip(row.cells, numbers, strict=True):
            if math.isinf(number) and "inf" not in cell.lower():
                raise FileError(f"line {row.line}: {cell[:40]} is too large for any type")
    exact = np.array(values, np.longdouble)
    remarks: list[str] = []
    matrix = fitting.convert(
        exact,
        wanted.dtype,
        remarks.append,
        lambda index: f"line {rows[index[0]].line}, column {index[1] + 1}",
    )
    # "0.1" is how a float32 is written, so it loses nothing, though the two are not equal.
    if remarks and SCALARS[wanted.dtype].is_float:
        as_written = np.array([float(str(value)) for value in matrix.flat]).reshape(matrix.shape)
        if ((as_written != exact) & np.isfinite(exact)).any():
            note(remarks[0])
    return matrix
