"""Matrices as text, from programs and from spreadsheets in any locale.

The file is read in blocks, so that memory follows the array and not the text. NumPy parses every
block. One that it cannot take as it stands is first tidied line by line, which also finds errors.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from ferrule.cli.inputs import fitting
from ferrule.cli.inputs.layout import FILLER, NUMBER, Layout, Row, find_layout, split, trimmed
from ferrule.engine.networks.graph import Input
from ferrule.errors import FileError
from ferrule.files import open_input
from ferrule.runtime import limits
from ferrule.runtime.host_arrays import Array

_BLOCK_CHARACTERS = 1 << 16
_TYPOGRAPHY = {"\u2212": "-", "\ufeff": "", "\x1a": ""}
# The no-break, figure and thin spaces with which locales group digits.
_GROUPED_DIGITS = re.compile(
    r"(?<![\d.])\d{1,3}[\xa0\u2007-\u200a\u202f]\d{3}(?!\d)|\d[\u2009\u202f]\d{3}(?!\d)"
)
_SURELY_DECIMAL_COMMA = re.compile(r"(?<!\d)(?:0\d*|\d{4,})?,|,(?!\d{3}(?![\deE]))")
_BOOLEANS = {"true": "1", "false": "0"}
_EXACT_IN_FLOAT64 = 2.0**53


class _Block(NamedTuple):
    numbers: Sequence[int]  # Of the lines.
    lines: list[str]


def _blocks(file: TextIO) -> Iterator[_Block]:
    file.seek(0)
    first = 1
    while text := file.read(_BLOCK_CHARACTERS) + file.readline():
        if "\0" in text:
            raise FileError(
                "expected text, an image (PGM, PPM, PNG, JPEG), .npy, .npz, .safetensors or .pb"
            )
        for old, new in _TYPOGRAPHY.items():
            text = text.replace(old, new)
        lines = text.removesuffix("\n").split("\n")
        yield _Block(range(first, first + len(lines)), lines)
        first += len(lines)


class _Reader:
    def __init__(self, layout: Layout, dtype: str, note: Callable[[str], None]) -> None:
        self._layout, self._note = layout, note
        self._needs_64_bits = dtype in ("int64", "uint64")
        self._noted: set[str] = set()
        self._marks: dict[str, str] = {}  # Where each decimal mark was first seen.
        self._first_blank: int | None = None
        self._comma_is_decimal = layout.separator == ";"

    def read(self, block: _Block) -> tuple[Array, Sequence[int]]:
        """The block's values, and the line of each row."""
        separator = self._layout.separator
        plain = self._plain(block)
        if plain is None or (values := self._parse(plain, separator)) is None:
            plain, separator = self._tidied(block), " "
            values = self._parse(plain, separator)
            assert values is not None
        if plain.lines:
            self._check_marks(plain, separator)
            self._check_range(plain, separator, values)
        self._note_gaps(plain.numbers, block)
        return values, plain.numbers

    def finish(self) -> None:
        if "," in self._marks and not self._comma_is_decimal:
            raise FileError(
                f"{self._marks[',']}, where the comma could mark decimals or thousands; use "
                "decimal points, and no thousands separators"
            )

    def _note_once(self, remark: str, *details: object) -> None:
        if remark not in self._noted:
            self._noted.add(remark)
            self._note(remark.format(*details))

    def _plain(self, block: _Block) -> _Block | None:
        """Without blank lines, labels and closing separators, unless it needs a closer look."""
        layout, (numbers, lines) = self._layout, block
        if numbers[0] <= layout.first_line:
            if layout.has_right_margin:  # It has yet to be noted.
                return None
            lines = ["" if n in layout.headings else line for n, line in zip(*block, strict=True)]
        text = "".join(lines)
        if not text.isascii() or "#" in text or layout.start > layout.has_labels:
            return None
        if "" in lines:
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line]
            lines = list(filter(None, lines))
        if layout.has_labels:
            lines = [line.partition(layout.separator)[2] for line in lines]
        if layout.has_right_margin:
            lines = [line.rstrip(layout.separator) for line in lines]
        return _Block(numbers, lines)

    def _tidied(self, block: _Block) -> _Block:
        """Only the numbers, between spaces."""
        layout, numbers, lines = self._layout, [], []
        for number, text in zip(*block, strict=True):
            if number in layout.headings or not text.strip(" \xa0\u202f"):
                continue
            if not text.strip(FILLER) or text.isspace():
                if number >= layout.first_line - 1:
                    if text == '""' and layout.start + layout.width == 1:
                        raise FileError(f"line {number}: expected a number, got an empty cell")
                    remark = "line {} was skipped, like any row whose cells are all empty"
                    self._note_once(remark, number)
                continue
            row = split(number, text, layout.separator)
            if text.lstrip().startswith("#") and layout.is_comment(row):
                if len(row.cells) == layout.start + layout.width and text.lstrip()[1:2].strip():
                    self._note_once("line {} was skipped, like any comment", number)
                continue
            if layout.separator == " " and (grouped := _GROUPED_DIGITS.search(text)):
                raise FileError(
                    f"line {number} has {grouped[0]!r}; remove the thousands separators"
                )
            numbers.append(number)
            lines.append(" ".join(self._values_of(row)))
        return _Block(numbers, lines)

    def _values_of(self, row: Row) -> list[str]:
        layout = self._layout
        end = layout.start + layout.width
        if any(row.cells[layout.has_labels : layout.start]):
            raise FileError(f"line {row.line} has a value where the lines above have empty cells")
        if len(row.cells) > end == max(end, len(trimmed(row.cells))):
            self._note_once("the empty cells after column {} were skipped", end)
        cells = row.cells[layout.start : max(end, len(trimmed(row.cells)))]
        for column, cell in enumerate(cells, start=layout.start + 1):
            if not NUMBER.fullmatch(cell):
                found = repr(cell[:40]) if cell else "an empty cell"
                advice = "; if this is a comment, put a space after the #" * (
                    column == 1 and cell.startswith("#") and not cell.isupper()
                )
                raise FileError(
                    f"line {row.line}, column {column}: expected a number, got {found}{advice}"
                )
        if len(cells) != layout.width:
            raise FileError(
                f"line {row.line} has {len(cells)} values, but other lines have {layout.width}"
            )
        return [_BOOLEANS.get(cell.lower(), cell) for cell in cells]

    def _parse(self, block: _Block, separator: str) -> Array | None:
        """None unless every line gives one whole row."""
        lines, shape = block.lines, (len(block.lines), self._layout.width)
        if not lines:
            return np.empty(shape)
        if not lines[0].strip():  # NumPy would warn if it found no row at all.
            return None
        if separator != "," and "," in (text := "\n".join(lines)):
            lines = text.replace(",", ".").split("\n")

        def parsed(dtype: type[np.generic]) -> Array:
            delimiter = None if separator == " " else separator
            return np.loadtxt(lines, dtype, None, delimiter, ndmin=2, quotechar='"')

        try:
            values = parsed(np.float64)
            if self._needs_64_bits and _EXACT_IN_FLOAT64 <= np.abs(values).max() < np.inf:
                values = parsed(np.longdouble)
        except ValueError:
            return None
        return values if values.shape == shape else None

    def _check_marks(self, block: _Block, separator: str) -> None:
        text = "\n".join(block.lines)
        for mark in ".,".replace(separator, ""):
            if mark not in self._marks and (at := text.find(mark)) >= 0:
                row = text.count("\n", 0, at)
                before = re.split(r"[^\w+-]", text[max(at - 40, 0) : at])[-1]
                after = re.split(
                    r"[^\w.,+-]" if separator != "," else r"\W", text[at + 1 : at + 40]
                )
                self._marks[mark] = f"line {block.numbers[row]} has {before + mark + after[0]!r}"
        if len(self._marks) == 2:
            raise FileError(
                f"{self._marks['.']} and {self._marks[',']}; use one decimal mark, and no other"
            )
        if separator != "," and "," in self._marks and not self._comma_is_decimal:
            self._comma_is_decimal = _SURELY_DECIMAL_COMMA.search(text) is not None

    def _check_range(self, block: _Block, separator: str, values: Array) -> None:
        is_infinite = np.isinf(values)
        if is_infinite.any() and is_infinite.sum() > "".join(block.lines).lower().count("inf"):
            for row, column in np.argwhere(is_infinite):
                line, cells = split(block.numbers[row], block.lines[row], separator)
                if "inf" not in cells[column].lower():
                    raise FileError(f"line {line}: {cells[column][:40]} is too large for any type")

    def _note_gaps(self, numbers: Sequence[int], block: _Block) -> None:
        """In a single column, a spreadsheet writes a missing value as a blank line."""
        if self._layout.width > 1:
            return
        if not self._first_blank and len(numbers) < len(block.lines):
            blanks = (number for number, line in zip(*block, strict=True) if not line.strip())
            self._first_blank = next((n for n in blanks if n > self._layout.first_line), None)
        if self._first_blank and numbers and numbers[-1] > self._first_blank:
            self._note_once("line {} was skipped, like any blank line", self._first_blank)


