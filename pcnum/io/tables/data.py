"""A table that has been read."""

import math
import os
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from torch import Tensor

from pcnum.io.tables.changes import Changes, counted, quoted
from pcnum.io.tables.columns import Columns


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
    changes: pd.DataFrame = field(default_factory=lambda: Changes().frame(), kw_only=True)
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
