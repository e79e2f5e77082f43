"""One reader for every kind of user's data."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcnum.circuit.arrays import to_array
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.limits import MAX_CATEGORIES, one_of, whole_number
from pcnum.io.tables.changes import Changes
from pcnum.io.tables.columns import MISSING, Columns
from pcnum.io.tables.data import Data
from pcnum.io.tables.encoder import Encoder
from pcnum.io.tables.files import read_file
from pcnum.io.tables.matching import is_numbering
from pcnum.io.tables.text import Layout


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
    real: Iterable[str | int] = (),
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
        real: Columns to read as real numbers, named as in `drop`. Those with fractions or very many numbers always are.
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
    if separator == r"\t":  # as a shell passes it
        separator = "\t"
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(f"the separator must be one character, not {separator!r}")
    if header is not None:
        header = whole_number("header", int(header) if isinstance(header, bool) else header, 0)
    if categories is not None:
        categories = whole_number("categories", categories, 2, MAX_CATEGORIES)
    one_of("unseen", unseen, ("error", "missing"))
    real = _texts(real)
    if real and circuit is not None:
        raise ValueError("`real` is for a first table; a circuit already says which of its columns are real")

    columns = Columns()
    if circuit is not None and check_circuit(circuit).columns:
        columns = circuit.columns.fitting(circuit.variables, circuit.leaves.sizes)
    elif isinstance(source, Data):
        columns = Columns(missing=source.columns.missing, match_case=source.columns.match_case)
    new_drops = tuple(name for name in _texts(drop) if name not in columns.dropped)
    columns = replace(
        columns,
        missing=columns.missing if missing is None else _texts(missing),
        dropped=(*columns.dropped, *new_drops),
        match_case=columns.match_case if match_case is None else match_case,
    )
    changes = Changes()
    encoder = Encoder(
        columns,
        changes,
        sizes=circuit.leaves.sizes if circuit else None,
        categories=categories,
        real=real,
        allow_unseen=unseen == "missing",
        new_marks=missing is not None,
        new_drops=bool(new_drops),
        count_gaps=not isinstance(source, Data),
    )

    label, lines = "the data frame" if isinstance(source, pd.DataFrame) else "the array", None
    if isinstance(source, Data):
        same_labels = missing is None and match_case is None
        if (
            same_labels
            and categories is None
            and not new_drops
            and not real
            and (circuit is None or _fits(source, circuit.columns))
        ):
            return source
        label, lines = source.label, source.lines
        source = _undo(source, keep_labels=same_labels and circuit is None)
    try:
        if isinstance(source, str | os.PathLike):
            label = Path(source).name
            layout = Layout(separator, header, columns, circuit.variables if circuit else 0)
            source = read_file(Path(source), array, layout, changes)
            if isinstance(source, pd.DataFrame):
                lines = source.index.to_numpy(copy=True)
        elif isinstance(source, pd.DataFrame):
            source = _without_index(source, changes)
        data = encoder.frame(source) if isinstance(source, pd.DataFrame) else encoder.array(to_array(source, "it"))
    except ValueError as error:
        doubt = f". Note that {changes.message('header')}" if changes.total("header") else ""
        raise ValueError(f"cannot read {label}: {error}{doubt}") from error
    changes.warn(label)
    return replace(data, label=label, lines=lines, changes=changes.frame())


def _texts(given: Iterable[str | int]) -> tuple[str, ...]:
    if isinstance(given, str | int | float | np.number):
        return (str(given),)
    return tuple(dict.fromkeys(map(str, given)))


def _without_index(frame: pd.DataFrame, changes: Changes) -> pd.DataFrame:
    """An index is no variable. One that has a name may have been meant as one."""
    for name in frame.index.names:
        if name is not None:
            changes.add("left out", str(name), len(frame), f"the {len(frame):,} cells of the index {name!r}")
    return frame.set_axis(frame.index.to_flat_index().rename(None))


def _fits(data: Data, columns: Columns | None) -> bool:
    """True if reading `data` again by a circuit's columns would change nothing."""
    if columns is None:
        return data.columns.labels is None
    same_marks = set(columns.missing) <= set(data.columns.missing) | set(MISSING)
    same_names = columns.names == data.columns.names if columns.names else columns.dropped == data.columns.dropped
    return columns.labels == data.columns.labels and same_marks and same_names


def _undo(data: Data, keep_labels: bool) -> pd.DataFrame | np.ndarray:
    """The source that gives `data`, to be read again. With `keep_labels`, its labels are declared categories."""
    if not data.columns.names and not data.columns.labels:
        return np.ma.MaskedArray(data.x.cpu().numpy(), False if data.observed is None else ~data.observed.cpu().numpy())
    frame = data.frame()
    labelled = zip(frame.columns, data.columns.labels or (), strict=False)
    return frame.astype({name: object for name, labels in labelled if not keep_labels or is_numbering(labels)})
