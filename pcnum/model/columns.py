"""What a circuit remembers of its table, so that another one is read the same way."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

MISSING = ("NA", "N/A", "#N/A", "NaN", "<NA>", "null", "?")


@dataclass(frozen=True, repr=False)
class Columns:
    """Each variable's name, and the label of each of its categories.

    `names` is None for a table without a header, and `labels` is None if the cells are the categories' own numbers.
    A cell that is empty or in `missing` is marginalised. The columns `dropped` are no variables.
    """

    names: tuple[str, ...] | None = None
    labels: tuple[tuple[str, ...], ...] | None = None
    missing: tuple[str, ...] = MISSING
    dropped: tuple[str, ...] = ()
    match_case: bool = False

    def __post_init__(self) -> None:
        fields = {name: _texts(name, getattr(self, name)) for name in ("missing", "dropped")}
        fields |= {} if self.names is None else {"names": _texts("names", self.names)}
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if self.labels is not None:
            object.__setattr__(self, "labels", tuple(_texts("labels", column) for column in self.labels))

    def __repr__(self) -> str:
        return f"Columns({', '.join(self.names[:8]) + ', ...' * (len(self.names) > 8) if self.names else 'unnamed'})"

    def fitting(self, variables: int, categories: int) -> Self:
        """Itself, if it can describe a circuit of this size."""
        for part in (self.names, self.labels):
            if part is not None and len(part) != variables:
                raise ValueError(f"the table has {len(part):,} columns, but the circuit has {variables:,} variables")
        for place, labels in enumerate(self.labels or ()):
            if not 0 < len(labels) <= categories:
                raise ValueError(
                    f"column {self.names[place] if self.names else place!r} has {len(labels):,} labels, but the "
                    f"circuit has {categories:,} categories; pcnum.circuit_for makes one that fits"
                )
        return self

    def decode(self, x: Any, observed: Any = None) -> pd.DataFrame:
        """Categories, such as `sample` draws, as a data frame of their labels."""
        codes = np.asarray(x.cpu() if hasattr(x, "cpu") else x)
        codes = codes.reshape(len(codes), int(np.prod(codes.shape[1:])))
        seen = np.ones(codes.shape, bool) if observed is None else np.asarray(observed).reshape(codes.shape)
        if self.labels is None:
            return pd.DataFrame(codes, columns=self.names and list(self.names)).where(seen)
        columns = zip(np.where(seen, codes.astype(np.int64), -1).T, self.labels, strict=True)
        frame = pd.DataFrame(dict(enumerate(pd.Categorical.from_codes(c, pd.Index(labels)) for c, labels in columns)))
        return frame.set_axis(list(self.names), axis=1) if self.names else frame


def _texts(name: str, given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        raise ValueError(f"the columns' {name} must be a list of texts")
    return tuple(given)
