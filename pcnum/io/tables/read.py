"""One reader for every kind of user's data, and the table that it returns."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.circuit.arrays import to_array, values_and_mask
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.columns import MISSING, Columns
from pcnum.circuit.limits import MAX_CATEGORIES, MAX_COLUMNS, check_array, one_of, warn, whole_number
from pcnum.io.tables.files import read_file
from pcnum.io.tables.labels import (
    DROP_ADVICE,
    GREY_LEVELS,
    UNSEEN,
    Column,
    Reading,
    counted,
    is_numbering,
    key,
    learn_labels,
    look_up,
    quoted,
    shared_size,
)

CHANGES = ["kind", "column", "number", "detail"]
_REPORTS = {
    "title": "left out above the table: {details}",
    "left out": "left out: {details}",
    "missing": "{cells} read as missing: {details}",
    "unseen": "{cells} unknown to the circuit, and read as missing: {details}",
    "merged": "{cells} merged with another spelling: {details}",
    "identifier": "every row differs in {details}. To leave a column out, give drop=, or --drop",
}


class DataWarning(UserWarning):
    """Reports what was left out of a table, merged or read as missing.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=pcnum.DataWarning):
        ...     data = pcnum.read_data(pd.DataFrame({"pet": ["cat", "?", "dog"]}))
    """


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A table as `read_data` understood it. Every function that takes `x` takes it, and `data[rows]` takes rows.

    Args:
        x: The categories' numbers, as [rows, variables] or as images. A Gaussian leaf's are real numbers.
        observed: A mask that is False at the missing cells, or None if there are none.
        columns: The variables' names and labels.
        categories: The largest number of categories of a variable, or 0 if some variables are real.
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
    changes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CHANGES), kw_only=True)
    reordered: bool = field(default=False, kw_only=True)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | np.ndarray) -> "Data":
        parts = {name: getattr(self, name) for name in ("x", "observed", "lines")}
        return replace(self, **{name: part[rows] for name, part in parts.items() if part is not None})

    def __repr__(self) -> str:
        missing = 0 if self.observed is None else int((~self.observed).sum())
        kind = f"up to {self.categories:,} categories" if self.categories else "with real numbers"
        real = [self.columns.name(place) for place, labels in enumerate(self.columns.labels or ()) if not labels]
        if real and not self.categories:
            kind += f" in {quoted(real)}"
        size = f"{counted(len(self), 'row')} of {counted(math.prod(self.x.shape[1:]), 'variable')}"
        return f"{self.label}: {size}, {kind}, {counted(missing, 'cell')} missing\n{self.columns}"

    def frame(self) -> pd.DataFrame:
        """The table as it was understood: a data frame of labels, with NaN in the missing cells."""
        return self.columns.decode(self.x, self.observed)


SOURCES = (Data, pd.DataFrame, str, os.PathLike)


def read_data(
    source: Any,
    circuit: Circuit | None = None,
    *,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    missing: Iterable[str] | None = None,
    drop: Iterable[str | int] = (),
    match_case: bool | None = None,
    categories: int | None = None,
    real: Iterable[str | int] = (),
    unseen: str = "error",
    array: str | None = None,
) -> Data:
    """Read a file, a data frame or an array as a circuit's variables.

    Whatever is left out, merged or read as missing is counted by column in a `DataWarning`. What could be read in two
    ways is a ValueError that names the option to give.

    Args:
        source: A CSV, NPY, NPZ or IDX file, which may be gzipped; a data frame; an array or tensor; or a `Data`.
        circuit: Read as this circuit's own table was read: columns by their names, and cells by their labels.
        header: The line of a CSV file's header, or 0 if it has none. By default it is found.
        separator: A CSV file's separator. By default it is found.
        decimal: The decimal mark, "." or ",", for numbers such as 1,200 that leave it in doubt.
        missing: The marks of a missing cell, in place of NA, ? and the like. With `[]`, only empty cells are missing.
        drop: The columns to leave out: by name, or counted from 0 if they have no names.
        match_case: Whether letter case tells labels apart. By default it does not, and a doubtful case is an error.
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
    if decimal is not None:
        one_of("decimal", decimal, (".", ","))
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
    reading = Reading(
        columns,
        sizes=circuit.leaves.sizes if circuit else None,
        header=header,
        separator=separator,
        decimal=decimal,
        array=array,
        categories=categories,
        real=real,
        new_drops=new_drops,
        unseen=unseen,
        marks_given=missing is not None,
        case_given=match_case is not None,
        again=isinstance(source, Data),
    )

    label, lines = "the data frame" if isinstance(source, pd.DataFrame) else "the array", None
    if isinstance(source, Data):
        same_labels = missing is None and match_case is None
        same_options = same_labels and categories is None and not new_drops and not real
        if same_options and (circuit is None or _fits(source, circuit.columns)):
            return source
        label, lines = source.label, source.lines
        source = _undo(source, keep_labels=same_labels and circuit is None)
    try:
        if isinstance(source, str | os.PathLike):
            label = Path(source).name
            source = read_file(Path(source), reading)
            lines = source.index.to_numpy(copy=True) if isinstance(source, pd.DataFrame) else None
        elif isinstance(source, pd.DataFrame):
            for name in set(source.index.names) - {None}:
                reading.note("left out", str(name), len(source), f"the index {name!r}")
            source = source.set_axis(source.index.to_flat_index().rename(None))
        if isinstance(source, pd.DataFrame):
            data = _read_frame(source, reading)
        else:
            data = _read_array(to_array(source, "it"), reading)
    except ValueError as error:
        raise ValueError(f"cannot read {label}: {error}") from error
    for kind, report in _REPORTS.items():
        number, details = reading.summary(kind)
        if number:
            warn(f"{label}: {report.format(cells=counted(number, 'cell'), details=details)}", DataWarning)
    return replace(data, label=label, lines=lines, changes=pd.DataFrame(reading.changes, columns=CHANGES))


