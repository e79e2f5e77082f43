"""Where the table in a CSV file begins, and whether its first row names the columns."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from pcnum.model.columns import Columns
from pcnum.tables.cells import Cell, key, missing_keys, parse, warn

_MOST_TITLES, _FEW = 20, 10  # lines
_LONG_RUN, _UNLIKELY = 8, 0.01  # of a first row that counts, as 0, 1, 2 does: its length, and its chance as data
_ADVICE = "give the header's line, or 0 if there is none (header=, or --header)"


class Record(NamedTuple):
    line: int
    fields: list[str]

    @property
    def used(self) -> int:
        """The number of its fields, less the empty ones at its end."""
        return next((count for count in range(len(self.fields), 0, -1) if self.fields[count - 1].strip()), 0)

    def fits(self, width: int) -> bool:
        return self.used <= width <= len(self.fields)


def find_header(head: Sequence[Record], width: int, columns: Columns) -> tuple[Record, bool]:
    """The table's first record, and whether it is a header. `head` has no empty record."""
    wanted, missing = set(map(key, columns.names or ())), missing_keys(columns)
    records = [record for record in head if record.fits(width)]
    for record in records[:_MOST_TITLES]:
        if 2 * len(wanted & set(map(key, record.fields))) > len(wanted) > 0:
            return record, True
    read = cache(lambda text: key(cell) if isinstance(cell := parse(text, missing), str) else cell)
    rows = [[read(text) for text in record.fields[:width]] for record in records]
    labels = {read(label) for column in columns.labels or () for label in column} | {None}
    titles = next((n for n, row in enumerate(rows[:_MOST_TITLES]) if not _is_title(row, rows[n + 1 :])), _MOST_TITLES)
    # A spreadsheet pads a title with empty cells. A header may lack a name or two, and lacks one above an index.
    filled = [1 + sum(bool(text.strip()) for text in record.fields[1:]) for record in records[: titles + 1]]
    for least in (max(filled), width // 2 + 1):
        place = next((place for place, count in enumerate(filled) if count >= least), 0)
        verdict = False if wanted and labels.issuperset(rows[place]) else _is_header(rows[place:])
        if verdict is None and filled[place] > width // 2:
            raise ValueError(f"line {records[place].line} could be a header or data; {_ADVICE}")
        if verdict and filled[place] > width // 2:
            below = rows[place + 1 :]
            lone = len(below) > _MOST_TITLES and width > 1 and below[0] not in below[1:]
            if lone and _is_header(below) and not _is_header(below[1:]):
                lines = f"{records[place].line} and {records[place + 1].line}"
                raise ValueError(f"lines {lines} both look like a header; remove one, or {_ADVICE}")
            return records[place], True
    for record in head[:_MOST_TITLES]:
        first, *others = (read(text) for text in record.fields if text.strip())
        recurs = sum(first in row for row in rows) > record.fits(width)
        if others or not isinstance(first, str) or first in labels or recurs or width == 1:
            return record, False
        warn(f"line {record.line} is left out as a title, above a table without a header; if it is none, {_ADVICE}")
    raise ValueError(f"no table begins in its first {_MOST_TITLES} lines; {_ADVICE}")


def _is_title(row: list[Cell], below: list[list[Cell]]) -> bool:
    """True if it begins with text that its column does not hold again."""
    place = next((place for place, cell in enumerate(row) if cell is not None), 0)
    return isinstance(row[place], str) and all(other[place] != row[place] for other in below)


def _is_header(rows: list[list[Cell]]) -> bool | None:
    """A header's cells do not recur in their columns, or else they count. None if that leaves it open."""
    first, body = rows[0], [row for row in rows[1:] if row != rows[0]]
    columns = [Counter(c for c in column if c is not None) for column in zip(*body, strict=True)]
    cells = [pair for pair in zip(first, columns or [Counter() for _ in first], strict=True) if pair[0] is not None]
    new = [(cell, column) for cell, column in cells if cell not in column]
    texts, numbers = ([pair for pair in cells if isinstance(pair[0], str) == kind] for kind in (True, False))
    run = [cell for cell, _ in numbers]
    if len(run) > 1 and len(texts) < 2 and isinstance(run[0], int) and run == list(range(run[0], run[0] + len(run))):
        strange = any(pair in new for pair in texts) or (len(body) > _MOST_TITLES and numbers[-1] in new)
        if len(run) >= _LONG_RUN or (len(run) > 2 and run[0] in (0, 1) and strange):
            return True
        if len(body) >= _FEW and math.prod(column[cell] / len(body) for cell, column in numbers) < _UNLIKELY:
            return None
    if not texts:
        lone = len({cell for cell, _ in new}) == len(cells) > 2 and max(len(c) for _, c in cells) < len(body) / _FEW
        return None if lone else False
    if 3 * len(new) <= len(cells):
        return False
    if any(isinstance(cell, str) and column and not any(isinstance(c, str) for c in column) for cell, column in new):
        return True
    return True if 3 * len(new) >= 2 * len(cells) and len(body) == len(rows) - 1 else None
