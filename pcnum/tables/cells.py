"""A table's cells before they become categories, and what one cell means."""

import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcnum.limits import MAX_CATEGORIES, MAX_COLUMNS
from pcnum.model.columns import Columns

Cell = int | float | str | None
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?\d{1,30})(\.0*|,00?)?")  # "1,000" may be a thousand


def key(text: object, match_case: bool = False) -> str:
    """What two spellings of one name or label have in common."""
    plain = unicodedata.normalize("NFC", " ".join(str(text).split()))
    return plain if match_case else plain.casefold()


def parse(value: Any, missing: Collection[str]) -> Cell:
    """A whole number, another number, text, or None for a missing cell. `missing` comes from `missing_keys`."""
    cell: Cell = (text := str(value).strip())
    if whole := _WHOLE.fullmatch(text):
        cell = int(whole[1])
    elif _NUMBER.fullmatch(text) and math.isfinite(number := float(text)):
        cell = int(number) if number.is_integer() else number
    return None if not text or key(cell) in missing else cell


def missing_keys(columns: Columns) -> set[str]:
    return {key(parse(mark, ())) for mark in columns.missing if mark.strip()}


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class Column(NamedTuple):
    """Its distinct `values`, and each row's place among them, or -1. `declared` values are all categories, in order."""

    places: np.ndarray
    values: Sequence[Any]
    declared: bool = False

    def first_row(self, value: int) -> int:
        return int(np.argmax(self.places == value))

    def take(self, rows: np.ndarray) -> "Column":
        places, used = pd.factorize(self.places[rows])
        return Column(places.astype(self.places.dtype), [self.values[place] for place in used])


@dataclass(frozen=True)
class Cells:
    """`rows` has each row's line in a file, or its label in a data frame."""

    names: list[str] | None
    columns: list[Column]
    rows: Any
    in_file: bool = False

    def where(self, row: int) -> str:
        return f"{'line' if self.in_file else 'row'} {self.rows[row]}"


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns:,} columns, and the limit for a table is {MAX_COLUMNS:,}")


def check_labels(name: str, count: int) -> None:
    if count > MAX_CATEGORIES:
        raise ValueError(
            f"column {name!r} has more than {MAX_CATEGORIES:,} different values, which is the limit; "
            "bin it, or leave it out (drop=, or --drop)"
        )


def frame_cells(frame: pd.DataFrame) -> Cells:
    check_width(frame.shape[1])
    columns = []
    for name, series in frame.items():
        if isinstance(series.dtype, pd.CategoricalDtype):
            columns.append(Column(series.cat.codes.to_numpy(), list(series.cat.categories), True))
            continue
        try:
            places, values = pd.factorize(series)
        except TypeError as error:
            raise ValueError(f"column {name!r} holds something that is no label ({error})") from error
        columns.append(Column(places, values.tolist()))
    names = list(map(str, frame.columns))
    return Cells(None if numbered(names) else names, columns, frame.index)


def numbered(names: Sequence[object]) -> bool:
    """True for the header that pandas gives a table without one."""
    return all(str(name) == str(place) for place, name in enumerate(names))
