"""A user's file as an array, or as a data frame of text. Its size is checked before its values are read."""

import csv
import gzip
import hashlib
import io
import math
import re
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import mode
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from pcnum.circuit.columns import listing
from pcnum.circuit.limits import MAX_COLUMNS, MAX_FILE, MAX_LINE, MAX_ROWS, MAX_TEXT, check_array, require_memory
from pcnum.io.tables.labels import (
    COMMA,
    DECIMAL_ADVICE,
    THOUSAND,
    Cell,
    Reading,
    counted,
    key,
    marks,
    parse,
    quoted,
    spelling,
)

_HEADER_ADVICE = "give the header's line, or 0 if there is none (header=, or --header)"
_SEPARATOR_ADVICE = "give the separator (separator=, or --separator)"
_TOP, _HEAD, _HEAD_CELLS = 50, 500, 2**20  # rows that show the separator and the titles; rows and cells for the header
_ENOUGH_ROWS = 10  # in fewer, a value often fails to recur
_NUMBERS = re.compile(r" *([-+−]?(\d+([.,]\d+)?|\.\d+)([eE][-+]?\d+)?( +|$)|nan( +|$))+")
MAX_ITEMS = 1_000_000  # EMNIST ByClass, the largest set, has 697,932 training images
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_file(path: Path, reading: Reading) -> np.ndarray | pd.DataFrame:
    """Tell the format by the file's first bytes, since IDX files have no suffix to go by."""
    if path.exists() and not path.is_file():
        raise ValueError("it is a folder or a device, not a file")
    if path.stat().st_size > MAX_FILE:
        raise ValueError(f"it has {path.stat().st_size >> 20:,} MiB, and the limit is {MAX_FILE >> 20:,}")
    with path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            start = stream.read(6)
            stream.seek(0)
            if start == b"\x93NUMPY":
                return _read_npy(stream)
            if start.startswith((b"PK\3\4", b"PK\5\6")) and stream is file:
                return _read_npz(stream, reading)
            if start.startswith(b"\0\0"):
                return parse_idx(stream)[0]
            return _read_csv(_lines(stream), reading)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"it is damaged or cut off ({error})") from error


def _read_npy(stream: IO[bytes]) -> np.ndarray:
    shape, dtype = _npy_header(stream)
    if dtype.hasobject:
        raise ValueError("its array holds pickled objects, which pcnum does not open; save numbers or text")
    check_array(shape, dtype.itemsize)
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    if stream.read(1):  # which also makes gzip and zip compare their checksums
        raise ValueError(f"it has trailing bytes after the {math.prod(shape):,} values that its header promises")
    return array


def _read_npz(stream: IO[bytes], reading: Reading) -> np.ndarray:
    """The array that is asked for, or else the only one that has rows and columns."""
    name = reading.array
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
            if not members:
                raise ValueError("it is a zip file without NumPy arrays; if it is a spreadsheet, save it as CSV")
            tables = [name] if name else [m for m in members if len(_npy_header(archive.open(f"{m}.npy"))[0]) > 1]
            chosen = tables or members
            if len(chosen) > 1 or chosen[0] not in members:
                raise ValueError(f"it holds the arrays {', '.join(members)}; choose one (array=, or --array)")
            others = [member for member in members if member != chosen[0]]
            if not name:
                reading.note("left out", None, len(others), f"every array but {chosen[0]!r}: {quoted(others)}")
            with archive.open(f"{chosen[0]}.npy") as member:
                return _read_npy(member)
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, OSError) as error:
        raise ValueError(f"it is not an intact zip file ({error})") from error


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read(stream)
    except (TokenError, SyntaxError, TypeError) as error:
        raise ValueError(f"its header is damaged ({error})") from error
    return shape, dtype


