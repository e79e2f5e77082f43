"""Where the table in a CSV file begins, and whether its first row names the columns."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from pcnum.io.tables.cells import Cell, Marks, parse
from pcnum.io.tables.changes import HEADER_ADVICE
from pcnum.io.tables.columns import Columns, key

_MOST_TITLES, _FEW = 20, 10  # lines
_LONG_RUN, _UNLIKELY = 8, 0.01  # of a first row that counts, as 0, 1, 2 does: its length, and its chance as data
_MANY_NAMES, _NO_CHANCE = 5, 1e-6  # of a first row of new text above text: its length, and its chance as data


class Row(Enum):
    """What the first row of a table is."""

    DATA = auto()
    UNCLEAR = auto()
    LIKELY_HEADER = auto()
    HEADER = auto()

    @property
    def names_columns(self) -> bool:
        return self in (Row.LIKELY_HEADER, Row.HEADER)


class Record(NamedTuple):
    """The cells of one row of a CSV file, and the line on which it begins."""

    line: int
    fields: list[str]

    @property
    def used(self) -> int:
        """The number of its fields, less the empty ones at its end."""
        count = len(self.fields)
        while count and not self.fields[count - 1].strip():
            count -= 1
        return count

    def fits(self, width: int) -> bool:
        return self.used <= width <= len(self.fields)


class _Top(NamedTuple):
    """A cell of a first row, and the counts of the values below it."""

    cell: Cell
    below: Counter[Cell]

    @property
    def is_new(self) -> bool:
        return self.cell not in self.below


def find_header(head: Sequence[Record], width: int, columns: Columns) -> tuple[Record, Row]:
    """The table's first record, and what it is. `head` holds the file's first records that are not empty."""
    marks = Marks(columns.missing, columns.match_case)

    @cache
    def read(text: str) -> Cell:
        cell = parse(text)
        if cell in marks:
            return None
        return key(cell) if isinstance(cell, str) else cell

    records = [record for record in head if record.fits(width)]
    rows = [[read(text) for text in record.fields[:width]] for record in records]
    names = set(map(key, columns.names or ()))
    labels = {read(label) for column in columns.labels or () for label in column} | {None}
    for record, row in zip(records[:_MOST_TITLES], rows, strict=False):
        if 2 * len(names & set(map(key, record.fields))) > len(names) > 0:
            return record, Row.LIKELY_HEADER if labels.issuperset(row) else Row.HEADER

    for place in _candidates(records, rows, width):
        has_text = any(isinstance(cell, str) for cell in rows[place])
        if labels.issuperset(rows[place]) and (names or has_text):
            continue
        verdict, line = _judge(rows[place:]), records[place].line
        if verdict is Row.UNCLEAR:
            raise ValueError(f"line {line} could be a header or data; {HEADER_ADVICE}")
        if verdict.names_columns and width > 1 and _begins_with_header(rows[place + 1 :]):
            second = records[place + 1].line
            raise ValueError(f"lines {line} and {second} both look like a header; remove one, or {HEADER_ADVICE}")
        if verdict.names_columns:
            return records[place], verdict

    for record in head[:_MOST_TITLES]:  # there is no header, and a title is one cell of text that no other row holds
        first, *others = (read(text) for text in record.fields if text.strip())
        recurs = any(first in row for other, row in zip(records, rows, strict=True) if other is not record)
        if others or not isinstance(first, str) or first in labels or recurs or width == 1:
            return record, Row.DATA
    raise ValueError(f"no table begins in its first {_MOST_TITLES} lines; {HEADER_ADVICE}")


def _candidates(records: list[Record], rows: list[list[Cell]], width: int) -> list[int]:
    """Where a header may be, among the titles and the row after them: the fullest row, or the first that is half full.

    A spreadsheet pads a title with empty cells. A header may lack a name or two, and lacks one above an index.
    """
    filled = []
    for place, record in enumerate(records[: _MOST_TITLES + 1]):
        filled.append(1 + sum(bool(text.strip()) for text in record.fields[1:]))
        if not _is_title(rows[place], rows[place + 1 :]):
            break
    half_full = [place for place, count in enumerate(filled) if count > width // 2]
    return [filled.index(max(filled)), half_full[0]] if half_full else []


def _begins_with_header(rows: list[list[Cell]]) -> bool:
    """True if there are many rows, and the first looks like a header while the second does not."""
    if len(rows) <= _MOST_TITLES or rows[0] in rows[1:]:
        return False
    return _judge(rows).names_columns and not _judge(rows[1:]).names_columns


def _is_title(row: list[Cell], below: list[list[Cell]]) -> bool:
    """True if it begins with text that its column does not hold again."""
    place = next((place for place, cell in enumerate(row) if cell is not None), 0)
    return isinstance(row[place], str) and all(other[place] != row[place] for other in below)


def _judge(rows: list[list[Cell]]) -> Row:
    """Judge the first of the rows. A header's cells do not recur in their columns, or else they count."""
    first, body = rows[0], [row for row in rows[1:] if row != rows[0]]
    tops = [
        _Top(cell, Counter(row[place] for row in body if row[place] is not None))
        for place, cell in enumerate(first)
        if cell is not None
    ]
    new = [top for top in tops if top.is_new]
    texts = [top for top in tops if isinstance(top.cell, str)]
    numbers = [top for top in tops if not isinstance(top.cell, str)]
    many_rows = len(body) > _MOST_TITLES

    if len(texts) < 2 and _counts_up([top.cell for top in numbers]):
        strange = any(top.is_new for top in texts) or (many_rows and numbers[-1].is_new)
        if len(numbers) >= _LONG_RUN or (len(numbers) > 2 and numbers[0].cell in (0, 1) and strange):
            return Row.HEADER if many_rows and len(new) >= max(4, len(tops) / 2) else Row.LIKELY_HEADER
        if len(body) >= _FEW and math.prod(top.below[top.cell] / len(body) for top in numbers) < _UNLIKELY:
            return Row.UNCLEAR
    if not texts:  # new numbers, such as years, may name columns that hold few values
        all_new = len({top.cell for top in new}) == len(tops) > 2
        return Row.UNCLEAR if all_new and max(len(top.below) for top in tops) < len(body) / _FEW else Row.DATA
    if len(new) <= len(tops) / 3:
        return Row.DATA

    all_names = len(new) == len(texts) == len(tops)
    for top in texts:
        if top.below and not any(isinstance(cell, str) for cell in top.below):  # text above numbers
            return Row.HEADER if all_names else Row.LIKELY_HEADER
    if len(new) < 2 * len(tops) / 3 or first in rows[1:]:
        return Row.UNCLEAR
    # Good and Turing's estimate: a new value is as likely as the values that have occurred once.
    chance = math.prod((list(top.below.values()).count(1) + 1) / (top.below.total() + 1) for top in new)
    return Row.HEADER if all_names and len(tops) >= _MANY_NAMES and chance < _NO_CHANCE else Row.LIKELY_HEADER


def _counts_up(cells: list[Cell]) -> bool:
    return len(cells) > 1 and isinstance(cells[0], int) and cells == list(range(cells[0], cells[0] + len(cells)))
