"""The record of what reading a table left out, merged or took as missing, and the warnings made of it."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from pcnum.circuit.notices import warn

DROP_ADVICE = "leave it out (drop=, or --drop)"
HEADER_ADVICE = "give the header's line, or 0 if there is none (header=, or --header)"
_MESSAGES = {
    "title": "{details}. If that is wrong, " + HEADER_ADVICE,
    "header": "{details}. To settle it, " + HEADER_ADVICE,
    "left out": "it leaves out {details}",
    "missing": "{cells} read as missing: {details}. Besides empty cells, missing= (or --missing) says what is missing",
    "unseen": "{cells} unknown to the circuit, and read as missing: {details}. A likelihood of fewer cells is higher",
    "merged": "{cells} merged with another spelling: {details}. "
    "To keep spellings apart, use declared categories, or match_case=True (--match-case) for letter case",
    "among numbers": "{details}. Such text is read as a label; if it marks a missing cell, say so (missing=, or "
    "--missing)",
    "several lines": "{details}. Is a quote astray?",
    "identifier": "{details}. Leave out an identifier (drop=, or --drop)",
    "footnote": "{details}. If it is a footnote, remove it",
}


class DataWarning(UserWarning):
    """Says that data was left out, merged or read as missing, or that it could mean something else.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=pcnum.DataWarning):
        ...     data = pcnum.read_data(pd.DataFrame({"pet": ["cat", "?", "dog"]}))
    """


class Change(NamedTuple):
    """`number` counts the cells of `column`, or whole lines if `column` is None."""

    kind: str
    column: str | None
    number: int
    detail: str


class Changes:
    """Collects the changes while a table is read, so that each kind makes one warning."""

    def __init__(self) -> None:
        self.found: list[Change] = []

    def add(self, kind: str, column: str | None, number: int, detail: str) -> None:
        if number:
            self.found.append(Change(kind, column, int(number), detail))

    def add_cells(self, kind: str, column: str, number: int, rows: int, examples: list[str]) -> None:
        """Record `number` of a column's `rows` cells, with examples of what they held."""
        amount = f"all {rows:,}" if number == rows > 1 else f"{number:,}"
        self.add(kind, column, number, f"{amount} in column {column!r} ({listing(list(dict.fromkeys(examples)), 3)})")

    def details(self, kind: str) -> str:
        """The changes of one kind in words, with the largest first."""
        changes = sorted((change for change in self.found if change.kind == kind), key=lambda change: -change.number)
        return listing([change.detail for change in changes], 10, "; ")

    def total(self, kind: str) -> int:
        return sum(change.number for change in self.found if change.kind == kind)

    def message(self, kind: str) -> str:
        cells = "1 cell is" if self.total(kind) == 1 else f"{self.total(kind):,} cells are"
        return _MESSAGES[kind].format(cells=cells, details=self.details(kind))

    def warn(self, source: str) -> None:
        for kind in _MESSAGES:
            if self.total(kind):
                warn(f"{source}: {self.message(kind)}", DataWarning)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.found, columns=list(Change._fields))


def listing(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first `most` texts, and the number of the others."""
    shown = separator.join(texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def quoted(texts: Sequence[str], most: int = 8) -> str:
    return listing([repr(text) for text in texts], most)


def counted(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number:,} {thing}s"
