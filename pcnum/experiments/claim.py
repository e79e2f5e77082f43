"""A published claim, and the verdict that the results give it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pcnum.experiments.sweep import read_table
from pcnum.io.files import StrPath

NOT_RUN = "not run"
Tables = Callable[[str], pd.DataFrame]


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: str
    notebook: str
    ours: str = ""
    holds: bool | None = None

    @property
    def verdict(self) -> str:
        return NOT_RUN if self.holds is None else "reproduced" if self.holds else "not reproduced"

    def found(self, ours: str, holds: bool | np.bool_) -> "Claim":
        return replace(self, ours=ours, holds=bool(holds))


def judge(results: StrPath, sections: Iterable[Callable[[Tables], Iterable[Claim]]]) -> pd.DataFrame:
    """One row for each claim: the paper's number, ours, the verdict and the notebook."""
    found = [claim for section in sections for claim in section(lambda name: read_table(results, name))]
    rows = [(c.claim, c.paper, c.ours or NOT_RUN, c.verdict, c.notebook) for c in found]
    return pd.DataFrame(rows, columns=["claim", "the paper's", "ours", "verdict", "notebook"])


def select(table: pd.DataFrame, query: str) -> pd.DataFrame:
    return table if table.empty else table.query(query)
