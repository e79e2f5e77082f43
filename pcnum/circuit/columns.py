"""The names and labels that a circuit remembers of the table that it was made for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from pcnum.circuit.arrays import as_numpy, values_and_mask

if TYPE_CHECKING:
    from pcnum.circuit.circuit import Circuit

MISSING = ("NA", "N/A", "#N/A", "NaN", "<NA>", "null", "?")
TRUTHS = {"false": 0, "true": 1}


@dataclass(frozen=True, repr=False)
class Columns:
    """The name of each variable, and the label of each of its categories.

    Args:
        names: One for each variable, or None for a table without a header.
        labels: For each variable, its categories' labels in order, or `()` if its cells are plain numbers. None if
            all cells are.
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

    def fitting(self, variables: int, categories: int | np.ndarray) -> Self:
        """These columns, if they fit so many variables, whose `categories` are one number, or one for each."""
        for part in (self.names, self.labels):
            if part is not None and len(part) != variables:
                raise ValueError(f"the table has {len(part):,} columns, but the circuit has {variables:,} variables")
        sizes = np.broadcast_to(categories, variables)
        for place, labels in enumerate(self.labels or ()):
            if len(labels) > sizes[place]:
                has = f"{sizes[place]:,} categories" if sizes[place] else "a real number there"
                raise ValueError(
                    f"column {self.name(place)!r} has {len(labels):,} labels, but the circuit has {has}; "
                    "pcnum.circuit_for makes one that fits"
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
        described = self.names or self.labels
        if described and codes.shape[1] != len(described):
            raise ValueError(f"x has {codes.shape[1]:,} variables, but there are {len(described):,} columns")
        frame = pd.DataFrame(codes).where(seen)
        if self.labels:
            frame = pd.DataFrame({place: self._labelled(place, frame[place]) for place in range(len(self.labels))})
        return frame.set_axis(list(self.names), axis=1) if self.names else frame

    def name(self, place: int) -> str:
        return self.names[place] if self.names else str(place)

    def labels_of(self, place: int) -> Sequence[str]:
        return self.labels[place] if self.labels else ()

    @cached_property
    def has_two_readings(self) -> bool:
        """Whether a number can mean one thing in a bare array and another in a table."""
        if any(as_number(mark) is not None for mark in self.missing):
            return True
        labelled = (pair for labels in self.labels or () for pair in enumerate(labels))
        return any(as_number(label) not in (None, code) for code, label in labelled)

    def _labelled(self, place: int, codes: pd.Series) -> pd.Series:
        labels = self.labels_of(place)
        if not labels:
            return codes
        codes = codes.astype(np.float64)
        if not codes.dropna().isin(range(len(labels))).all():
            raise ValueError(f"column {self.name(place)!r} has labels only for the numbers 0 to {len(labels) - 1}")
        return pd.Series(pd.Categorical.from_codes(codes.fillna(-1).astype(np.int64), pd.Index(labels)))


def as_number(label: str) -> float | None:
    try:
        number = float(TRUTHS.get(label.casefold(), label))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _texts(name: str, given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        raise ValueError(f"the columns' {name} must be a list of texts")
    return tuple(given)


def listing(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first `most` texts, and the number of the others."""
    shown = separator.join(texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def set_columns(circuit: "Circuit", columns: Columns | None) -> None:
    """Give a circuit its first columns, and take all mass from the categories that have no label."""
    if columns and not circuit.columns:
        circuit.columns, leaves = columns, circuit.leaves
        for logits, variable in zip(leaves.rows(leaves.logits.detach()), leaves.scopes[:, 0].tolist(), strict=True):
            if labels := columns.labels_of(variable):
                logits[len(labels) : leaves.sizes[variable]] = -math.inf