def parse_idx(stream: IO[bytes] | gzip.GzipFile, item_shape: tuple[int, ...] | None = None) -> tuple[np.ndarray, str]:
    """The values and the SHA-256 of the content. With `item_shape`, only bytes of that shape are accepted."""
    magic = stream.read(4)  # two zeros, the type, and the number of dimensions
    if item_shape is not None and magic != (expected := bytes([0, 0, 8, 1 + len(item_shape)])):
        raise ValueError(f"its magic number is 0x{magic.hex()}, not 0x{expected.hex()}")
    if len(magic) < 4 or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
        raise ValueError(f"its magic number, 0x{magic.hex()}, is not that of an IDX array of up to four dimensions")
    layout, dtype = struct.Struct(f">{magic[3]}I"), np.dtype(_TYPES[magic[2]])
    header = stream.read(layout.size)
    if len(header) < layout.size:
        raise ValueError("it ends inside its header")
    items, *shape = layout.unpack(header)
    if item_shape is not None and tuple(shape) != item_shape:
        raise ValueError(f"its items have shape {tuple(shape)}, not {item_shape}")
    if not 1 <= items <= MAX_ITEMS:
        raise ValueError(f"its header claims {items:,} items; the limit is 1 to {MAX_ITEMS:,}")
    check_array((items, *shape), dtype.itemsize)

    size = items * math.prod(shape) * dtype.itemsize
    body = bytearray()
    while len(body) <= size and (chunk := stream.read(1 << 20)):  # memory follows the content, not the header
        body += chunk
    if len(body) < size:
        raise ValueError(f"bytes are missing: its header promises {size:,}, and it holds {len(body):,}")
    if len(body) > size:
        raise ValueError(f"it has trailing bytes after the {size:,} that its header promises")

    digest = hashlib.sha256(magic + header)
    digest.update(body)
    return np.frombuffer(body, dtype).reshape(items, *shape), digest.hexdigest()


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


class _Row(NamedTuple):
    """A row of a CSV file that is not empty. A quoted cell may carry it from its `line` on to the line `end`."""

    line: int
    end: int
    cells: list[str]

    def used(self) -> int:
        """The number of its cells, less the empty ones at its end."""
        return next(count for count in range(len(self.cells), 0, -1) if self.cells[count - 1].strip())

    def filled(self) -> int:
        return len(list(filter(str.strip, self.cells)))

    def fits(self, width: int) -> bool:
        return len(self.cells) == width or self.used() <= width < len(self.cells)

    def is_note(self) -> bool:
        """True for one cell of text, as a title or a footnote has."""
        return self.filled() == 1 and not _NUMBERS.fullmatch("".join(self.cells))


def _rows(lines: list[str], separator: str, start: int = 1, strict: bool = True) -> Iterator[_Row]:
    """pandas tells neither a row's line, nor a short row from one with empty cells, so Python's reader finds those."""
    reader = csv.reader(islice(lines, start - 1, None), delimiter=separator, skipinitialspace=True, strict=strict)
    line = start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Row(line, start + reader.line_num - 1, cells)
            line = start + reader.line_num
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {line} has a stray quote ({error}); mend it, or {_SEPARATOR_ADVICE}") from error


