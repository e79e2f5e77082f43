"""One reader for every kind of user's data, and circuits that fit it."""

import gzip
import math
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.datasets.idx import parse_idx
from pcnum.limits import MAX_CATEGORIES, MAX_FILE, check_array, one_of, whole_number
from pcnum.model.arrays import as_numpy
from pcnum.model.circuit import Circuit
from pcnum.model.columns import Columns
from pcnum.model.structures import TABLE_TREES, image_tree, table_tree
from pcnum.tables.arrays import read_npy, read_npz
from pcnum.tables.cells import Cells, frame_cells
from pcnum.tables.labels import GREY_LEVELS, choose_columns, code_type, encode, learn_labels
from pcnum.tables.text import text_cells

_CHECKED_AT_ONCE = 2**22  # values


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Categories `x`, [rows, variables] or as images. `observed` is False at missing cells, or None if none is."""

    x: Tensor
    observed: Tensor | None
    columns: Columns
    categories: int
    label: str
    lines: np.ndarray | None = None  # each row's, in a CSV file

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | np.ndarray) -> "Data":
        parts = {name: getattr(self, name) for name in ("x", "observed", "lines")}
        return replace(self, **{name: part[rows] for name, part in parts.items() if part is not None})

    def __repr__(self) -> str:
        missing = 0 if self.observed is None else int((~self.observed).sum())
        kind = f"up to {self.categories:,} categories" if self.categories else "real numbers"
        return (
            f"{self.label}: {len(self):,} rows of {math.prod(self.x.shape[1:]):,} variables, {kind}, "
            f"{missing:,} cells missing\n{self.columns}"
        )

    def frame(self) -> pd.DataFrame:
        """The table as it was understood."""
        return self.columns.decode(self.x, self.observed)


SOURCES = (Data, pd.DataFrame, str, os.PathLike)


def read_data(
    source: Any,
    circuit: Circuit | None = None,
    *,
    header: int | None = None,
    separator: str | None = None,
    missing: Iterable[str] | None = None,
    drop: Iterable[str | int] = (),
    match_case: bool | None = None,
    categories: int | None = None,
    unseen: str = "error",
    array: str | None = None,
) -> Data:
    """Read a CSV, NPY, NPZ or IDX file, gzipped or not, a data frame or an array. See docs/tables.md.

    With a `circuit`, it is read as the circuit's own table was: columns by their names, and cells by their labels.
    """
    if circuit is not None and not isinstance(circuit, Circuit):
        raise ValueError(f"expected a pcnum.Circuit, not a {type(circuit).__name__}")
    separator = "\t" if separator == r"\t" else separator  # as a shell passes it
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"the separator must be one character, not {separator!r}")
    columns = (circuit and circuit.columns) or Columns()
    columns = replace(
        columns,
        missing=columns.missing if missing is None else _texts(missing),
        dropped=tuple(dict.fromkeys((*columns.dropped, *_texts(drop)))),
        match_case=columns.match_case if match_case is None else match_case,
    )
    header = None if header is None else whole_number("header", +header if isinstance(header, bool) else header, 0)
    if categories is not None:
        categories = whole_number("categories", categories, 2, MAX_CATEGORIES)
    lenient = one_of("unseen", unseen, ("error", "missing")) == "missing"
    if isinstance(source, Data):
        same = circuit is None or (source.columns.names, source.columns.labels) == (columns.names, columns.labels)
        if same and (missing, match_case, categories) == (None, None, None) and not _texts(drop):
            return source
        kept: dict[str, Any] = {"label": source.label, "lines": source.lines}
        options: dict[str, Any] = {"missing": missing, "drop": drop, "match_case": match_case, "categories": categories}
        return replace(read_data(source.frame().astype(object), circuit, unseen=unseen, **options), **kept)
    is_file = isinstance(source, str | os.PathLike)
    label = Path(source).name if is_file else "the data frame" if isinstance(source, pd.DataFrame) else "the array"
    try:
        if is_file:
            source = _open(Path(source), array, (separator, header, columns, circuit.variables if circuit else 0))
        x, observed, columns, count = _categories(source, circuit, columns, categories, lenient)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {label}: it is damaged or cut off ({error})") from error
    except ValueError as error:
        raise ValueError(f"cannot read {label}: {error}") from error
    mask = None if observed is None or observed.all() else torch.from_numpy(observed)
    return Data(torch.from_numpy(x), mask, columns, count, label, source.rows if isinstance(source, Cells) else None)


def circuit_for(data: Any, components: int = 64, tree: str | None = None, *, seed: int = 0) -> Circuit:
    """An untrained circuit that remembers the table's columns. A category without a label has probability 0.

    `data` is anything that `read_data` takes. `tree` is by default "neighbor" for images, and "balanced" otherwise.
    """
    bare, data = not isinstance(data, SOURCES), read_data(data)
    if bare and data.columns.labels:
        raise ValueError(
            "this array's values are labels, and not the categories' numbers from 0, as a bare array's must be; "
            "give pcnum.read_data(array) here and wherever you would give the array"
        )
    shape = data.x.shape[1:]
    if len(shape) == 2 and tree not in TABLE_TREES:
        graph = image_tree(shape[0], shape[1], tree or "neighbor")
    else:
        graph = table_tree(math.prod(shape), tree or "balanced", seed=seed)
    circuit = Circuit.random(graph, components, data.categories, seed)
    set_columns(circuit, data.columns)
    return circuit


def set_columns(circuit: Circuit, columns: Columns | None) -> None:
    """Give a circuit its first columns, and take all mass from the categories that have no label."""
    if columns and not circuit.columns:
        circuit.columns = columns
        for logits, labels in zip(circuit.leaves.logits.detach(), columns.labels or (), strict=False):
            logits[len(labels) :] = -math.inf


def training_data(circuit: Circuit, x: Any) -> tuple[Any, Columns | None]:
    """`x`, and the columns that the circuit has after training on it: those of the first table that it meets."""
    if not isinstance(circuit, Circuit) or not isinstance(x, SOURCES) or circuit.columns:
        return x, getattr(circuit, "columns", None)
    if not circuit.categories:
        return x, None
    data = read_data(x, categories=min(max(2, circuit.categories), MAX_CATEGORIES))
    columns = data.columns.fitting(circuit.variables, circuit.categories)
    return replace(data, columns=Columns()), columns


def _texts(given: Iterable[str | int]) -> tuple[str, ...]:
    return tuple(map(str, [given] if isinstance(given, str | int | float) else given))


def _open(path: Path, array: str | None, text: tuple[Any, ...]) -> np.ndarray | Cells:
    """By its first bytes, since IDX files have no suffix to go by."""
    if path.exists() and not path.is_file():
        raise ValueError("it is a folder or a device, not a file")
    if (size := path.stat().st_size) > MAX_FILE:
        raise ValueError(f"it has {size >> 20:,} MiB, and the limit is {MAX_FILE >> 20:,}")
    with path.open("rb") as file:
        stream: IO[bytes] = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # type: ignore[assignment]
        start = stream.read(6)
        stream.seek(0)
        if start == b"\x93NUMPY":
            return read_npy(stream)
        if start[:4] in (b"PK\3\4", b"PK\5\6") and stream is file:
            return read_npz(stream, array)
        return parse_idx(stream)[0] if start[:2] == b"\0\0" else text_cells(stream, *text)


def _categories(
    source: Any, circuit: Circuit | None, columns: Columns, categories: int | None, lenient: bool
) -> tuple[np.ndarray, np.ndarray | None, Columns, int]:
    shape: tuple[int, ...] = ()
    if not isinstance(source, Cells | pd.DataFrame):
        if isinstance(source, np.ndarray) and (source.dtype.names or source.dtype.kind in "USO"):
            source = pd.DataFrame(source.astype(str) if source.dtype.kind == "S" else source)
        else:
            values = _samples(as_numpy(source, "it"))
            plain = not (columns.labels or columns.dropped or set(columns.missing) - set(Columns.missing))
            if plain and (found := _numbers(values, circuit, categories, lenient)):
                return found[0], found[1], columns, found[2]
            source, shape = pd.DataFrame(values.reshape(len(values), -1)), () if columns.dropped else values.shape
    cells = source if isinstance(source, Cells) else frame_cells(source)
    chosen = choose_columns(cells, columns, circuit.variables if circuit else None)
    if circuit is None:
        named = replace(columns, names=tuple(chosen.names) if cells.names and chosen.names else None)
        columns = learn_labels(chosen, named, categories, numbers=bool(categories) or not cells.names)
    count = circuit.categories if circuit else max(map(len, columns.labels or ()), default=categories or GREY_LEVELS)
    x, observed = encode(chosen, columns, count, lenient)
    if circuit is None and not columns.labels:
        count = categories or _levels(int(x.max()))
    return x.reshape(shape or x.shape), observed.reshape(shape or x.shape), columns, count


def _samples(values: np.ndarray) -> np.ndarray:
    if values.ndim < 2 or not values.size:
        raise ValueError(f"its array has the shape {list(values.shape)}, not [rows, variables] or [images, h, w]")
    check_array(values.shape, values.itemsize)
    sides = [side for side in values.shape[1:] if side > 1]
    return values.reshape(len(values), *sides if len(sides) == 2 else [-1])


def _numbers(
    values: np.ndarray, circuit: Circuit | None, categories: int | None, lenient: bool
) -> tuple[np.ndarray, np.ndarray | None, int] | None:
    """An array that holds the categories' own numbers, with NaN where missing. None if a first one needs labels."""
    count = circuit.categories if circuit else categories or GREY_LEVELS
    if circuit and values[0].size != circuit.variables:
        raise ValueError(f"a row has {values[0].size:,} values, but the circuit has {circuit.variables:,} variables")
    x, observed = np.zeros(values.shape, code_type(count)), np.empty(values.shape, bool)
    step = 1 + _CHECKED_AT_ONCE // values[0].size
    for start in range(0, len(values), step):
        block = values[start : start + step].astype(np.float64)
        fraction = (block != np.floor(block)) & ~np.isnan(block) if count else np.zeros(block.shape, bool)
        good = (block >= 0) & (block < count) & ~fraction if count else np.isfinite(block)
        for place in np.argwhere(~good & ~np.isnan(block))[: not lenient].tolist():
            if circuit is None and not categories and not fraction.any():
                return None
            hint = "; if images were scaled to [0, 1], save the original grey levels" * bool(0 < block[*place] < 1)
            allowed = f"a whole number from 0 to {count - 1}" if count else "a finite number"
            raise ValueError(f"the value at {[start + place[0], *place[1:]]} is {block[*place]:g}, not {allowed}{hint}")
        x[start : start + step], observed[start : start + step] = np.where(good, block, 0), good
    return x, observed, count if circuit or categories else _levels(int(x.max()))


def _levels(largest: int) -> int:
    """How many categories unnamed columns share. Bright pixels stand for all grey levels."""
    return GREY_LEVELS if largest >= GREY_LEVELS // 2 else max(2, largest + 1)
