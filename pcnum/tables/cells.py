"""A table's cells before they become categories, and what one cell means."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcnum.limits import MAX_COLUMNS

Cell = int | float | str | None
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?\d{1,30})(\.0*|,00?)?")  # "1,000" may be a thousand


def key(text: object, match_case: bool = False) -> str:
    """What two spellings of one name or label have in common."""
    plain = unicodedata.normalize("NFC", " ".join(str(text).split()))
    return plain if match_case else plain.casefold()


def parse(value: Any, missing: Collection[str]) -> Cell:
    """A whole number, another number, text, or None for a missing cell. `missing` holds keys."""
    text = str(value).strip()
    if not text or key(text) in missing:
        return None
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        return text
    if number.is_integer():
        return None if str(int(number)) in missing else int(number)
    return number


class Column(NamedTuple):
    """Its distinct `values`, and each row's place among them, or -1. `declared` values are all categories, in order."""

    places: np.ndarray
    values: Sequence[Any]
    declared: bool = False

    def first_row(self, value: int) -> int:
        return int(np.argmax(self.places == value))


@dataclass(frozen=True)
class Cells:
    """`where` turns a row's index into words."""

    names: list[str] | None
    columns: list[Column]
    where: Callable[[int], str]


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns:,} columns, and the limit for a table is {MAX_COLUMNS:,}")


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
    return Cells(None if numbered(names) else names, columns, lambda row: f"row {frame.index[row]}")


def numbered(names: Sequence[object]) -> bool:
    """True for the header that pandas gives a table without one."""
    return all(str(name) == str(place) for place, name in enumerate(names))