def _texts(given: Iterable[str | int]) -> tuple[str, ...]:
    if isinstance(given, str | int | float | np.number):
        return (str(given),)
    return tuple(dict.fromkeys(map(str, given)))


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


def variable_places(names: list[str], columns: Columns, variables: int) -> list[int]:
    """The place among `names` of each variable. `variables` is a circuit's number of them, or 0 for a first table.

    Columns are matched by name if both sides have names, and otherwise by position.
    """
    keys = [key(name, columns.match_case) for name in names]
    loose = {key(name) for name in columns.dropped if name not in names}  # a name as it is written drops only itself
    kept = [place for place, name in enumerate(names) if name not in columns.dropped and key(name) not in loose]
    unknown = loose - set(map(key, names))
    if unknown and not variables:
        raise ValueError(f"it has no column {min(unknown)!r} to drop; it has {quoted(names)}")
    for name, count in Counter(keys[place] for place in kept).items():
        if not name:
            raise ValueError(f"column {keys.index('')}, counting from 0, has values but no name; name it or remove it")
        if count > 1:
            raise ValueError(f"{count} columns are named {names[keys.index(name)]!r}")

    wanted = columns.names
    numbers = tuple(map(str, range(len(names))))
    if not wanted and len(names) == variables and set(names) == set(numbers):
        wanted = numbers  # a data frame's own numbers, in any order
    if wanted and not is_numbering(names):
        places = {keys[place]: place for place in kept}
        lacking = [name for name in wanted if key(name, columns.match_case) not in places]
        if lacking:
            raise ValueError(f"it lacks the circuit's columns {quoted(lacking)}; it has {quoted(names)}")
        kept = [places.pop(key(name, columns.match_case)) for name in wanted]
        if places:
            others = [names[place] for place in places.values()]
            raise ValueError(f"the circuit has no column {quoted(others)}; {DROP_ADVICE}")
    elif len(names) == variables:  # the columns that the first table lost are gone already
        kept = list(range(len(names)))
    if variables and len(kept) != variables:
        raise ValueError(f"it has {len(kept):,} columns, but the circuit has {variables:,} variables")
    if not kept:
        raise ValueError("it has no columns")
    return kept


def _read_frame(frame: pd.DataFrame, reading: Reading) -> Data:
    """Messages call a row by the name of the frame's index, as in "line 7"."""
    columns, sizes, names = reading.columns, reading.sizes, list(map(str, frame.columns))
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has {len(names):,} columns, and the limit for a table is {MAX_COLUMNS:,}")
    places = variable_places(names, columns, reading.variables)
    if len(places) == len(names) and set(map(key, reading.new_drops)) & set(map(key, names)):
        raise ValueError(f"the circuit needs all of its {len(names):,} columns, so none can be dropped")
    if not len(frame):
        raise ValueError("it has no rows of data")
    kept = columns.names or tuple(names[place] for place in places)
    if not is_numbering(names) and (sizes is None or not is_numbering(kept)):
        reading.columns = replace(columns, names=kept)
    series = [cells for _, cells in frame.items()]
    table = [Column(name, series[place], reading.decimal) for name, place in zip(kept, places, strict=True)]
    if sizes is None:
        labels, categories = learn_labels(table, reading)
        reading.columns, sizes = replace(reading.columns, labels=labels), np.array(categories)

    x = np.zeros((len(frame), len(table)), _code_type(sizes))
    observed, complaint = np.ones(x.shape, bool), ""
    for variable, column in enumerate(table):
        known, size = reading.columns.labels_of(variable), int(sizes[variable])
        codes = look_up(column, known, size, reading)[column.places]
        observed[:, variable] = np.isfinite(codes)
        x[:, variable] = np.where(observed[:, variable], codes, 0)
        if not complaint and UNSEEN in codes:
            place = column.places[np.argmax(codes == UNSEEN)]
            allowed = f"one of its labels, {quoted(known)}" if known else _allowed(size)
            complaint = f"{column.where(place)} is not {allowed}"
            if size and not known and isinstance(column.cells[place], str):
                complaint += ", and the circuit has no labels for this column (see pcnum.Columns)"
            if not size:
                complaint += ". Mend it, or give the option missing, decimal or drop"
    return replace(_data(x, observed, sizes, complaint, reading), reordered=places != sorted(places))


