"""A published claim, and the verdict that the results give it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pcnum.experiments.sweep import read_table
from pcnum.io.files import StrPath

NOT_RUN = "not run"
ReadTable = Callable[[str], pd.DataFrame]


@dataclass(frozen=True)
class Claim:
    """What was claimed, the authors' number and ours. `holds` is None until a result decides it."""

    claim: str
    paper: str
    notebook: str
    ours: str = ""
    holds: bool | None = None

    @property
    def verdict(self) -> str:
        if self.holds is None:
            return NOT_RUN
        return "reproduced" if self.holds else "not reproduced"

    def found(self, ours: str, holds: bool | np.bool_) -> "Claim":
        return replace(self, ours=ours, holds=bool(holds))


def judge(results: StrPath, sections: Iterable[Callable[[ReadTable], Iterable[Claim]]]) -> pd.DataFrame:
    """One row for each claim: the paper's number, ours, the verdict and the notebook."""
    found = [claim for section in sections for claim in section(lambda name: read_table(results, name))]
    rows = [(c.claim, c.paper, c.ours or NOT_RUN, c.verdict, c.notebook) for c in found]
    return pd.DataFrame(rows, columns=["claim", "the paper's", "ours", "verdict", "notebook"])


def select(table: pd.DataFrame, query: str) -> pd.DataFrame:
    """`table.query`, for a table that may be empty and so have no columns."""
    return table if table.empty else table.query(query)


def span(values: pd.Series, form: str) -> str:
    """The range of some numbers in words, such as "0.03 to 0.04". It names any that are NaN."""
    if values.empty:
        return f"({NOT_RUN})"
    known, parts = values.dropna(), []
    if len(known):
        low, high = format(known.min(), form), format(known.max(), form)
        parts.append(low if low == high else f"{low} to {high}")
    if len(known) < len(values):
        parts.append("NaN")
    return " or ".join(parts)
