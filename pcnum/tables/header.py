"""Where the table in a CSV file begins, and whether its first row names the columns."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from pcnum.tables.cells import Cell, key, numbered, parse

_MOST_TITLES = 20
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


def find_header(
    head: Sequence[Record], width: int, missing: Collection[str], names: Sequence[str] | None
) -> tuple[Record, bool]:
    """The table's first record, and whether it is a header. `head` has no empty record, and `names` are expected."""
    wanted = set(map(key, names or ()))
    for record in head[:_MOST_TITLES]:
        if record.fits(width) and 2 * len(wanted & set(map(key, record.fields))) > len(wanted) > 0:
            return record, True
    read = cache(lambda text: key(cell) if isinstance(cell := parse(text, missing), str) else cell)
    records = [record for record in head if record.fits(width)]
    rows = [[read(text) for text in record.fields[:width]] for record in records]
    filled = [sum(bool(text.strip()) for text in record.fields) for record in records[:_MOST_TITLES]]
    most = max(filled)
    # A spreadsheet pads a title with empty cells, and a header may lack a name or two.
    for place in dict.fromkeys(next(n for n, c in enumerate(filled) if c >= least) for least in (most, most // 2 + 1)):
        verdict = _is_header(rows[place:])
        if verdict is None and place == 0:
            raise ValueError(f"line {records[place].line} could be a header or data; {_ADVICE}")
        if verdict:
            below = rows[place + 1 :]
            if len(below) > _MOST_TITLES and _is_header(below) and not _is_header(below[1:]) and width > 1:
                lines = f"{records[place].line} and {records[place + 1].line}"
                raise ValueError(f"lines {lines} both look like a header; remove one, or {_ADVICE}")
            return records[place], True
    for record in head[:_MOST_TITLES]:
        first, *others = (read(text) for text in record.fields if text.strip())
        recurs = sum(first in row for row in rows) > record.fits(width)
        if others or not isinstance(first, str) or recurs or width == 1:
            return record, False
    raise ValueError(f"no table begins in its first {_MOST_TITLES} lines; {_ADVICE}")


def _is_header(rows: list[list[Cell]]) -> bool | None:
    """A header's cells do not recur in their columns. None if that leaves it open."""
    first, body = rows[0], [row for row in rows[1:] if row != rows[0]]
    columns = [set(column) - {None} for column in zip(*body, strict=True)] or [set() for _ in first]
    cells = [(cell, column) for cell, column in zip(first, columns, strict=True) if cell is not None]
    new = [(cell, column) for cell, column in cells if cell not in column]
    if not any(isinstance(cell, str) for cell, _ in cells):
        counting = numbered([cell for cell, _ in cells]) or first == list(range(1, len(first) + 1))
        if counting and (len(cells) >= 8 or (len(cells) > 2 and len(body) > _MOST_TITLES and cells[-1] in new)):
            return True
        lone = len({cell for cell, _ in new}) == len(cells) > 2 and max(map(len, columns)) < len(body) / 10
        return None if lone else False
    if 3 * len(new) <= len(cells):
        return False
    if any(isinstance(cell, str) and column and not any(isinstance(c, str) for c in column) for cell, column in new):
        return True
    return True if 3 * len(new) >= 2 * len(cells) and len(body) == len(rows) - 1 else None
