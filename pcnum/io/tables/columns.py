"""What describes a table: the columns that a circuit remembers, the data, and what reading it changed."""

import math
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from torch import Tensor

from pcnum.circuit.columns import Columns, listing

CHANGES = ["kind", "column", "number", "detail"]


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
        """Show the table as it was understood.

        Returns:
            A data frame of labels, with NaN in the missing cells.
        Example:
            >>> pcnum.read_data(pd.DataFrame({"pet": ["dog", "DOG"]})).frame()["pet"].tolist()
            ['dog', 'dog']
        """
        return self.columns.decode(self.x, self.observed)


SOURCES = (Data, pd.DataFrame, str, os.PathLike)


def key(text: object, match_case: bool = False) -> str:
    """What two spellings of one name or label have in common."""
    plain = unicodedata.normalize("NFC", " ".join(str(text).split()))
    return plain if match_case else plain.casefold()


def is_numbering(names: Sequence[str]) -> bool:
    """True for 0, 1, 2 and so on, which is the header that pandas gives a table without one."""
    return all(name == str(place) for place, name in enumerate(names))


def quoted(texts: Sequence[str], most: int = 8) -> str:
    return listing([repr(text) for text in texts], most)


def counted(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number:,} {thing}s"
