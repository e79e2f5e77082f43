"""CSV files, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO

import numpy as np
import pandas as pd

from pcnum.limits import MAX_CATEGORIES, MAX_LINE, MAX_ROWS, MAX_TEXT, require_memory
from pcnum.model.columns import Columns
from pcnum.tables.cells import Cells, Column, check_labels, check_width, key, numbered, warn
from pcnum.tables.header import Record, find_header

_HEAD, _HEAD_CELLS = 500, 2**20  # how much of a file shows its layout
_INDEX = ("", "Unnamed: 0")
_PIECE = 2**22  # cells
_NUMERIC = re.compile(r"[\d\s.,e+-]*")


def text_cells(stream: IO[bytes], separator: str | None, header: int | None, columns: Columns, variables: int) -> Cells:
    """The table in UTF-8 text, without its title, its empty rows and any repeats of its header.

    `variables` is the number that a circuit expects, or 0 for a first table.
    """
    _check_size(stream)
    separator = separator or _separator(stream)
    sample = [record for record in _head(stream, separator, 2 * MAX_CATEGORIES) if record.line >= (header or 0)]
    if not (head := sample[:_HEAD]) or (header and head[0].line != header):
        raise ValueError(f"line {header} is empty, so it is no header" if header else "it is empty")
    usual = Counter(len(record.fields) for record in reversed(head)).most_common(1)[0][0]
    width = max(min(usual, variables), *(record.used for record in head if len(record.fields) == usual))
    first, headed = find_header(head, width, columns) if header is None else (head[0], header > 0)
    names = [text.strip() for text in first.fields[:width]] if headed else None
    below = (record.fields for record in sample if record.line >= first.line + headed and record.fits(width))
    for name, texts in zip(names or map(str, range(width)), zip(*below, strict=False), strict=False):
        if not variables and name not in _INDEX and key(name) not in map(key, columns.dropped):
            check_labels(name, len(set(texts)))  # before the whole file is read
    lines, widest = [], width
    for record in _records(stream, separator):
        within = record.line >= first.line and record.used > 0
        if within and not record.fits(width):
            count = len(record.fields) if len(record.fields) < width else record.used
            raise ValueError(f"line {record.line} has {count:,} cells, but the table has {width:,} columns")
        lines.append(record.line * (within and record.line >= first.line + headed))
        widest = max(widest, len(record.fields))
    if len(lines) * widest > MAX_TEXT:
        raise ValueError(f"its {len(lines):,} lines of up to {widest:,} cells pass the limit of {MAX_TEXT:,} cells")
    require_memory(8 * len(lines) * widest, "reading it")
    kept = np.array(lines) > 0
    cells = Cells(names, _columns(stream, separator, kept, width, widest), np.array(lines)[kept], True)
    cells = _trimmed(_without_repeats(cells), variables)
    _check_last_row(cells)
    return cells


def _columns(stream: IO[bytes], separator: str, kept: np.ndarray, width: int, widest: int) -> list[Column]:
    """A piece at a time, so that only the distinct texts are held."""
    known: list[dict[str, int]] = [{} for _ in range(width)]
    pieces: list[list[np.ndarray]] = [[] for _ in range(width)]
    with _text(stream) as text:
        for frame in pd.read_csv(
            text, sep=separator, header=None, names=range(widest), dtype=object, na_filter=False,
            skip_blank_lines=False, skipinitialspace=True, chunksize=1 + _PIECE // widest, low_memory=False,
        ):  # fmt: skip
            for cells, texts, found in zip(frame.to_numpy()[kept[frame.index]].T, known, pieces, strict=False):
                places, values = pd.factorize(cells)
                numbers = [texts.setdefault(value, len(texts)) for value in values]
                found.append(np.array(numbers, np.min_scalar_type(len(texts)))[places])
    return [Column(np.concatenate(found), list(texts)) for found, texts in zip(pieces, known, strict=True)]


def _without_repeats(cells: Cells) -> Cells:
    """A row that equals the header is data only if each of its cells is in other rows too."""
    pairs = list(zip(cells.names or (), cells.columns, strict=False))
    if not pairs or any(name not in column.values for name, column in pairs) or all(n.isdigit() for n, _ in pairs):
        return cells
    matches = np.array([column.places == column.values.index(name) for name, column in pairs])
    kept = np.logical_not(matches.all(0))
    if matches[:, kept].any(1).all() or len(pairs) == 1:
        return cells
    return replace(cells, columns=[column.take(kept) for column in cells.columns], rows=cells.rows[kept])


def _trimmed(cells: Cells, variables: int) -> Cells:
    """Without the columns that have neither a name nor a value, or the index that pandas writes."""
    kept: list[int] = []
    for place, column in enumerate(cells.columns):
        name = cells.names[place] if cells.names else ""
        empty = not name and not "".join(column.values).strip() and len(cells.columns) != variables
        if not (empty or (cells.names and not kept and name in _INDEX and len(column.values) == len(cells.rows))):
            kept.append(place)
    names = cells.names and [cells.names[place] for place in kept]
    return replace(
        cells, names=None if not names or numbered(names) else names, columns=[cells.columns[n] for n in kept]
    )


def _check_last_row(cells: Cells) -> None:
    if len(cells.rows) < 3 or len(cells.columns) < 2:
        return
    first, *others = (column.values[column.places[-1]].strip() for column in cells.columns)
    new = [(column.places[:-1] != column.places[-1]).all() for column in cells.columns]
    if new[0] and key(first).rstrip(":") in ("total", "totals", "grand total") and any(new[1:]):
        raise ValueError(f"{cells.where(-1)} looks like a row of totals; remove it")
    if new[0] and not any(others) and not _NUMERIC.fullmatch(first):
        warn(f"{cells.where(-1)} holds only {first!r}, and is read as data. If it is a footnote, remove it")


def _separator(stream: IO[bytes]) -> str:
    """The one that gives the most lines an equal number of cells."""
    found: dict[str, tuple[int, bool]] = {}
    for separator in ("\t", ";", "|", ",", " "):
        if separator == " " and found:
            break
        head = _head(stream, separator, 50, strict=False)
        for width, count in Counter(len(r.fields) for r in head if len(r.fields) > 1).most_common(1):
            table = [record for record in head if len(record.fields) == width]
            numeric = all(map(_NUMERIC.fullmatch, table[-1].fields))
            below = sum(record.line >= table[0].line for record in head)
            if 2 * count > below and (separator != " " or numeric or count == len(head)):
                found[separator] = count, numeric
    best = [separator for separator, score in found.items() if score == max(found.values())]
    if len(best) > 1:
        raise ValueError(f"its separator could be {best[0]!r} or {best[1]!r}; say which (separator=, or --separator)")
    return best[0] if best else ","


def _head(stream: IO[bytes], separator: str, count: int, *, strict: bool = True) -> list[Record]:
    head, cells = [], 0
    records = _records(stream, separator, strict=strict)
    for record in islice((record for record in records if record.used), count):
        head.append(record)
        if (cells := cells + len(record.fields)) > _HEAD_CELLS:
            break
    return head


def _records(stream: IO[bytes], separator: str, *, strict: bool = True) -> Iterator[Record]:
    with _text(stream) as text:
        reader, line = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=strict), 1
        try:
            for fields in reader:
                check_width(len(fields) if strict else 0)
                yield Record(line, fields)
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise ValueError(f"line {line} is not valid CSV ({error}); look for a stray quote") from error
        except UnicodeDecodeError as error:
            raise ValueError("it is not UTF-8 text; save it as CSV in UTF-8") from error


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise ValueError(f"it has a line of more than {MAX_LINE:,} characters, which is the limit")
        yield line


@contextmanager
def _text(stream: IO[bytes]) -> Iterator[IO[str]]:
    stream.seek(0)
    stream.seek(2 * (stream.read(2) == b"# "))  # numpy.savetxt's mark on a header
    text = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        yield text
    finally:
        if not stream.closed:
            text.detach()


def _check_size(stream: IO[bytes]) -> None:
    size = lines = 0
    while chunk := stream.read(1 << 20):
        size, lines = size + len(chunk), lines + (chunk.count(b"\n") or chunk.count(b"\r"))
        if b"\0" in chunk:
            raise ValueError("it is not UTF-8 text, nor NPY, NPZ or IDX; save it as CSV in UTF-8")
        if size > MAX_TEXT or lines > MAX_ROWS:
            raise ValueError(f"it passes the limit for CSV: {MAX_TEXT >> 20} MiB decompressed, or {MAX_ROWS:,} lines")
