"""From a data frame or an array to a circuit's inputs."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from pcnum.circuit.arrays import values_and_mask
from pcnum.circuit.limits import MAX_COLUMNS, check_array
from pcnum.io.tables.cells import Column
from pcnum.io.tables.changes import DROP_ADVICE, Changes, quoted
from pcnum.io.tables.codes import UNSEEN, count_changes, look_up
from pcnum.io.tables.columns import MISSING, Columns, key
from pcnum.io.tables.data import Data
from pcnum.io.tables.labels import GREY_LEVELS, learn_labels, shared_categories
from pcnum.io.tables.matching import is_numbering, variable_places


@dataclass(frozen=True)
class Encoder:
    """Reads one table, for a circuit or as a first table."""

    columns: Columns
    changes: Changes
    sizes: np.ndarray | None  # each variable's number of values, which is 0 if it is real; None for a first table
    categories: int | None  # what the user asks of a first table
    real: tuple[str, ...]  # the columns of a first table that the user calls real
    allow_unseen: bool  # an unknown label is missing, and not an error
    new_marks: bool  # the user has just named the marks, so they count even where they are labels
    new_drops: bool  # the user has just named columns to drop
    count_gaps: bool  # False for a table that is read again, whose gaps have been reported

    def frame(self, frame: pd.DataFrame) -> Data:
        """Read a data frame. Messages call a row by the name of its index, as in "line 7"."""
        columns, sizes, names = self.columns, self.sizes, list(map(str, frame.columns))
        places, first_table = self._places(names, len(frame)), sizes is None
        kept = columns.names or tuple(names[place] for place in places)
        if not is_numbering(names) and (first_table or not is_numbering(kept)):
            columns = replace(columns, names=kept)
        series = [cells for _, cells in frame.items()]
        table = [Column(name, series[place]) for name, place in zip(kept, places, strict=True)]
        if sizes is None:
            labels, categories = learn_labels(table, columns, self.categories, self.real, self.changes)
            columns, sizes = replace(columns, labels=labels), np.array(categories)

        x = np.zeros((len(frame), len(table)), _code_type(sizes))
        observed, complaint = np.ones(x.shape, bool), ""
        for variable, column in enumerate(table):
            known, size = columns.labels_of(variable), int(sizes[variable])
            codes = look_up(column, known, size, columns, self.new_marks)
            count_changes(column, codes, known, size, self.changes, first_table=first_table, count_gaps=self.count_gaps)
            read = codes[column.places]
            observed[:, variable] = np.isfinite(read)
            x[:, variable] = np.where(observed[:, variable], read, 0)
            if not complaint and UNSEEN in read:
                place = column.places[np.argmax(read == UNSEEN)]
                allowed = f"one of its labels, {quoted(known)}" if known else _allowed(size)
                complaint = f"{column.where(place)}: {column.cells[place]!r} is not {allowed}"
                if size and not known and isinstance(column.cells[place], str):
                    complaint += ", and the circuit has no labels for this column (see pcnum.Columns)"
                if first_table and not size:
                    complaint += f", as the column's others are. Mend it, name it in `missing`, or {DROP_ADVICE}"
        self._refuse_unseen(complaint, x.size)
        return replace(_data(x, observed, columns, sizes), reordered=places != sorted(places))

    def array(self, array: np.ndarray) -> Data:
        """An array of the categories' own numbers is checked as a whole, and any other is read as a data frame."""
        if not array.ndim:
            raise ValueError(f"it is neither a file, a data frame nor an array, but {array.item()!r:.60}")
        if array.dtype.names:
            return self.frame(pd.DataFrame({name: _unmask(array[name]) for name in array.dtype.names}))
        if array.dtype.kind in "USO":
            return self.frame(pd.DataFrame(_unmask(array)))
        if array.ndim < 2 or not array.size:
            raise ValueError(f"its array has the shape {list(array.shape)}, not [rows, variables] or [images, h, w]")
        check_array(array.shape, array.itemsize)
        sides = [side for side in array.shape[1:] if side > 1]
        array = array.reshape(len(array), *sides) if len(sides) == 2 else array.reshape(len(array), -1)
        values, present = values_and_mask(array, "it")

        needs_labels = bool(
            any(self.columns.labels or ()) or self.columns.dropped or set(self.columns.missing) - set(MISSING)
        )
        if self.sizes is None and not self.categories:
            needs_labels |= bool((values < 0).any() or (values >= GREY_LEVELS).any())
            needs_labels |= values.ndim == 2 and values.dtype.kind == "f" and bool((values > np.floor(values)).any())
        if not needs_labels and not self.real:
            return self._numbers(values, present)
        data = self.frame(pd.DataFrame(_unmask(array.reshape(len(array), -1))))
        if data.x.numel() < array.size:  # columns were dropped, so images have lost their shape
            return data
        observed = None if data.observed is None else data.observed.reshape(array.shape)
        return replace(data, x=data.x.reshape(array.shape), observed=observed)

    def _numbers(self, values: np.ndarray, present: np.ndarray | None) -> Data:
        """Read an array that needs no labels. It is missing at NaN, and where it is not `present`."""
        sizes = np.full(values[0].size, self.categories or GREY_LEVELS) if self.sizes is None else self.sizes
        if values[0].size != len(sizes):
            raise ValueError(f"a row has {values[0].size:,} values, but the circuit has {len(sizes):,} variables")
        sizes = sizes.reshape(values.shape[1:])
        gaps = np.isnan(values) if present is None else np.isnan(values) | ~present
        observed = ~gaps & np.isfinite(values) & ((sizes == 0) | ((values >= 0) & (values < sizes)))
        if values.dtype.kind == "f":
            observed &= (sizes == 0) | (values == np.floor(values))
        unseen = ~observed & ~gaps
        if self.count_gaps:
            self._count_columns("missing", gaps, "NaN" if present is None else "masked or NaN")
        if unseen.any():
            self._count_columns("unseen", unseen, "not among its values")
            row, *place = map(int, np.unravel_index(unseen.argmax(), unseen.shape))
            value = float(values[row, *place])
            hint = "; if images were scaled to [0, 1], save the original grey levels" if 0 < value < 1 else ""
            complaint = f"the value at {[row, *place]} is {value:.17g}, not {_allowed(sizes[*place])}{hint}"
            self._refuse_unseen(complaint, values.size)
        x = np.where(observed, values, 0).astype(_code_type(sizes), order="C")
        if self.sizes is None and not self.categories:
            sizes = np.array(shared_categories(int(x.max())))
        return _data(x, observed, self.columns, sizes)

    def _places(self, names: list[str], rows: int) -> list[int]:
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"it has {len(names):,} columns, and the limit for a table is {MAX_COLUMNS:,}")
        places = variable_places(names, self.columns, None if self.sizes is None else len(self.sizes))
        dropped = set(map(key, self.columns.dropped))
        found = Counter(key(name) for name in names if key(name) in dropped)
        if self.new_drops and found and len(places) == len(names):
            raise ValueError(f"the circuit needs all of its {len(names):,} columns, so none can be dropped")
        for name, count in found.items():
            if count > 1:
                self.changes.add("left out", name, count * rows, f"all {count} columns whose name reads as {name!r}")
        if not rows:
            raise ValueError("it has no rows of data")
        return places

    def _count_columns(self, kind: str, cells: np.ndarray, example: str) -> None:
        counts = cells.sum(0).ravel()
        for variable in np.flatnonzero(counts).tolist():
            self.changes.add_cells(kind, self.columns.name(variable), counts[variable], len(cells), [example])

    def _refuse_unseen(self, complaint: str, cells: int) -> None:
        if not complaint or self.allow_unseen:
            return
        if self.sizes is None:
            raise ValueError(complaint)
        raise ValueError(
            f"{complaint}. To marginalise such cells, give unseen='missing', or --unseen missing; that would lose "
            f"{self.changes.total('unseen'):,} of the {cells:,} cells: {self.changes.details('unseen')}"
        )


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


def _data(x: np.ndarray, observed: np.ndarray, columns: Columns, sizes: np.ndarray) -> Data:
    mask = None if observed.all() else torch.from_numpy(observed)
    return Data(torch.from_numpy(x), mask, columns, int(sizes.max()) if sizes.all() else 0, "")