def _read_csv(lines: list[str], reading: Reading) -> pd.DataFrame:
    """The table's cells as text, indexed by line, without titles, empty rows, repeats of its header and an index."""
    separator = reading.separator or _separator(lines, reading)
    head = list(islice(_rows(lines, separator, reading.header or 1), _HEAD))
    if not head or (reading.header and head[0].line != reading.header):
        raise ValueError(f"line {reading.header} is empty, so it is no header" if reading.header else "it is empty")
    usual = mode(len(row.cells) for row in reversed(head))
    used = max(row.used() for row in head if len(row.cells) == usual)  # separators may end every row
    width = max(used, min(usual, reading.variables))
    if width > MAX_COLUMNS:
        raise ValueError(f"it has {width:,} columns, and the limit for a table is {MAX_COLUMNS:,}")
    first, headed = (head[0], True) if reading.header else _beginning(head, width, reading)
    has_only_title = first is not head[0] and not headed  # which may be the name of one column
    if has_only_title and width == 2 and reading.variables != 2 and not reading.separator:
        raise ValueError(_one_or_two(separator))

    cells = _cells(lines, separator, first.line, width, reading)
    names = [name.strip() for name in cells.iloc[0]] if headed else [""] * width
    if headed:
        cells = _below_header(cells, reading)
    kept: list[int] = []
    for place, (name, column) in enumerate(zip(names, cells.to_numpy().T, strict=True)):
        if not name and not any(map(str.strip, column)) and width != reading.variables:
            reading.note("left out", str(place), len(cells), f"column {place}, counting from 0, which is empty")
        elif headed and not kept and name in ("", "Unnamed: 0") and len(set(column)) == len(cells):
            reading.note("left out", str(place), len(cells), f"column {place}, counting from 0, an index with no name")
        else:
            kept.append(place)
    cells = cells.iloc[:, kept].set_axis([names[place] for place in kept] if headed else range(len(kept)), axis=1)
    _check_last_row(cells, reading)
    has_commas = separator != "," and any(COMMA.fullmatch(cell.strip()) for row in head for cell in row.cells)
    if not reading.decimal and (separator == ";" or has_commas):
        _check_points(cells)
    return cells


def _separator(lines: list[str], reading: Reading) -> str:
    """The character that splits most of the first rows, and splits the most of them into equally many cells."""
    scores, start = {}, reading.header or 1
    for mark in "\t;|, ":
        rows = list(islice(_rows(lines, mark, start, strict=False), _TOP))
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if 2 * widths.total() > len(rows):
            scores[mark] = max(widths.values())
    texts = list(islice(filter(None, map(str.strip, lines[start - 1 :])), _TOP))
    if " " in scores and not _NUMBERS.fullmatch(texts[-1]):  # between words, a space may belong to a label
        spaces = scores.pop(" ")
        is_regular = spaces == len(texts) and len(texts[-1].split()) > 2
        if scores and spaces > max(scores.values()) and not re.search("[,;|] ", texts[-1]):  # or they only pad
            raise ValueError(f"its separator could be ' ' or {next(iter(scores))!r}; {_SEPARATOR_ADVICE}")
        if not scores and (is_regular or reading.variables > 1):
            return " "
        if not scores and not reading.variables:
            raise ValueError(_one_or_two(" "))
    with_commas = [text for text in texts if "," in text]
    only_decimals = list(scores) == [","] and all(map(COMMA.fullmatch, with_commas))
    if only_decimals and reading.variables != 2 and set("".join(texts)) - set("01,"):
        raise ValueError(_one_or_two(","))
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if "," in best and len(scores) > 1 and not re.search(r"(?<!\d),|,(?!\d)", "".join(with_commas[-1:])):
        best = [mark for mark in best if mark != ","] or list(scores)  # between digits, it may be a decimal comma
    if len(best) > 1:
        raise ValueError(f"its separator could be {best[0]!r} or {best[1]!r}; {_SEPARATOR_ADVICE}")
    return best[0] if best else ","


def _one_or_two(mark: str) -> str:
    other = "|" if mark == ";" else ";"
    return f"{mark!r} could separate columns, or be part of one; {_SEPARATOR_ADVICE}: {mark!r}, or else {other!r}"


