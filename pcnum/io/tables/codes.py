"""From cells or numbers to categories, with a count of every cell that is merged or read as missing."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pcnum.circuit.limits import block_rows
from pcnum.io.tables.cells import Cell, Cells, Column, Marks, parse
from pcnum.io.tables.changes import Changes
from pcnum.io.tables.columns import TRUTHS, Columns, key
from pcnum.io.tables.labels import is_code, quoted

_MISSING, _UNSEEN = math.inf, -math.inf  # in place of a code; no cell is read as an infinite number


@dataclass(frozen=True)
class Encoder:
    """Reads a table's cells as categories, or as real numbers if `categories` is 0."""

    columns: Columns
    categories: int
    changes: Changes
    allow_unseen: bool = False  # an unknown label is missing, and not an error
    first_table: bool = False  # the labels came from this very table
    new_marks: bool = False  # the user has just named the marks, so they count even where they are labels
    count_gaps: bool = True  # False for a table that is read again, whose gaps have been reported

    def cells(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """The categories [rows, variables], and a mask that is False where a cell is missing."""
        assert cells.names
        shape = len(cells.rows), len(cells.columns)
        x: np.ndarray = np.zeros(shape, _code_type(self.categories))
        observed = np.ones(shape, bool)
        marks, complaint = Marks(self.columns), ""
        for variable, (name, column) in enumerate(zip(cells.names, cells.columns, strict=True)):
            labels = self.columns.labels[variable] if self.columns.labels else ()
            codes, counts = self._codes(column, labels, marks), column.counts()
            missing, unseen = (np.flatnonzero((codes == kind) & (counts > 0)) for kind in (_MISSING, _UNSEEN))
            gaps = len(cells.rows) - counts.sum() if self.count_gaps else 0
            held = [repr(parse(column.values[n])) if str(column.values[n]).strip() else "empty" for n in missing]
            if gaps:
                held.append("empty")
            self.changes.add_cells("missing", name, counts[missing].sum() + gaps, shape[0], list(dict.fromkeys(held)))
            held = [repr(parse(column.values[place])) for place in unseen]
            self.changes.add_cells("unseen", name, counts[unseen].sum(), shape[0], held)
            if held and not complaint:
                allowed = f"one of its labels, {quoted(labels)}" if labels else _allowed(self.categories)
                complaint = f"{cells.where(column.first_row(unseen[0]))}, column {name!r}: {held[0]} is not {allowed}"
            if self.categories:
                self._count_merged(name, column, labels, codes, cells.in_file)
            read = np.append(codes, _MISSING)[column.places]
            observed[:, variable] = np.isfinite(read)
            x[:, variable] = np.where(observed[:, variable], read, 0)
        if complaint and not self.allow_unseen:
            raise ValueError(
                f"{complaint}. To marginalise such cells, give unseen='missing', or --unseen missing; that would lose "
                f"{self.changes.total('unseen'):,} of the {x.size:,} cells: {self.changes.details('unseen')}"
            )
        return x, observed

    def numbers(self, values: np.ndarray, present: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The same for an array of the categories' own numbers, which is missing at NaN and where not `present`."""
        x, observed = np.zeros(values.shape, _code_type(self.categories)), np.empty(values.shape, bool)
        gaps, unseen = np.zeros((2, *values.shape[1:]), np.int64)
        step = block_rows(values[0].size)
        for start in range(0, len(values), step):
            rows = slice(start, start + step)
            block = values[rows].astype(np.float64)
            if present is not None:
                block[~present[rows]] = np.nan
            good = np.isfinite(block)
            if self.categories:
                good = (block >= 0) & (block < self.categories) & (block == np.floor(block))
            bad = ~good & ~np.isnan(block)
            if bad.any() and not self.allow_unseen:
                row, *place = np.argwhere(bad)[0].tolist()
                value = block[row, *place]
                hint = "; if images were scaled to [0, 1], save the original grey levels" if 0 < value < 1 else ""
                allowed = _allowed(self.categories)
                raise ValueError(f"the value at {[start + row, *place]} is {value:g}, not {allowed}{hint}")
            x[rows], observed[rows] = np.where(good, block, 0), good
            gaps += np.isnan(block).sum(0)
            unseen += bad.sum(0)
        if self.count_gaps:
            self._count_columns("missing", gaps, len(x), "NaN" if present is None else "masked or NaN")
        self._count_columns("unseen", unseen, len(x), f"not {_allowed(self.categories)}")
        return x, observed

    def _count_columns(self, kind: str, counts: np.ndarray, rows: int, held: str) -> None:
        for variable in np.flatnonzero(counts):
            name = self.columns.names[variable] if self.columns.names else str(variable)
            self.changes.add_cells(kind, name, counts.flat[variable], rows, [held])

    def _codes(self, column: Column, labels: Sequence[str], marks: Marks) -> np.ndarray:
        """The category of each distinct value. A label's exact spelling wins over other spellings, and over a mark."""
        exact = {label: code for code, label in enumerate(labels)}
        similar: dict[str, float] = {}
        for code, label in enumerate(labels):
            spelling = key(parse(label), self.columns.match_case)
            similar[spelling] = _UNSEEN if spelling in similar else code  # it could be either of two labels
        codes = np.empty(len(column.values))
        for place, value in enumerate(column.values):
            cell = parse(value)
            text = _spelling(value)
            found = exact.get(text, exact.get(text.strip()))
            is_label = found is not None and isinstance(cell, str) and not (self.new_marks and cell in marks)
            if cell is None or (key(cell) in marks.any_case and not is_label and not column.declared):
                codes[place] = _MISSING
            elif found is not None:
                codes[place] = found
            elif labels:
                codes[place] = similar.get(key(cell, self.columns.match_case), _as_truth(cell, similar))
            else:
                number = TRUTHS.get(key(cell), cell)
                fits = is_code(number, self.categories) if self.categories else not isinstance(number, str)
                codes[place] = number if fits else _UNSEEN
        return codes

    def _count_merged(self, name: str, column: Column, labels: Sequence[str], codes: np.ndarray, in_file: bool) -> None:
        """Count the cells that share a category with another spelling, in this table or among a circuit's labels."""
        counts, spellings = column.counts(), [_spelling(value) for value in column.values]
        if in_file and all(text != text.strip() for text in spellings if text):
            spellings = [text.strip() for text in spellings]  # spaces around every cell are the file's layout
        groups = defaultdict(list)
        for place in np.flatnonzero(np.isfinite(codes) & (counts > 0)).tolist():
            groups[int(codes[place])].append(place)
        merged, examples = 0, []
        for code, places in groups.items():
            label = labels[code] if labels else str(code)
            usual = next((place for place in places if spellings[place] == label), None)
            if usual is None and (self.first_table or not labels):
                usual = places[0]
            for place in places:
                if place != usual:
                    merged += counts[place]
                    examples.append(f"{column.values[place]!r} is read as {label!r}")
        self.changes.add_cells("merged", name, merged, len(column.places), examples)


def _spelling(value: Any) -> str:
    """Text as it is written. A number has only one spelling, so the float 2.0 is "2"."""
    return value if isinstance(value, str) else str(parse(value))


def _as_truth(cell: Cell, codes: dict[str, float]) -> float:
    """The category of 1 for True, of True for 1, and likewise for False and 0."""
    for word, number in TRUTHS.items():
        if key(cell) == word:
            return codes.get(str(number), _UNSEEN)
        if cell == number:
            return codes.get(word, codes.get(word.title(), _UNSEEN))
    return _UNSEEN


def _allowed(categories: int) -> str:
    return f"a whole number from 0 to {categories - 1}" if categories else "a finite number"


def _code_type(categories: int) -> type:
    if not categories:
        return np.float64
    return np.uint8 if categories <= 256 else np.int32