def _read_array(array: np.ndarray, reading: Reading) -> Data:
    """An array of the categories' own numbers is checked as a whole, and any other is read as a data frame."""
    if not array.ndim:
        raise ValueError(f"it is neither a file, a data frame nor an array, but {array.item()!r:.60}")
    if array.dtype.names:
        return _read_frame(pd.DataFrame({name: _unmask(array[name]) for name in array.dtype.names}), reading)
    if array.dtype.kind in "USO":
        return _read_frame(pd.DataFrame(_unmask(array)), reading)
    if array.ndim < 2 or not array.size:
        raise ValueError(f"its array has the shape {list(array.shape)}, not [rows, variables] or [images, h, w]")
    check_array(array.shape, array.itemsize)
    sides = [side for side in array.shape[1:] if side > 1]
    array = array.reshape(len(array), *sides) if len(sides) == 2 else array.reshape(len(array), -1)
    values, present = values_and_mask(array, "it")

    columns = reading.columns
    needs_labels = bool(any(columns.labels or ()) or columns.dropped or set(columns.missing) - set(MISSING))
    if reading.sizes is None and not reading.categories:
        needs_labels |= bool((values < 0).any() or (values >= GREY_LEVELS).any())
        needs_labels |= values.ndim == 2 and values.dtype.kind == "f" and bool((values > np.floor(values)).any())
    if not needs_labels and not reading.real:
        return _read_numbers(values, present, reading)
    data = _read_frame(pd.DataFrame(_unmask(array.reshape(len(array), -1))), reading)
    if data.x.numel() < array.size:  # columns were dropped, so images have lost their shape
        return data
    observed = None if data.observed is None else data.observed.reshape(array.shape)
    return replace(data, x=data.x.reshape(array.shape), observed=observed)


def _read_numbers(values: np.ndarray, present: np.ndarray | None, reading: Reading) -> Data:
    """Read an array that needs no labels. It is missing at NaN, and where it is not `present`."""
    sizes = np.full(values[0].size, reading.categories or GREY_LEVELS) if reading.sizes is None else reading.sizes
    if values[0].size != len(sizes):
        raise ValueError(f"a row has {values[0].size:,} values, but the circuit has {len(sizes):,} variables")
    sizes = sizes.reshape(values.shape[1:])
    gaps = np.isnan(values) if present is None else np.isnan(values) | ~present
    observed = ~gaps & np.isfinite(values) & ((sizes == 0) | ((values >= 0) & (values < sizes)))
    if values.dtype.kind == "f":
        observed &= (sizes == 0) | (values == np.floor(values))
    unseen, complaint = ~observed & ~gaps, ""
    if gaps.any() and not reading.again:
        _note_columns("missing", gaps, "NaN" if present is None else "masked or NaN", reading)
    if unseen.any():
        _note_columns("unseen", unseen, "not among its values", reading)
        row, *place = map(int, np.unravel_index(unseen.argmax(), unseen.shape))
        value = float(values[row, *place])
        hint = "; if images were scaled to [0, 1], save the original grey levels" if 0 < value < 1 else ""
        complaint = f"the value at {[row, *place]} is {value:.17g}, not {_allowed(sizes[*place])}{hint}"
    x = np.where(observed, values, 0).astype(_code_type(sizes), order="C")
    if reading.sizes is None and not reading.categories:
        sizes = np.array(shared_size(int(x.max())))
    return _data(x, observed, sizes, complaint, reading)


def _note_columns(kind: str, cells: np.ndarray, example: str, reading: Reading) -> None:
    counts = cells.sum(0).ravel()
    for variable in np.flatnonzero(counts).tolist():
        reading.note_cells(kind, reading.columns.name(variable), counts[variable], [example])


def _data(x: np.ndarray, observed: np.ndarray, sizes: np.ndarray, complaint: str, reading: Reading) -> Data:
    """The table, unless there is a `complaint` about a cell that its variable cannot take."""
    if complaint and reading.unseen == "error":
        if reading.variables:
            number, details = reading.summary("unseen")
            complaint += (
                ". To marginalise such cells, give unseen='missing', or --unseen missing; "
                f"that would lose {number:,} of the {x.size:,} cells: {details}"
            )
        raise ValueError(complaint)
    mask = None if observed.all() else torch.from_numpy(observed)
    return Data(torch.from_numpy(x), mask, reading.columns, int(sizes.max()) if sizes.all() else 0, "")


def _allowed(size: int) -> str:
    return f"a whole number from 0 to {size - 1}" if size else "a finite number, written as in -1234.5"


def _code_type(sizes: np.ndarray) -> type[np.generic]:
    if not sizes.all():
        return np.float64
    return np.uint8 if sizes.max() <= 256 else np.int32


def _unmask(array: np.ndarray) -> np.ndarray:
    """An array for pandas, with text in place of bytes, and None in place of a masked entry."""
    values = np.asarray(array)
    if values.dtype.kind == "S":
        values = values.astype(str)
    if np.ma.is_masked(array):
        values = values.astype(object)
        values[np.ma.getmaskarray(array)] = None
    return values.astype(values.dtype.newbyteorder("="), copy=False)
