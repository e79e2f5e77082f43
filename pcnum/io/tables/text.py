"""CSV files, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import IO

import numpy as np
import pandas as pd

from pcnum.circuit.limits import MAX_CATEGORIES, MAX_LINE, MAX_ROWS, MAX_TEXT, require_memory
from pcnum.io.tables.cells import Cells, Column, check_label_count, check_width, is_numbering
from pcnum.io.tables.changes import Changes
from pcnum.io.tables.columns import Columns, key, listing
from pcnum.io.tables.header import Record, Row, find_header

_HEAD, _HEAD_CELLS = 500, 2**20  # how much of a file shows its layout
_INDEX_NAMES = ("", "Unnamed: 0")
_PIECE = 2**20  # cells
_NUMERIC = re.compile(r"[\d\s.,e+-]*")


def text_cells(
    stream: IO[bytes], separator: str | None, header: int | None, columns: Columns, variables: int, changes: Changes
) -> Cells:
    """The table in UTF-8 text, without its titles, its empty rows and any repeats of its header.

    `variables` is the number that a circuit expects, or 0 for a first table.
    """
    _check_size(stream)
    text = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        separator = separator or _separator(text)
        first, width, names = _layout(text, separator, header, columns, variables, changes)
        body = _body(text, separator, first, width, names is not None, changes)
        cells = _collect(body, width, names)
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save it as CSV in UTF-8") from error
    finally:
        text.detach()
    cells = _without_spare_columns(_without_repeats(cells, changes), variables, changes)
    _check_last_row(cells, changes)
    return cells


def _layout(
    text: IO[str], separator: str, header: int | None, columns: Columns, variables: int, changes: Changes
) -> tuple[int, int, list[str] | None]:
    """The table's first line, its width, and its names if that line is a header."""
    sample = [record for record in _head(text, separator, 2 * MAX_CATEGORIES) if record.line >= (header or 0)]
    head = sample[:_HEAD]
    if not head or (header and head[0].line != header):
        raise ValueError(f"line {header} is empty, so it is no header" if header else "it is empty")
    usual = Counter(len(record.fields) for record in reversed(head)).most_common(1)[0][0]
    width = max(min(usual, variables), *(record.used for record in head if len(record.fields) == usual))
    if header is None:
        first, kind = find_header(head, width, columns)
    else:
        first, kind = head[0], Row.HEADER if header else Row.DATA
    names = [field.strip() for field in first.fields[:width]] if kind.names_columns else None
    if names and kind is Row.LIKELY_HEADER:
        shown = listing([repr(name) for name in names], 4)
        changes.add("header", None, 1, f"line {first.line} ({shown}) is taken as the header, but could be data")
    if not variables:  # refuse a column of too many values before the whole file is read
        rows = [record.fields for record in sample if record.line > first.line and record.fits(width)]
        dropped = set(map(key, columns.dropped))
        for name, fields in zip(names or map(str, range(width)), zip(*rows, strict=False), strict=False):
            if name not in _INDEX_NAMES and key(name) not in dropped:
                check_label_count(name, len(set(fields)))
    return first.line, width, names


def _body(text: IO[str], separator: str, first: int, width: int, headed: bool, changes: Changes) -> Iterator[Record]:
    """The records that hold data. The table begins on the line `first`."""
    # Spaces before a cell are kept, so that a merge of " a" with "a" is seen, unless the file needs them skipped.
    before_quote = re.compile(rf'(^|{re.escape(separator)}) +"')
    skip_spaces = separator == " " or any(' "' in line and before_quote.search(line) for line in _lines(text))
    titles: list[int] = []
    empty: list[int] = []
    blank: list[int] = []  # blank lines count as empty rows only if data follows them
    for record in _records(text, separator, skip_spaces=skip_spaces):
        if record.line < first:
            if record.used:
                titles.append(record.line)
        elif not record.used:
            (empty if record.fields else blank).append(record.line)
        elif not record.fits(width):
            count = len(record.fields) if len(record.fields) < width else record.used
            raise ValueError(f"line {record.line} has {count:,} cells, but the table has {width:,} columns")
        elif record.line > first or not headed:
            empty += blank
            blank.clear()
            yield record
    verdict = "is left out as a title" if len(titles) == 1 else f"are left out as {len(titles):,} titles"
    changes.add("title", None, len(titles), f"{_name_lines(titles)} {verdict}")
    rows = "1 empty row" if len(empty) == 1 else f"{len(empty):,} empty rows"
    changes.add("left out", None, len(empty), f"{rows} ({_name_lines(sorted(empty))})")


