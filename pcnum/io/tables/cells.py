"""A table's cells before they become categories, and what one cell means."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcnum.circuit.limits import MAX_CATEGORIES, MAX_COLUMNS
from pcnum.io.tables.columns import Columns, key

Cell = int | float | str | None
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?\d{1,30})(\.0*|,00?)?")  # "1,000" may be a thousand


def parse(value: Any) -> Cell:
    """A whole number, another number, text without the spaces around it, or None for an empty cell."""
    text = str(value).strip()
    whole = _WHOLE.fullmatch(text)
    if whole:
        return int(whole[1])
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return int(float(text)) if float(text).is_integer() else float(text)
    return text or None


class Marks:
    """The marks of a missing cell. `cell in marks` is true for a parsed cell that is empty or one of them."""

    def __init__(self, columns: Columns) -> None:
        marks = [str(parse(mark)) for mark in columns.missing if mark.strip()]
        self.match_case = columns.match_case
        self.any_case = {key(mark) for mark in marks}
        # Programs write nan, NaN or NAN, but "Na" is sodium.
        spellings = [spelling for mark in marks for spelling in (mark, mark.lower(), mark.upper())]
        self.keys = {key(spelling, self.match_case) for spelling in spellings}

    def __contains__(self, cell: Cell) -> bool:
        return cell is None or key(cell, self.match_case) in self.keys


class Column(NamedTuple):
    """A column as its distinct `values`, and each row's place among them, which is -1 for NaN and None.

    If it is `declared`, the values are the categories of a pandas Categorical: each is a label, in this order.
    """

    places: np.ndarray
    values: Sequence[Any]
    declared: bool = False

    def first_row(self, place: int) -> int:
        return int(np.argmax(self.places == place))

    def counts(self) -> np.ndarray:
        """How many rows hold each value."""
        return np.bincount(self.places[self.places >= 0], minlength=len(self.values))

    def take(self, rows: np.ndarray) -> "Column":
        places, used = pd.factorize(self.places[rows])
        return Column(places.astype(self.places.dtype), [self.values[place] for place in used])


@dataclass(frozen=True)
class Cells:
    """A table's columns. `rows` has each row's line in a file, or its label in a data frame."""

    names: list[str] | None
    columns: list[Column]
    rows: Any
    in_file: bool = False

    def where(self, row: int) -> str:
        return f"{'line' if self.in_file else 'row'} {self.rows[row]}"


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns:,} columns, and the limit for a table is {MAX_COLUMNS:,}")


def check_label_count(name: str, count: int) -> None:
    if count > MAX_CATEGORIES:
        raise ValueError(
            f"column {name!r} has more than {MAX_CATEGORIES:,} different values, which is the limit; "
            "bin it, or leave it out (drop=, or --drop)"
        )


def frame_cells(frame: pd.DataFrame) -> Cells:
    check_width(frame.shape[1])
    names = list(map(str, frame.columns))
    columns = [_column(str(name), series) for name, series in frame.items()]
    return Cells(None if is_numbering(names) else names, columns, frame.index)


def is_numbering(names: Sequence[str]) -> bool:
    """True for 0, 1, 2 and so on, which is the header that pandas gives a table without one."""
    return all(name == str(place) for place, name in enumerate(names))


def _column(name: str, series: pd.Series) -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return Column(series.cat.codes.to_numpy(), list(series.cat.categories), declared=True)
    if pd.api.types.infer_dtype(series).startswith("mixed"):  # True == 1 in Python, so pandas would merge them
        series = pd.Series([str(cell) if pd.api.types.is_bool(cell) else cell for cell in series], dtype=object)
    try:
        places, values = pd.factorize(series)
    except TypeError as error:
        raise ValueError(f"column {name!r} holds something that is no label ({error})") from error
    return Column(places, values.tolist())
