"""One reader for every kind of user's data, and circuits that fit it."""

import gzip
import math
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.circuit.arrays import to_array, values_and_mask
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.limits import MAX_CATEGORIES, MAX_FILE, check_array, one_of, whole_number
from pcnum.circuit.structures import TABLE_TREES, image_tree, table_tree
from pcnum.io.idx import parse_idx
from pcnum.io.tables.arrays import read_npy, read_npz
from pcnum.io.tables.cells import Cells, frame_cells, is_numbering
from pcnum.io.tables.changes import Changes
from pcnum.io.tables.codes import Encoder
from pcnum.io.tables.columns import MISSING, Columns
from pcnum.io.tables.labels import GREY_LEVELS, learn_labels, shared_categories, variable_places
from pcnum.io.tables.text import text_cells


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A table as `read_data` understood it. Every function that takes `x` takes it, and `data[rows]` takes rows.

    Args:
        x: The categories' numbers, as [rows, variables] or as images. For Gaussian leaves, real numbers.
        observed: A mask that is False at the missing cells, or None if there are none.
        columns: The variables' names and labels.
        categories: The largest number of categories of a variable, or 0 for real numbers.
        label: The name of the source, for titles and tables.
        lines: Each row's line in a CSV file, or None.
        changes: What the warnings said of the whole table, with a row for each kind and column.
        reordered: Whether the columns were put into another order, to match a circuit's.

    Example:
        >>> data = pcnum.read_data(pd.DataFrame({"pet": ["dog", "?", "cat"]}))
        >>> data.observed.tolist()
        [[True], [False], [True]]
        >>> data.changes[["kind", "column", "number"]].values.tolist()
        [['missing', 'pet', 1]]
    """

    x: Tensor
    observed: Tensor | None
    columns: Columns
    categories: int
    label: str
    lines: np.ndarray | None = None
    changes: pd.DataFrame = field(default_factory=lambda: Changes().frame(), kw_only=True)
    reordered: bool = field(default=False, kw_only=True)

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
        """Show the table as it was understood.

        Returns:
            A data frame of labels, with NaN in the missing cells.
        Example:
            >>> pcnum.read_data(pd.DataFrame({"pet": ["dog", "DOG"]})).frame()["pet"].tolist()
            ['dog', 'dog']
        """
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
    """Read a file, a data frame or an array as a circuit's variables.

    Whatever is left out, merged or read as missing is counted by column in a `DataWarning`.

    Args:
        source: A CSV, NPY, NPZ or IDX file, which may be gzipped; a data frame; an array or tensor; or a `Data`.
        circuit: Read as this circuit's own table was read: columns by their names, and cells by their labels.
        header: The line of a CSV file's header, or 0 if it has none. By default it is found.
        separator: A CSV file's separator. By default it is found.
        missing: The marks of a missing cell, in place of NA, ? and the like. With `[]`, only empty cells are missing.
        drop: The columns to leave out: by name, or counted from 0 if they have no names.
        match_case: Whether letter case tells labels apart. By default it does not.
        categories: The number of categories for columns of small whole numbers.
        unseen: What a label is that the circuit does not know: an "error", or "missing".
        array: The name of the array in an NPZ file.
    Returns:
        The table as a `Data`.
    Example:
        >>> pd.DataFrame({"pet": ["dog", "cat", "dog"], "year": [2024, 1999, 1999]}).to_csv("pets.csv", index=False)
        >>> data = pcnum.read_data("pets.csv")
        >>> data.columns.labels
        (('cat', 'dog'), ('1999', '2024'))
        >>> data.x.tolist()
        [[1, 1], [0, 0], [1, 0]]
    """
    if circuit is not None:
        check_circuit(circuit)
    if separator == r"\t":  # as a shell passes it
        separator = "\t"
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"the separator must be one character, not {separator!r}")
    if header is not None:
        header = whole_number("header", int(header) if isinstance(header, bool) else header, 0)
    if categories is not None:
        categories = whole_number("categories", categories, 2, MAX_CATEGORIES)
    one_of("unseen", unseen, ("error", "missing"))

    columns = Columns()
    if circuit is not None and circuit.columns:
        columns = circuit.columns
    elif isinstance(source, Data):
        columns = Columns(missing=source.columns.missing, match_case=source.columns.match_case)
    dropped = _texts(drop)
    columns = replace(
        columns,
        missing=columns.missing if missing is None else _texts(missing),
        dropped=tuple(dict.fromkeys((*columns.dropped, *dropped))),
        match_case=columns.match_case if match_case is None else match_case,
    )
    changes = Changes()
    encoder = Encoder(
        columns,
        circuit.categories if circuit else categories or 0,
        changes,
        allow_unseen=unseen == "missing",
        first_table=circuit is None,
        new_marks=missing is not None,
        count_gaps=not isinstance(source, Data),
    )
    variables = circuit.variables if circuit else None

    label, lines = "the data frame" if isinstance(source, pd.DataFrame) else "the array", None
    if isinstance(source, Data):
        same_labels = missing is None and match_case is None
        same_columns = (source.columns.names, source.columns.labels) == (columns.names, columns.labels)
        if same_labels and categories is None and not dropped and (circuit is None or same_columns):
            return source
        label, lines = source.label, source.lines
        source = _undo(source, keep_labels=same_labels and circuit is None)
    try:
        if isinstance(source, str | os.PathLike):
            label = Path(source).name
            source = _open(Path(source), array, separator, header, columns, variables or 0, changes)
        if isinstance(source, Cells):
            data, lines = _from_cells(source, variables, encoder), source.rows
        elif isinstance(source, pd.DataFrame):
            data = _from_frame(source, variables, encoder)
        else:
            data = _from_array(to_array(source, "it"), variables, encoder)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {label}: it is damaged or cut off ({error})") from error
    except ValueError as error:
        doubt = f". Note that {changes.message('header')}" if changes.total("header") else ""
        raise ValueError(f"cannot read {label}: {error}{doubt}") from error
    changes.warn(label)
    return replace(data, label=label, lines=lines, changes=changes.frame())


def circuit_for(data: Any, components: int = 64, tree: str | None = None, *, seed: int = 0) -> Circuit:
    """Make an untrained circuit for a table. It remembers the table's columns, and reads other tables by them.

    A column with fewer labels than the widest gives its spare categories the probability 0.

    Args:
        data: Anything that `read_data` takes.
        components: The number of components in each region.
        tree: The name of a tree of `table_tree` or `image_tree`. By default "balanced", or "neighbor" for images.
        seed: The seed of the weights, and of a random tree.
    Returns:
        A float32 circuit with random weights.
    Example:
        >>> pets = pd.DataFrame({"pet": ["dog", "cat"], "tame": ["yes", "no"]})
        >>> circuit = pcnum.circuit_for(pets, components=4)
        >>> circuit.variables, circuit.categories
        (2, 2)
    """
    table = read_data(data)
    if table.columns.labels and not isinstance(data, SOURCES):
        raise ValueError(
            "this array's values are labels, and not the categories' numbers from 0, as a bare array's must be; "
            "give pcnum.read_data(array) here and wherever you would give the array"
        )
    shape = table.x.shape[1:]
    if len(shape) == 2 and tree not in TABLE_TREES:
        graph = image_tree(shape[0], shape[1], tree or "neighbor")
    else:
        graph = table_tree(math.prod(shape), tree or "balanced", seed=seed)
    circuit = Circuit.random(graph, components, table.categories, seed)
    set_columns(circuit, table.columns)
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
    if circuit.categories:
        data = read_data(x, categories=min(max(2, circuit.categories), MAX_CATEGORIES))
    else:
        data = read_data(x, circuit)
    columns = data.columns.fitting(circuit.variables, circuit.categories)
    return replace(data, columns=Columns()), columns


def _texts(given: Iterable[str | int]) -> tuple[str, ...]:
    return tuple(map(str, [given] if isinstance(given, str | int | float) else given))


def _undo(data: Data, keep_labels: bool) -> pd.DataFrame | np.ndarray:
    """The source that gives `data`, to be read again. With `keep_labels`, its labels are declared categories."""
    if not data.columns.names and not data.columns.labels:
        return np.ma.MaskedArray(data.x.cpu().numpy(), False if data.observed is None else ~data.observed.cpu().numpy())
    frame = data.frame()
    labelled = zip(frame.columns, data.columns.labels or (), strict=False)
    return frame.astype({name: object for name, labels in labelled if not keep_labels or is_numbering(labels)})


def _open(
    path: Path,
    array: str | None,
    separator: str | None,
    header: int | None,
    columns: Columns,
    variables: int,
    changes: Changes,
) -> np.ndarray | Cells:
    """Tell the format by the file's first bytes, since IDX files have no suffix to go by."""
    if path.exists() and not path.is_file():
        raise ValueError("it is a folder or a device, not a file")
    size = path.stat().st_size
    if size > MAX_FILE:
        raise ValueError(f"it has {size >> 20:,} MiB, and the limit is {MAX_FILE >> 20:,}")
    with path.open("rb") as file:
        stream: IO[bytes] = file
        if file.peek(2)[:2] == b"\x1f\x8b":
            stream = gzip.GzipFile(fileobj=file)  # type: ignore[assignment]
        start = stream.read(6)
        stream.seek(0)
        if start == b"\x93NUMPY":
            return read_npy(stream)
        if start[:4] in (b"PK\3\4", b"PK\5\6") and stream is file:
            return read_npz(stream, array, changes)
        if start[:2] == b"\0\0":
            return parse_idx(stream)[0]
        return text_cells(stream, separator, header, columns, variables, changes)


