"""A user's file, whatever its format. Its size, or its array's header, is checked before its values are read."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import pandas as pd

from pcnum.circuit.limits import MAX_FILE, check_array
from pcnum.io.idx import parse_idx
from pcnum.io.tables.changes import Changes, quoted
from pcnum.io.tables.text import Layout, read_csv


def read_file(path: Path, array: str | None, layout: Layout, changes: Changes) -> np.ndarray | pd.DataFrame:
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
                return _read_npz(stream, array, changes)
            if start.startswith(b"\0\0"):
                return parse_idx(stream)[0]
            return read_csv(stream, layout, changes)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"it is damaged or cut off ({error})") from error


def _read_npy(stream: IO[bytes]) -> np.ndarray:
    shape, dtype = _header(stream)
    if dtype.hasobject:
        raise ValueError("its array holds pickled objects, which pcnum does not open; save numbers or text")
    check_array(shape, dtype.itemsize)
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    if stream.read(1):  # which also makes gzip and zip compare their checksums
        raise ValueError(f"it has trailing bytes after the {math.prod(shape):,} values that its header promises")
    return array


def _read_npz(stream: IO[bytes], name: str | None, changes: Changes) -> np.ndarray:
    """The array `name`, or else the only one that has rows and columns."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
            if not members:
                raise ValueError("it is a zip file without NumPy arrays; if it is a spreadsheet, save it as CSV")
            tables = [name] if name else [m for m in members if len(_header(archive.open(f"{m}.npy"))[0]) > 1]
            chosen = tables or members
            if len(chosen) > 1 or chosen[0] not in members:
                raise ValueError(f"it holds the arrays {', '.join(members)}; choose one (array=, or --array)")
            others = [member for member in members if member != chosen[0]]
            if not name:
                changes.add("left out", None, len(others), f"every array but {chosen[0]!r}: {quoted(others)}")
            with archive.open(f"{chosen[0]}.npy") as member:
                return _read_npy(member)
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, OSError) as error:
        raise ValueError(f"it is not an intact zip file ({error})") from error


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read(stream)
    except (TokenError, SyntaxError, TypeError) as error:
        raise ValueError(f"its header is damaged ({error})") from error
    return shape, dtype