def read_matrix(path: Path, wanted: Input, note: Callable[[str], None]) -> Array:
    with open_input(path) as binary:
        limits.check("its size in bytes", os.fstat(binary.fileno()).st_size, limits.TEXT_FILE_BYTES)
        # A title may be in any code page. Among numbers, an unknown character is refused later.
        with io.TextIOWrapper(binary, json.detect_encoding(binary.read(4)), "replace") as file:
            lines = (line for block in _blocks(file) for line in zip(*block, strict=True))
            layout = find_layout(lines, wanted.shape[-1] if wanted.shape else 1, note)
            return _read_rows(_blocks(file), layout, wanted, note)


def _read_rows(
    blocks: Iterator[_Block], layout: Layout, wanted: Input, note: Callable[[str], None]
) -> Array:
    reader, converter = _Reader(layout, wanted.dtype, note), fitting.Converter(wanted.dtype)

    def converted(values: Array, numbers: Sequence[int]) -> Array:
        def locate(index: int) -> str:
            row, column = divmod(index, layout.width)
            return f"line {numbers[row]}, column {layout.start + column + 1}"

        return converter.convert(values, locate, from_decimal=True)

    parts, numbering = [], None
    for values, numbers in map(reader.read, blocks):
        if layout.may_number_columns and numbering is None and numbers:
            numbering, values, numbers = values[:1], values[1:], numbers[1:]
        parts.append(converted(values, numbers))
    reader.finish()
    if numbering is not None:  # Only the input's shape can say whether it is a header.
        with_it, without_it = (
            fitting.fits(shape, wanted.shape) or fitting.can_flatten(shape, wanted.shape)
            for shape in ((sum(map(len, parts)) + extra, layout.width) for extra in (1, 0))
        )
        if without_it and not with_it:
            note(f"line {layout.first_line} was skipped as a header")
        else:
            parts.insert(0, converted(numbering, [layout.first_line]))
        if without_it and with_it:
            note(f"line {layout.first_line} was read as data; remove it if it numbers the columns")
    converter.report(note)
    return np.concatenate(parts)
