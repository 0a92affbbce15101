"""Where the numbers stand in a text file: its separator, headings, row labels and margins."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ferrule.errors import FileError

NUMBER = re.compile(
    r"[+-]?(?:(?:\d++(?:[.,]\d*+)?|[.,]\d++)(?:e[+-]?\d++)?|inf|infinity|nan)|true|false",
    re.IGNORECASE | re.ASCII,
)
FILLER = ' \t,;|"\xa0\u202f'  # All that a spreadsheet writes for an empty row.
_DECLARATION = re.compile(r'"?sep=([^\w"])"?[,;\t ]*', re.IGNORECASE)  # Excel's.
_FAULTY_VALUE = re.compile(
    r"[+-]?[.,]?\d\S*|n[/.]?a\.?|<na>|#.*|err:\d+|null|none|[-\u2013\u2014]+|\?"
    r"|[+-]?[\u221e\xbc-\xbe]|(?-i:NaT|[Ol][.,]\d+)",  # Infinity, fractions; O or l for a digit.
    re.IGNORECASE,
)
# $5, R$ 5, (5), <5, 5 % or "about 5". Any other word before a number makes a name, as in "PM 2.5".
_DECORATED_VALUE = re.compile(
    r"(?:(?:[^\w\s]{1,3}|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY) ?"
    r"|(?i:about|around|approx(?:imately)?|roughly|nearly|almost|circa|ca|etwa|environ"
    r"|(?:less|more) than|at (?:least|most)|up to)(?:\.? |\.)[+-]?)?\d[\d\W]*"
)
# Spreadsheets' errors, in any language. Few but the words for #N/A lack a closing mark.
_ERROR_CELL = re.compile(
    r"#(?:\S+[!?]|\w/\w{1,3}|NV|YOK|BRAK|HIÁNYZIK|NEDOSTUPNÝ|NENÍ_K_DISPOZICI|GETTING_DATA|ERROR|Error)"
)
_IN_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?: \d{3})+(?:[.,]\d+)?|(?:,\d{3})+(?:\.\d+)?)")
_DECIMAL_COMMA = re.compile(r"[+-]?(?:0|[1-9]\d*),\d+")
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1000, 1 << 16


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True, slots=True)
class Layout:
    separator: str  # A space stands for any run of white space.
    first_line: int  # Of the first row of numbers.
    headings: frozenset[int]  # The lines above it that are known to hold no data.
    has_labels: bool  # Whether the first column names the rows.
    start: int  # The first column of numbers.
    width: int
    has_right_margin: bool
    may_number_columns: bool  # Whether the first row is 0, 1, 2, ... with no header above it.

    def is_comment(self, row: Row) -> bool:
        """Whether a row that starts with # is a comment, rather than data with an error in it."""
        first, *others = trimmed(row.cells)
        if first == "#" or first[1].isspace():
            return True
        if _ERROR_CELL.fullmatch(first) and first.isupper():
            return False
        if 1 + len(others) != self.start + self.width:
            return True
        if others and set("".join(row.cells)) == {"#"} and self.separator != " ":
            return False  # Numbers too wide for their cells.
        if self.has_labels and row.line > max(self.headings):
            return not any(NUMBER.fullmatch(cell) or cell[:1] == "#" for cell in others)
        if not others or NUMBER.fullmatch(first[1:]):  # A word, or a row that was commented out.
            return not _ERROR_CELL.fullmatch(first)
        is_among_data = row.line > self.first_line or first == first.upper()
        return not (is_among_data and any(map(NUMBER.fullmatch, others)))


