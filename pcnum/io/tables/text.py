"""CSV files, as people and spreadsheets save them."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from pcnum.circuit.limits import MAX_COLUMNS, MAX_LINE, MAX_ROWS, MAX_TEXT, require_memory
from pcnum.io.tables.changes import Changes, counted, listing, quoted
from pcnum.io.tables.columns import Columns, key
from pcnum.io.tables.header import Record, Row, find_header
from pcnum.io.tables.matching import is_numbering

_HEAD, _HEAD_CELLS = 500, 2**20  # so many records, or cells, show a file's layout
_INDEX_NAMES = ("", "Unnamed: 0")
_NUMERIC = re.compile(r"[\d\s.,e+-]*")


class Layout(NamedTuple):
    """What is known of a file before it is read. `variables` is 0 for a first table."""

    separator: str | None
    header: int | None
    columns: Columns
    variables: int


def read_csv(stream: IO[bytes], layout: Layout, changes: Changes) -> pd.DataFrame:
    """The table's cells as text, indexed by line, without its titles, its empty rows and any repeats of its header."""
    lines = _lines(stream)
    separator = layout.separator or _separator(lines)
    first, width, headed = _first_row(_head(lines, separator), layout, changes)
    cells = _cells(lines, separator, first, width, changes)
    names = [""] * width
    if headed:
        names = [name.strip() for name in cells.iloc[0]]
        cells = _without_repeats(cells.iloc[1:], cells.iloc[0], changes)
    kept = _used_columns(cells, names, layout.variables, changes)
    cells = cells.iloc[:, kept].set_axis([names[place] for place in kept] if headed else range(len(kept)), axis=1)
    _check_last_row(cells, changes)
    return cells


def _lines(stream: IO[bytes]) -> list[str]:
    size = count = 0
    while chunk := stream.read(1 << 20):
        size, count = size + len(chunk), count + (chunk.count(b"\n") or chunk.count(b"\r"))
        if b"\0" in chunk:
            raise ValueError("it is not UTF-8 text, nor NPY, NPZ or IDX; save it as CSV in UTF-8")
        if size > MAX_TEXT or count > MAX_ROWS:
            raise ValueError(f"it passes the limit for CSV: {MAX_TEXT >> 20} MiB decompressed, or {MAX_ROWS:,} lines")
    require_memory(16 * size, "reading it")
    stream.seek(0)
    try:
        with io.TextIOWrapper(stream, "utf-8") as text:
            lines = [line.removeprefix("\ufeff") for line in text] or [""]  # joined files have a mark each
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save it as CSV in UTF-8") from error
    if max(map(len, lines)) > MAX_LINE:
        raise ValueError(f"it has a line of more than {MAX_LINE:,} characters, which is the limit")
    lines[0] = lines[0].removeprefix("# ")  # numpy.savetxt's mark on a header
    return lines


