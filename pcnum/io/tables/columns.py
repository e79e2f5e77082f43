"""What a circuit remembers of its table, so that another one is read the same way."""

import inspect
import math
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pcnum.circuit.arrays import as_numpy, values_and_mask

MISSING = ("NA", "N/A", "#N/A", "NaN", "<NA>", "null", "?")
TRUTHS = {"false": 0, "true": 1}


class DataWarning(UserWarning):
    """Says that data was left out, merged or read as missing, or that it could mean something else.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=pcnum.DataWarning):
        ...     data = pcnum.read_data(pd.DataFrame({"pet": ["cat", "?", "dog"]}))
    """


@dataclass(frozen=True, repr=False)
class Columns:
    """The name of each variable, and the label of each of its categories.

    Args:
        names: One for each variable, or None for a table without a header.
        labels: For each variable, its categories' labels in order. None if the cells are the categories' own numbers.
        missing: The marks of a missing cell. An empty cell is always missing.
        dropped: The columns to leave out of every table.
        match_case: Whether letter case tells labels, and names, apart.

    Example:
        >>> circuit = pcnum.circuit_for(pd.DataFrame({"pet": ["dog", "cat"]}), 2)
        >>> circuit.columns.names, circuit.columns.labels
        (('pet',), (('cat', 'dog'),))
    """

    names: tuple[str, ...] | None = None
    labels: tuple[tuple[str, ...], ...] | None = None
    missing: tuple[str, ...] = MISSING
    dropped: tuple[str, ...] = ()
    match_case: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", _texts("missing", self.missing))
        object.__setattr__(self, "dropped", _texts("dropped", self.dropped))
        if self.names is not None:
            object.__setattr__(self, "names", _texts("names", self.names))
        if self.labels is not None:
            object.__setattr__(self, "labels", tuple(_texts("labels", column) for column in self.labels))

    def __repr__(self) -> str:
        return f"Columns({listing(self.names, 8) if self.names else 'unnamed'})"

    def fitting(self, variables: int, categories: int) -> Self:
        """Check that these columns can describe a circuit of this size.

        Args:
            variables: The circuit's number of variables.
            categories: Its number of categories.
        Returns:
            These same columns. If they do not fit, a ValueError says why.
        Example:
            >>> pcnum.Columns(("pet",), (("cat", "dog"),)).fitting(1, 2)
            Columns(pet)
        """
        for part in (self.names, self.labels):
            if part is not None and len(part) != variables:
                raise ValueError(f"the table has {len(part):,} columns, but the circuit has {variables:,} variables")
        for place, labels in enumerate(self.labels or ()):
            if not 0 < len(labels) <= categories:
                raise ValueError(
                    f"column {self._name(place)!r} has {len(labels):,} labels, but the "
                    f"circuit has {categories:,} categories; pcnum.circuit_for makes one that fits"
                )
        return self

    def decode(self, x: Any, observed: Any = None) -> pd.DataFrame:
        """Turn categories' numbers, such as `sample` draws, into their labels.

        Args:
            x: The numbers, as [rows, variables] or as images. A masked entry is missing.
            observed: A mask shaped like `x`, which is False where a cell is missing.
        Returns:
            A data frame with a column for each variable, and NaN in the missing cells.
        Example:
            >>> pcnum.Columns(("pet",), (("cat", "dog"),)).decode([[1], [0]])["pet"].tolist()
            ['dog', 'cat']
        """
        codes, present = values_and_mask(x, "x")
        codes = codes.reshape(len(codes), math.prod(codes.shape[1:]))
        seen = np.ones(codes.shape, bool) if present is None else present.reshape(codes.shape)
        if observed is not None:
            seen = seen & as_numpy(observed, "observed").astype(bool).reshape(codes.shape)
        names = list(self.names) if self.names else None
        if self.labels is None:
            return pd.DataFrame(codes, columns=names).where(seen)
        if codes.shape[1] != len(self.labels):
            raise ValueError(f"x has {codes.shape[1]:,} variables, but there are {len(self.labels):,} columns")
        columns = {}
        for place, labels in enumerate(self.labels):
            if not np.isin(codes[seen[:, place], place], range(len(labels))).all():
                raise ValueError(f"column {self._name(place)!r} has labels only for the numbers 0 to {len(labels) - 1}")
            numbers = np.where(seen[:, place], codes[:, place].astype(np.float64), -1).astype(np.int64)
            columns[place] = pd.Categorical.from_codes(numbers, pd.Index(labels))
        frame = pd.DataFrame(columns)
        return frame.set_axis(names, axis=1) if names else frame

    @cached_property
    def has_two_readings(self) -> bool:
        """Whether a number can mean one thing in a bare array and another in a table."""
        return bool(self._numeric_marks or self._renumbered)

    def other_reading(self, x: np.ndarray, observed: np.ndarray | None) -> dict[str, int]:
        """Count by column the values of a bare array, [rows, variables], that would mean something else in a table.

        The result is empty if a value is none of its column's labels, since a table could not hold it.
        """
        counts = {}
        for place in range(x.shape[1]) if self._numeric_marks else self._renumbered:
            values = x[:, place] if observed is None else x[observed[:, place], place]
            if self.labels and not any(_number(label) is not None for label in self.labels[place]):
                continue  # a column of text
            differs = np.isin(values, self._numeric_marks)
            if place in self._renumbered:
                codes = self._renumbered[place]
                if not (differs | np.isin(values, list(codes))).all():
                    return {}
                differs |= np.isin(values, [number for number, code in codes.items() if number != code])
            if differs.any():
                counts[self._name(place)] = int(differs.sum())
        return counts

    @cached_property
    def _numeric_marks(self) -> list[float]:
        return [number for number in map(_number, self.missing) if number is not None]

    @cached_property
    def _renumbered(self) -> dict[int, dict[float, int]]:
        """For each variable with a label that is a number other than its category's: the category of each number."""
        found = {}
        for place, labels in enumerate(self.labels or ()):
            codes = {number: code for code, number in enumerate(map(_number, labels)) if number is not None}
            if any(number != code for number, code in codes.items()):
                found[place] = codes
        return found

    def _name(self, place: int) -> str:
        return self.names[place] if self.names else str(place)


def key(text: object, match_case: bool = False) -> str:
    """What two spellings of one name or label have in common."""
    plain = unicodedata.normalize("NFC", " ".join(str(text).split()))
    return plain if match_case else plain.casefold()


def listing(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first `most` texts, and the number of the others."""
    shown = separator.join(texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def warn(message: str) -> None:
    """Give a DataWarning at the line that called pcnum, since Python shows a warning once for each line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("pcnum", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


def _number(label: str) -> float | None:
    try:
        number = float(TRUTHS.get(label.casefold(), label))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _texts(name: str, given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        raise ValueError(f"the columns' {name} must be a list of texts")
    return tuple(given)