def _beginning(head: list[_Row], width: int, reading: Reading) -> tuple[_Row, bool]:
    """The table's first row, and whether that is a header."""
    rows = [row for row in head if row.fits(width)][: _HEAD_CELLS // width]
    lines = {row.line for row in head}
    notes = [row for row in head[:_TOP] if width > 1 and row.is_note()]
    titles = [row for row in notes if not row.fits(width) or row.end + 1 not in lines]  # too short, or set apart
    if reading.header == 0:
        return next((row for row in head if row not in titles), head[0]), False
    names = set(map(key, reading.columns.names or ()))
    for row in rows[:_TOP]:
        if names and 2 * len(names & set(map(key, row.cells))) > len(names):
            return row, True

    # A spreadsheet pads a title with empty cells. The first cell counts as filled, since an index has no name.
    filled = [row.filled() + (not row.cells[0].strip()) for row in rows[:_TOP]]
    start = next(place for place, count in enumerate(filled) if 2 * count > max(filled))
    headed = _is_header(rows[start:], width, reading)
    if any(_NUMBERS.fullmatch(row.cells[0]) for row in rows[start:]):
        titles = notes
    for row in head[: head.index(rows[start])]:
        if row not in titles and (not headed or _NUMBERS.fullmatch(row.cells[0])):
            raise ValueError(f"line {row.line} could be a title or data; remove a title, or {_HEADER_ADVICE}")
    if headed is None:
        first = f"line {rows[start].line} ({quoted(rows[start].cells, 4)})"
        raise ValueError(f"{first} could be a header or data; {_HEADER_ADVICE}")
    return rows[start], headed


def _is_header(rows: list[_Row], width: int, reading: Reading) -> bool | None:
    """Whether the first of the rows names the columns, or None if that is in doubt."""

    @cache
    def read(text: str) -> Cell:
        cell = parse(text.replace(",", ".") if COMMA.fullmatch(text.strip()) else text)
        return None if spelling(cell, match_case=True) in marks(reading.columns.missing, True) else spelling(cell)

    first, *body = (list(map(read, row.cells[:width])) for row in rows)
    is_text = all(isinstance(cell, str | None) for cell in first)
    others = [row for row in body if row != first or not is_text]  # joined files repeat their header
    tops = [(top, Counter(below)) for top, *below in zip(first, *others, strict=True) if top is not None]
    for _, below in tops:
        del below[None]
    texts = [(top, below) for top, below in tops if isinstance(top, str)]
    recurring = sum(top in below for top, below in tops)
    above_numbers = any(below and str not in map(type, below) for _, below in texts)
    stands_out = not recurring and any(_stands_out(top, below) for top, below in tops)
    labels = {read(label) for column in reading.columns.labels or () for label in column}

    if first[0] is None and len(body) > 1 and [row[0] for row in body] == list(range(len(body))):
        return True  # pandas's index has no name
    if texts and all(top in labels for top, _ in texts):
        return False
    if is_text and not recurring and above_numbers:
        return True
    if is_text and len(others) < len(body) and not above_numbers:
        return False if width == 1 or recurring else None
    if is_text and stands_out and len(tops) == rows[0].filled():
        return True
    run = [top for top, _ in tops if isinstance(top, int)]
    if others and len(run) >= max(2, len(tops) - 1) and run == list(range(run[0], run[0] + len(run))):
        numbers = [cell for _, below in tops[-len(run) :] for cell in below if isinstance(cell, int | float)]
        out_of_reach = max(numbers, default=0) < run[-1] or any(int not in map(type, below) for _, below in tops)
        if run[0] == 0 and len(others) >= _ENOUGH_ROWS and out_of_reach:
            return True  # pandas numbers its columns
        if run[0] == 0 or len(run) > 2 or not recurring:
            return None
    if first == [0] and others and not recurring:
        return None
    is_familiar = all(top in below for top, below in texts) or 2 * recurring > len(tops)
    return False if is_familiar and not above_numbers and not stands_out else None


def _stands_out(top: Cell, below: Counter[Cell]) -> bool:
    """True if every value below a new one recurs, or if a whole number stands above fractions."""
    if below.total() < _ENOUGH_ROWS:
        return False
    return min(below.values()) > 1 or (isinstance(top, int) and set(map(type, below)) == {float})


def _cells(lines: list[str], separator: str, first: int, width: int, reading: Reading) -> pd.DataFrame:
    """The rows from the line `first` on that are not empty."""
    numbers: list[int] = []
    empty: list[int] = []
    last = first - 1
    for row in _rows(lines, separator, first):
        if not row.fits(width):
            raise ValueError(
                f"line {row.line} has {counted(len(row.cells), 'cell')}, but the table has {counted(width, 'column')} "
                f"with {separator!r} between them; mend the line, or {_SEPARATOR_ADVICE}"
            )
        joins_rows = row.end > row.line and all(lines[n - 1].count(separator) >= width - 1 for n in (row.line, row.end))
        if joins_rows and reading.header is None:
            raise ValueError(
                f"lines {row.line} to {row.end} could be rows that a stray quote joins; "
                f"if they are one row, {_HEADER_ADVICE}"
            )
        if row.line > last + 1:
            empty += range(last + 1, row.line)
        numbers.append(row.line)
        last = row.end
    titles = [row.line for row in _rows(lines[: first - 1], separator, strict=False)]
    reading.note("title", None, len(titles), _name_lines(titles))
    reading.note("left out", None, len(empty), f"{counted(len(empty), 'empty row')} ({_name_lines(empty)})")
    text = "".join(np.delete(np.array(lines[:last], object), np.array(empty, int) - 1)[first - 1 :])
    # A declared label may begin with a space, so spaces are kept unless they separate, or stand before a quote.
    skip = separator == " " or (' "' in text and bool(re.search(rf'(?m)(^|{re.escape(separator)}) +"', text)))
    options: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
    cells = pd.read_csv(io.StringIO(text), sep=separator, usecols=range(width), skipinitialspace=skip, **options)
    return pd.DataFrame(cells.to_numpy(), pd.Index(numbers, name="line"), dtype=object, copy=False)


def _below_header(cells: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Leave out the header and its repeats. A repeat is data only if each of its cells is in other rows too."""
    header, cells = cells.iloc[0], cells.iloc[1:]
    if len(header) == 1 or header.str.strip().str.isdigit().all():
        return cells
    matches = cells.to_numpy() == header.to_numpy()
    repeats = matches.all(1)
    if not repeats.any() or matches[~repeats].any(0).all():
        return cells
    lines = cells.index[repeats].tolist()
    reading.note("left out", None, len(lines), f"{counted(len(lines), 'repeat')} of the header ({_name_lines(lines)})")
    return cells[~repeats]


def _check_last_row(cells: pd.DataFrame, reading: Reading) -> None:
    """Refuse a row of totals, and what may be a footnote. A circuit refuses a footnote as an unknown label."""
    if len(cells) < 3 or cells.shape[1] < 2:
        return
    above, last, line = cells.to_numpy()[:-1], cells.to_numpy()[-1], cells.index[-1]
    if not last[0].strip() or last[0] in above[:, 0]:
        return
    if key(last[0]).rstrip(":") in ("total", "totals", "grand total") and (above != last).all(0)[1:].any():
        raise ValueError(f"line {line} looks like a row of totals; remove it")
    if _Row(line, line, list(last)).is_note() and reading.header is None and not reading.variables:
        raise ValueError(f"line {line} holds only {last[0]!r}. Remove a footnote; if it is data, {_HEADER_ADVICE}")


def _check_points(cells: pd.DataFrame) -> None:
    """Where decimal commas are usual, 1.200 may be twelve hundred, unless another cell of its column says otherwise."""
    for name, column in cells.items():
        pointed = [text for text in column.unique() if "." in text and text.strip()[-1].isdigit()]
        if pointed and all(THOUSAND.fullmatch(text.strip()) for text in pointed):
            raise ValueError(f"column {name!r}: the point in {pointed[0]!r} could mark thousands; {DECIMAL_ADVICE}")


def _name_lines(lines: Sequence[int]) -> str:
    return ("line " if len(lines) == 1 else "lines ") + listing([str(line) for line in lines], 5)