def _from_cells(cells: Cells, variables: int | None, encoder: Encoder) -> Data:
    columns = encoder.columns
    places = variable_places(cells, columns, variables, encoder.changes)
    names = [cells.names[place] if cells.names else str(place) for place in places]
    if cells.names and not columns.names and (encoder.first_table or not encoder.categories):
        columns = replace(columns, names=tuple(names))
    elif columns.names:
        names = list(columns.names)
    cells = replace(cells, names=names, columns=[cells.columns[place] for place in places])
    if encoder.first_table:
        labels, categories = learn_labels(cells, columns, encoder.categories or None, encoder.changes)
        encoder = replace(encoder, columns=replace(columns, labels=labels), categories=categories)
        columns = encoder.columns
    return replace(_data(*encoder.cells(cells), columns, encoder.categories), reordered=places != sorted(places))


def _from_frame(frame: pd.DataFrame, variables: int | None, encoder: Encoder) -> Data:
    for name in frame.index.names:
        if name is not None:
            encoder.changes.add("left out", str(name), len(frame), f"the {len(frame):,} cells of the index {name!r}")
    return _from_cells(frame_cells(frame), variables, encoder)


def _from_array(array: np.ndarray, variables: int | None, encoder: Encoder) -> Data:
    """An array of the categories' own numbers is checked as a whole, and any other is read as a data frame."""
    if not array.ndim:
        raise ValueError(f"it is neither a file, a data frame nor an array, but {array.item()!r:.60}")
    if array.dtype.names:
        return _from_frame(pd.DataFrame({name: _unmask(array[name]) for name in array.dtype.names}), variables, encoder)
    if array.dtype.kind in "USO":
        return _from_frame(pd.DataFrame(_unmask(array)), variables, encoder)
    if array.ndim < 2 or not array.size:
        raise ValueError(f"its array has the shape {list(array.shape)}, not [rows, variables] or [images, h, w]")
    check_array(array.shape, array.itemsize)
    sides = [side for side in array.shape[1:] if side > 1]
    array = array.reshape(len(array), *sides) if len(sides) == 2 else array.reshape(len(array), -1)
    values, present = values_and_mask(array, "it")

    columns = encoder.columns
    needs_labels = bool(columns.labels or columns.dropped or set(columns.missing) - set(MISSING))
    find_categories = encoder.first_table and not encoder.categories
    if find_categories and not needs_labels:
        least, largest = (float(extreme.reduce(values, axis=None)) for extreme in (np.fmin, np.fmax))  # NaN aside
        needs_labels = least < 0 or largest >= GREY_LEVELS
    if needs_labels:
        data = _from_frame(pd.DataFrame(_unmask(array.reshape(len(array), -1))), variables, encoder)
        if data.x.numel() < array.size:  # columns were dropped, so images have lost their shape
            return data
        observed = None if data.observed is None else data.observed.reshape(array.shape)
        return replace(data, x=data.x.reshape(array.shape), observed=observed)
    if variables and values[0].size != variables:
        raise ValueError(f"a row has {values[0].size:,} values, but the circuit has {variables:,} variables")
    if find_categories:
        x, seen = replace(encoder, categories=GREY_LEVELS).numbers(values, present)
        return _data(x, seen, columns, shared_categories(int(x.max())))
    return _data(*encoder.numbers(values, present), columns, encoder.categories)


def _unmask(array: np.ndarray) -> np.ndarray:
    """An array for pandas, with text in place of bytes, and None in place of a masked entry."""
    values = np.asarray(array)
    if values.dtype.kind == "S":
        values = values.astype(str)
    if np.ma.is_masked(array):
        values = values.astype(object)
        values[np.ma.getmaskarray(array)] = None
    return values


def _data(x: np.ndarray, observed: np.ndarray, columns: Columns, categories: int) -> Data:
    return Data(torch.from_numpy(x), None if observed.all() else torch.from_numpy(observed), columns, categories, "")
