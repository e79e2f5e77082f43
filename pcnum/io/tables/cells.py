"""A table's cells before they become categories, and what one cell means."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pcnum.io.tables.columns import key

Cell = int | float | str | None
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?\d{1,30})(\.0*|,00?)?")  # "1,000" may be a thousand
WITH_COMMA = re.compile(r"[+-]?[\d.]+(,\d+)+(\.\d+)?([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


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

    def __init__(self, missing: Iterable[str], match_case: bool) -> None:
        cells = [parse(mark) for mark in missing if mark.strip()]
        cells += [parse(float(np.float32(cell))) for cell in cells if isinstance(cell, float)]  # as float32 holds it
        marks = list(map(str, cells))
        # Programs write nan, NaN or NAN, but "Na" is sodium.
        self.keys = {key(spelling, match_case) for mark in marks for spelling in (mark, mark.lower(), mark.upper())}
        self.match_case = match_case

    def __contains__(self, cell: Cell) -> bool:
        return cell is None or key(cell, self.match_case) in self.keys


class Column:
    """A column as its distinct `texts`, what they mean (`cells`), their `counts`, and each row's place among them.

    The last text is "", for NaN and None. If the column is `declared`, the others are the categories of a pandas
    Categorical: each is a label, in this order.
    """

    def __init__(self, name: str, series: pd.Series) -> None:
        self.name, self.rows = name, series.index
        self.declared = isinstance(series.dtype, pd.CategoricalDtype)
        places, values = (series.cat.codes.to_numpy(), series.cat.categories) if self.declared else _distinct(series)
        # A number has only one spelling, so the float 2.0 is "2".
        self.texts = [value if isinstance(value, str) else str(parse(value)) for value in values.tolist()] + [""]
        self.cells = [parse(text) for text in self.texts]
        self.places = places.astype(np.min_scalar_type(len(self.texts)))
        self.places[places < 0] = len(values)
        self.counts = np.bincount(self.places, minlength=len(self.texts))

    def with_decimal_commas(self) -> list[Cell]:
        """The `cells`, with 1,5 as a number. That takes a column without points, and a comma that is no thousands'."""
        commas = [text.strip() for text in self.texts if WITH_COMMA.fullmatch(text.strip())]
        if all(map(_THOUSANDS.fullmatch, commas)) or any("." in text for text in self.texts):
            return self.cells
        numbers = (parse(text.replace(",", ".")) for text in self.texts)
        return [cell if isinstance(number, str) else number for cell, number in zip(self.cells, numbers, strict=True)]

    def where(self, place: int) -> str:
        """The first cell that holds `texts[place]`, in words."""
        row = self.rows[int(np.argmax(self.places == place))]
        return f"{self.rows.name or 'row'} {row}, column {self.name!r}"


def _distinct(series: pd.Series) -> tuple[np.ndarray, pd.Index]:
    if pd.api.types.infer_dtype(series).startswith("mixed"):  # True == 1 in Python, so pandas would merge them
        cells = [str(cell) if pd.api.types.is_bool(cell) else cell for cell in series]
        series = pd.Series(cells, dtype=object, name=series.name)
    try:
        return pd.factorize(series)
    except TypeError as error:
        raise ValueError(f"column {series.name!r} holds something that is no label ({error})") from error