def split(line: int, text: str, separator: str) -> Row:
    tidy = " ".join(text.split()) if separator == " " else text
    try:
        cells = next(csv.reader([tidy], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise FileError(f"line {line}: {error}") from None
    return Row(line, list(map(str.strip, cells)))


def trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _separator(text: str) -> str:
    bare = re.sub(r'"[^"]*"', "0", text).strip()
    for separator in ";|":
        if separator in bare:
            return separator
    # In "1,5 2,5" the commas are decimal, and in "1, 5, 2" they are not.
    if "," in bare and (not re.search(r"\s", bare) or re.search(r",\s|\s,", bare)):
        return ","
    return "\t" if "\t" in bare else " "


def _sample(lines: Iterable[tuple[int, str]]) -> dict[int, str]:
    """The first lines that hold anything, without those that may be comments."""
    sample, size = {}, 0
    for line, text in lines:
        if text.strip(FILLER) and text.strip() and not text.lstrip().startswith("#"):
            sample[line] = text
            size += len(text)
            # However long the lines are, it must reach past the headings.
            is_enough = size > _SAMPLE_CHARACTERS and len(sample) > 3 and _has_no_words(text)
            if is_enough or len(sample) == _SAMPLE_ROWS:
                break
    return sample


def _has_no_words(text: str) -> bool:
    return not re.search(r"[^\W\deE]", text)


def _is_heading(row: Row, width: int) -> bool:
    """Whether a row is a title or a header. A row of data with a mistake in it is neither."""
    cells = [cell for cell in row.cells if cell]
    if not cells or NUMBER.fullmatch(cells[0]) or _FAULTY_VALUE.fullmatch(cells[0]):
        return False
    if width == 1 and _DECORATED_VALUE.fullmatch(" ".join(cells)):
        return False
    if width not in (len(cells), len(trimmed(row.cells))):
        return True
    return not any(map(NUMBER.fullmatch, cells)) and not _DECORATED_VALUE.fullmatch(cells[0])


def _counts(cells: Iterable[str], start: int = 0) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _refuse_empty_columns(header: list[str], rows: list[Row]) -> None:
    names = [column for column, name in enumerate(header) if name]
    for column in names if len(names) > 1 else ():
        if all(row.cells[column : column + 1] == [""] for row in rows):
            raise FileError(
                f"the column {header[column][:40]!r} is empty in every row; fill it in or remove it"
            )


def _doubt_split(lines: dict[int, str], has_one_name: bool, note: Callable[[str], None]) -> None:
    """For a file in which each line could also be a single number, such as 1 234 or 1,05."""
    in_thousands = all(map(_IN_THOUSANDS.fullmatch, lines.values()))
    if not in_thousands and not all(map(_DECIMAL_COMMA.fullmatch, lines.values())):
        return
    advice = "use decimal points and no thousands separators, or put ; between values"
    for line, text in lines.items():
        if re.search(r"[ ,]0\d", text):  # Nobody pads only some columns with zeros.
            raise FileError(f"line {line} has {text[:40]!r}, which could be one value; {advice}")
    if in_thousands or has_one_name:
        line, text = next(iter(lines.items()))
        note(f"line {line}, {text[:40]!r}, was read as several values. If it is one, {advice}")


def find_layout(
    lines: Iterable[tuple[int, str]], wanted_width: object, note: Callable[[str], None]
) -> Layout:
    """From the first lines. The reader then holds every row to it."""
    sample, headings = _sample(lines), set()
    declared = _DECLARATION.fullmatch(next(iter(sample.values()), ""))
    if declared:
        headings.add(min(sample))
        del sample[min(sample)]
    if not sample:
        raise FileError("it holds no numbers")
    voters = list(filter(_has_no_words, sample.values())) or [sample[max(sample)]]
    separator = declared[1] if declared else Counter(map(_separator, voters)).most_common(1)[0][0]
    rows = [split(line, text, separator) for line, text in sample.items()]

    width = sum(map(bool, rows[-1].cells))
    first = next((i for i, row in enumerate(rows) if not _is_heading(row, width)), len(rows) - 1)
    header = trimmed(rows[first - 1].cells) if first else []
    _refuse_empty_columns(header, rows[first:])
    # pandas numbers the columns in a first row, and the rows in a column that has no name.
    top = trimmed(rows[first].cells)
    is_full = len(top) == width > 1 and first + 1 < len(rows)
    if is_full and not top[0] and _counts(top[1:]) and rows[-1].cells[0]:
        header, first = top, first + 1
    for row in rows[:first]:
        headings.add(row.line)
        note(f"line {row.line} was skipped as a title or a header")
    rows = rows[first:]

    has_labels = len(header) == width > 1 and not header[0] and all(row.cells[0] for row in rows)
    if has_labels:
        note("the first column was skipped as the rows' labels")
    numbers_rows = any(_counts((row.cells[0] for row in rows), start) for start in (0, 1))
    if numbers_rows and 0 < len(header) == width - 1 and len(rows) > 1:  # As R writes a table.
        note("the first column has no name, but was read as data; remove it if it numbers rows")
    start = min(
        next((i for i, cell in enumerate(row.cells) if cell and i >= has_labels), has_labels)
        for row in rows
    )
    if start > has_labels:
        note(f"the empty cells before column {start + 1} were skipped")
    end = max(len(trimmed(row.cells)) for row in rows)
    width = Counter(min(len(row.cells), end) for row in rows).most_common(1)[0][0] - start
    if width > 1 and width != wanted_width and not declared and len(header) != width:
        _doubt_split({row.line: sample[row.line].strip() for row in rows}, len(header) == 1, note)
    return Layout(
        separator,
        rows[0].line,
        frozenset(headings),
        has_labels,
        start,
        max(width, 1),
        has_right_margin=any(len(row.cells) > end for row in rows),
        may_number_columns=is_full and not header and _counts(top),
    )
