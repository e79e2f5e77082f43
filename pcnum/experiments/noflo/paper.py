"""The paper's own numbers, from its Tables 2 to 6, and which of our runs stand beside them."""

from pathlib import Path

import pandas as pd

from pcnum.datasets.catalog import CATALOG, SAMPLE
from pcnum.experiments.experiment import NOT_RUN, Results
from pcnum.plots.style import PAPER

TREES = {"cross": "neighbor", "neighbor": "halves"}
"""From the paper's name for a tree to ours for the one whose likelihoods match it. The docs give the evidence."""

SCHEMES = ["NoFlo", "LogSumExp"]
PAIR = ["dataset", "tree", "components", "lr"]  # what names a pair of cells, one for each scheme
ROUNDING = 0.005  # bpd; the paper prints two decimals
BPD = "test bits per dimension"
BAND = {"color": PAPER, "alpha": 0.25, "linewidth": 6, "solid_capstyle": "butt"}  # the paper's numbers, in a legend
TITLES = {name: entry.title for name, entry in CATALOG.items()} | {SAMPLE: "Fashion-MNIST sample"}


def paper_pairs() -> pd.DataFrame:
    """One row for each pair of cells, with the paper's `NoFlo`, its `LogSumExp`, and the `gap` between them."""
    pairs = pd.read_csv(Path(__file__).with_name("paper.csv"))
    return pairs.assign(tree=pairs["named_tree"].map(TREES), gap=(pairs["LogSumExp"] - pairs["NoFlo"]).round(2))


def paper_cells() -> pd.DataFrame:
    """One row for each cell. `paper_bpd` is the paper's mean over five runs."""
    return paper_pairs().melt(["table", *PAIR], SCHEMES, var_name="scheme", value_name="paper_bpd")


def finished_runs(results: Results, schemes: list[str] = SCHEMES) -> pd.DataFrame:
    """The runs that may stand in a cell: the paper's task and recipe, from the normal start, ended by patience."""
    task = {"pixels": "28x28", "categories": 256, "dtype": "float32", "recipe": "paper", "smoothing": 0}
    return results.rows("density", scheme=schemes, init="normal", stopped_by="patience", **task)


def mean(values: pd.Series) -> float:
    """The mean over some runs, which does not hide one that gave NaN."""
    return values.mean(skipna=False)


def numbers(values: pd.Series, form: str) -> pd.Series:
    """A column of a table, as text. A cell without a run says so."""
    return values.map(lambda value: NOT_RUN if pd.isna(value) else format(value, form))


def cell_names(pairs: pd.DataFrame) -> dict[str, pd.Series]:
    """The first columns of a table of the paper's cells."""
    return {"Table": pairs["table"], "Data set": pairs["dataset"].replace(TITLES), "C": pairs["components"]}