def _records(lines: list[str], separator: str, *, strict: bool = True, skip_spaces: bool = True) -> Iterator[Record]:
    """Python's reader tells each record's line, and a short record from one with empty cells. pandas's does neither."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=strict), 1
    try:
        for fields in reader:
            yield Record(line, fields)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {line} is not valid CSV ({error}); look for a stray quote") from error


def _separator(lines: list[str]) -> str:
    """The one that gives the most lines an equal number of cells. A space is tried only if no other fits."""
    scores: dict[str, tuple[int, bool]] = {}
    for separator in ("\t", ";", "|", ",", " "):
        if separator == " " and scores:
            break
        head = list(islice(_head(lines, separator, strict=False), 50))
        widths = Counter(len(record.fields) for record in head if len(record.fields) > 1)
        if not widths:
            continue
        width, count = widths.most_common(1)[0]
        table = [record for record in head if len(record.fields) == width]
        numeric = all(map(_NUMERIC.fullmatch, table[-1].fields))
        below = sum(record.line >= table[0].line for record in head)
        if 2 * count > below and (separator != " " or numeric or count == len(head)):
            scores[separator] = count, numeric
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise ValueError(f"its separator could be {best[0]!r} or {best[1]!r}; say which (separator=, or --separator)")
    return best[0] if best else ","


def _head(lines: list[str], separator: str, *, strict: bool = True) -> Iterator[Record]:
    return (record for record in _records(lines, separator, strict=strict) if record.used)


def _first_row(records: Iterator[Record], layout: Layout, changes: Changes) -> tuple[int, int, bool]:
    """The table's first line, its width, and whether that line is a header."""
    head = list(islice((record for record in records if record.line >= (layout.header or 0)), _HEAD))
    if not head or (layout.header and head[0].line != layout.header):
        raise ValueError(f"line {layout.header} is empty, so it is no header" if layout.header else "it is empty")
    usual = mode(len(record.fields) for record in reversed(head))
    width = max(min(usual, layout.variables), *(record.used for record in head if len(record.fields) == usual))
    if width > MAX_COLUMNS:
        raise ValueError(f"it has {width:,} columns, and the limit for a table is {MAX_COLUMNS:,}")
    if layout.header is not None:
        return head[0].line, width, layout.header > 0
    first, kind = find_header(head[: _HEAD_CELLS // width], width, layout.columns)
    cells = [field.strip() for field in first.fields[:width]]
    where = f"line {first.line} ({quoted(cells, 4)})"
    if kind is Row.LIKELY_HEADER:
        changes.add("header", None, 1, f"{where} is taken as the header, but could be data")
    if kind is Row.DATA and width > 1 and is_numbering(cells):
        below = [record.fields[width - 1].strip() for record in head if record.line > first.line and record.fits(width)]
        if below and cells[-1] not in below:
            changes.add("header", None, 1, f"{where} is taken as data, but could be a header")
    return first.line, width, kind.names_columns


def _cells(lines: list[str], separator: str, first: int, width: int, changes: Changes) -> pd.DataFrame:
    """The rows from the line `first` on that are not empty."""
    # Spaces before a cell are kept, so that a merge of " a" with "a" is seen, unless the file needs them skipped.
    before_quote = re.compile(rf'(^|{re.escape(separator)}) +"')
    skip_spaces = separator == " " or any(' "' in line and before_quote.search(line) for line in lines)
    titles, empty, numbers = [], [], []
    cells: list[str] = []
    for record in _records(lines, separator, skip_spaces=skip_spaces):
        if record.line < first:
            if record.used:
                titles.append(record.line)
        elif not record.used:
            empty.append(record)
        elif record.fits(width):
            numbers.append(record.line)
            cells += map(sys.intern, record.fields[:width])  # so that equal cells share their memory
        else:
            count = len(record.fields) if len(record.fields) < width else record.used
            raise ValueError(f"line {record.line} has {counted(count, 'cell')}, but the table has {width:,} columns")
    verdict = "is left out as a title" if len(titles) == 1 else f"are left out as {len(titles):,} titles"
    changes.add("title", None, len(titles), f"{_name_lines(titles)} {verdict}")
    gaps = [record.line for record in empty if record.fields or record.line < numbers[-1]]  # not blank lines at the end
    changes.add("left out", None, len(gaps), f"{counted(len(gaps), 'empty row')} ({_name_lines(gaps)})")
    table = np.array(cells, object).reshape(-1, width)
    return pd.DataFrame(table, pd.Index(numbers, name="line"), dtype=object, copy=False)


def _without_repeats(cells: pd.DataFrame, header: pd.Series, changes: Changes) -> pd.DataFrame:
    """Leave out the rows that equal the header. They are data only if each of their cells is in other rows too."""
    if len(header) == 1 or header.str.strip().str.isdigit().all():
        return cells
    matches = cells.to_numpy() == header.to_numpy()
    repeats = matches.all(1)
    if not repeats.any() or matches[~repeats].any(0).all():
        return cells
    lines = cells.index[repeats].tolist()
    times = "once" if len(lines) == 1 else f"{len(lines):,} times"
    changes.add("left out", None, len(lines), f"the header, which is repeated {times} ({_name_lines(lines)})")
    return cells[~repeats]


def _used_columns(cells: pd.DataFrame, names: list[str], variables: int, changes: Changes) -> list[int]:
    """All but the columns that have neither a name nor a value, and the index that pandas writes."""
    kept: list[int] = []
    rows, headed = len(cells), any(names)
    for place, (name, column) in enumerate(zip(names, cells.to_numpy().T, strict=True)):
        if not name and not any(map(str.strip, column)) and len(names) != variables:
            detail = f"column {place}, counting from 0, whose {rows:,} cells are empty"
            changes.add("left out", str(place), rows, detail)
        elif headed and not kept and name in _INDEX_NAMES and len(set(column)) == rows:
            detail = f"column {place}, counting from 0, as an index: it has no name, and its {rows:,} cells all differ"
            changes.add("left out", name or str(place), rows, detail)
        else:
            kept.append(place)
    return kept


def _check_last_row(cells: pd.DataFrame, changes: Changes) -> None:
    """Refuse a row of totals, and point out what may be a footnote."""
    if len(cells) < 3 or cells.shape[1] < 2:
        return
    above, last = cells.to_numpy()[:-1], cells.to_numpy()[-1]
    first, line = last[0].strip(), cells.index[-1]
    if last[0] in above[:, 0]:
        return
    if key(first).rstrip(":") in ("total", "totals", "grand total") and (above != last).all(0)[1:].any():
        raise ValueError(f"line {line} looks like a row of totals; remove it")
    if not "".join(last[1:]).strip() and not _NUMERIC.fullmatch(first):
        changes.add("footnote", None, 1, f"line {line} holds only {first!r}, and is read as data")


def _name_lines(lines: Sequence[int]) -> str:
    return ("line " if len(lines) == 1 else "lines ") + listing([str(line) for line in lines], 5)