def _collect(records: Iterator[Record], width: int, names: list[str] | None) -> Cells:
    """Read a piece at a time, so that only each column's distinct texts are held."""
    lines: list[int] = []
    known: list[dict[str, int]] = [{} for _ in range(width)]
    pieces = [[np.zeros(0, np.uint8)] for _ in range(width)]
    while piece := list(islice(records, 1 + _PIECE // width)):
        lines += [record.line for record in piece]
        table = np.array([record.fields[:width] for record in piece], object)
        for fields, texts, found in zip(table.T, known, pieces, strict=True):
            places, values = pd.factorize(fields)
            numbers = [texts.setdefault(value, len(texts)) for value in values]
            found.append(np.array(numbers, np.min_scalar_type(len(texts)))[places])
    require_memory(8 * len(lines) * width, "reading it")
    columns = [Column(np.concatenate(found), list(texts)) for found, texts in zip(pieces, known, strict=True)]
    return Cells(names, columns, np.array(lines), in_file=True)


def _without_repeats(cells: Cells, changes: Changes) -> Cells:
    """Leave out the rows that equal the header. They are data only if each of their cells is in other rows too."""
    if not cells.names or len(cells.names) == 1 or all(name.isdigit() for name in cells.names):
        return cells
    matches = []
    for name, column in zip(cells.names, cells.columns, strict=True):
        places = [place for place, text in enumerate(column.values) if text.strip("\ufeff").strip() == name]
        if not places:
            return cells
        matches.append(np.isin(column.places, places))
    repeats = np.logical_and.reduce(matches)
    if not repeats.any() or all(match[~repeats].any() for match in matches):
        return cells
    lines = cells.rows[repeats]
    times = "once" if len(lines) == 1 else f"{len(lines):,} times"
    changes.add("left out", None, len(lines), f"the header, which is repeated {times} ({_name_lines(lines)})")
    return replace(cells, columns=[column.take(~repeats) for column in cells.columns], rows=cells.rows[~repeats])


def _without_spare_columns(cells: Cells, variables: int, changes: Changes) -> Cells:
    """Leave out the columns that have neither a name nor a value, and the index that pandas writes."""
    kept: list[int] = []
    rows = len(cells.rows)
    for place, column in enumerate(cells.columns):
        name = cells.names[place] if cells.names else ""
        if not name and not "".join(column.values).strip() and len(cells.columns) != variables:
            changes.add(
                "left out", str(place), rows, f"column {place}, counting from 0, whose {rows:,} cells are empty"
            )
        elif cells.names and not kept and name in _INDEX_NAMES and len(column.values) == rows:
            detail = f"column {place}, counting from 0, as an index: it has no name, and its {rows:,} cells all differ"
            changes.add("left out", name or str(place), rows, detail)
        else:
            kept.append(place)
    names = [cells.names[place] for place in kept] if cells.names else []
    return replace(cells, names=None if is_numbering(names) else names, columns=[cells.columns[n] for n in kept])


def _check_last_row(cells: Cells, changes: Changes) -> None:
    """Refuse a row of totals, and point out what may be a footnote."""
    if len(cells.rows) < 3 or len(cells.columns) < 2:
        return
    first, *others = (column.values[column.places[-1]].strip() for column in cells.columns)
    new = [(column.places[:-1] != column.places[-1]).all() for column in cells.columns]
    if new[0] and key(first).rstrip(":") in ("total", "totals", "grand total") and any(new[1:]):
        raise ValueError(f"{cells.where(-1)} looks like a row of totals; remove it")
    if new[0] and not any(others) and not _NUMERIC.fullmatch(first):
        changes.add("footnote", None, 1, f"{cells.where(-1)} holds only {first!r}, and is read as data")


def _name_lines(lines: Sequence[int]) -> str:
    return ("line " if len(lines) == 1 else "lines ") + listing([str(line) for line in lines], 5)


def _separator(text: IO[str]) -> str:
    """The one that gives the most lines an equal number of cells. A space is tried only if no other fits."""
    scores: dict[str, tuple[int, bool]] = {}
    for separator in ("\t", ";", "|", ",", " "):
        if separator == " " and scores:
            break
        head = _head(text, separator, 50, strict=False)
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


def _head(text: IO[str], separator: str, count: int, *, strict: bool = True) -> list[Record]:
    """The first `count` records that are not empty, or fewer if they are wide."""
    head, cells = [], 0
    for record in _records(text, separator, strict=strict):
        if record.used:
            head.append(record)
            cells += len(record.fields)
        if len(head) == count or cells > _HEAD_CELLS:
            break
    return head


def _records(text: IO[str], separator: str, *, strict: bool = True, skip_spaces: bool = True) -> Iterator[Record]:
    """Python's reader tells each record's line, and a short record from one with empty cells. pandas's does neither."""
    reader, line = csv.reader(_lines(text), delimiter=separator, skipinitialspace=skip_spaces, strict=strict), 1
    try:
        for fields in reader:
            if strict:
                check_width(len(fields))
            yield Record(line, fields)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {line} is not valid CSV ({error}); look for a stray quote") from error


def _lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    if text.read(2) != "# ":  # numpy.savetxt's mark on a header
        text.seek(0)
    while line := text.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise ValueError(f"it has a line of more than {MAX_LINE:,} characters, which is the limit")
        yield line


def _check_size(stream: IO[bytes]) -> None:
    size = lines = 0
    while chunk := stream.read(1 << 20):
        size, lines = size + len(chunk), lines + (chunk.count(b"\n") or chunk.count(b"\r"))
        if b"\0" in chunk:
            raise ValueError("it is not UTF-8 text, nor NPY, NPZ or IDX; save it as CSV in UTF-8")
        if size > MAX_TEXT or lines > MAX_ROWS:
            raise ValueError(f"it passes the limit for CSV: {MAX_TEXT >> 20} MiB decompressed, or {MAX_ROWS:,} lines")
