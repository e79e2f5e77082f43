"""The paper's own numbers, from its Tables 2 to 6, and ours beside them."""

from pathlib import Path

import pandas as pd

from pcnum.experiments.claim import NOT_RUN
from pcnum.experiments.noflo.run import with_init

TREES = {"cross": "neighbor", "neighbor": "halves"}
"""From the paper's name for a tree to ours for the one whose likelihoods match it. The docs give the evidence."""

SCHEMES = ["NoFlo", "LogSumExp"]
CELL = ["dataset", "tree", "components", "lr", "scheme"]
SPARSE_HCLT = {"mnist": 1.14, "fashion-mnist": 3.27}  # test bpd in Dang, Liu and Van den Broeck (2022)


def paper_tables() -> pd.DataFrame:
    """One row for each cell. `named_tree` is the paper's name, and `paper_bpd` its mean over five runs."""
    wide = pd.read_csv(Path(__file__).with_name("paper.csv"))
    cells = wide.melt(wide.columns.difference(SCHEMES).tolist(), SCHEMES, "scheme", "paper_bpd", ignore_index=False)
    return cells.sort_index(kind="stable").reset_index(drop=True).assign(tree=lambda t: t["named_tree"].map(TREES))


def paper_gaps() -> pd.DataFrame:
    """The paper's LogSumExp bpd less its NoFlo bpd, as `gap`, for each pair of cells."""
    pairs = paper_tables().pivot(index=["table", "named_tree", *CELL[:-1]], columns="scheme", values="paper_bpd")
    return (pairs["LogSumExp"] - pairs["NoFlo"]).round(2).reset_index(name="gap")


def comparable(density: pd.DataFrame, recipe: str = "paper") -> pd.DataFrame:
    """The runs on the paper's task, with each cell's longest cap on epochs. `cap` is 0 unless it cut a run short."""
    others = ["recipe", "smoothing", "pixels", "categories", "dtype", "seed", "test_bpd", "max_epochs", "stopped_by"]
    runs = with_init(density).reindex(columns=[*CELL, *others, "init"]).query("init == 'uniform'")
    runs = runs.query("recipe == @recipe and (recipe == 'em' or smoothing == 0)")
    runs = runs.query("pixels == '28x28' and categories == 256 and dtype == 'float32'")
    runs = runs[runs["max_epochs"] == runs.groupby([*CELL, "smoothing"])["max_epochs"].transform("max")]
    return runs.assign(cap=runs["max_epochs"].where(runs["stopped_by"] == "max_epochs", 0))


def our_gaps(density: pd.DataFrame) -> pd.DataFrame:
    """Our LogSumExp bpd less our NoFlo bpd, as `ours`, for each seed that ran both, beside the paper's `gap`."""
    runs, cell = comparable(density).query("cap == 0"), CELL[:-1]
    noflo, lse = (runs[runs["scheme"] == name] for name in SCHEMES)
    pairs = noflo.merge(lse, on=[*cell, "seed"]).astype(paper_gaps()[cell].dtypes)
    return paper_gaps().merge(pairs.assign(ours=pairs["test_bpd_y"] - pairs["test_bpd_x"])[[*cell, "seed", "ours"]])


def summarise(density: pd.DataFrame, recipe: str = "paper") -> pd.DataFrame:
    """Each cell's test bpd: its mean and deviation over the seeds."""
    return (
        comparable(density, recipe)
        .groupby([*CELL, "smoothing"], as_index=False)
        .agg(bpd=("test_bpd", "mean"), sd=("test_bpd", "std"), seeds=("test_bpd", "size"), cap=("cap", "max"))
    )


def spread(cell: pd.Series) -> str:
    """A row of `summarise` in words."""
    if pd.isna(cell["bpd"]):
        return NOT_RUN
    seeds = f" ± {cell['sd']:.4f} ({cell['seeds']:.0f} seeds" if cell["seeds"] > 1 else " (1 seed"
    return f"{cell['bpd']:.4f}{seeds}" + (f", stopped at {cell['cap']:.0f} epochs)" if cell["cap"] else ")")


def beside_the_paper(density: pd.DataFrame) -> pd.DataFrame:
    """Every cell of Tables 2 to 6, with ours where it was run."""
    ours = summarise(density)
    cells = paper_tables().merge(ours.astype(paper_tables()[CELL].dtypes), "left", on=CELL)
    return cells.assign(ours=cells.apply(spread, axis=1))


def density_table(density: pd.DataFrame, number: int) -> pd.DataFrame:
    """Set one of the paper's density tables beside our runs.

    Args:
        density: The result table `density`.
        number: The number of the paper's table, from 2 to 6.
    Returns:
        A row for each data set and C, with the paper's two columns and ours.
    Example:
        >>> from pcnum.experiments.noflo.paper import density_table
        >>> from pcnum.publishing.notebook import Results
        >>> density_table(Results()["density"], 3).loc[("mnist", 64), ("the paper's", "NoFlo")].item()
        1.18
    """
    cells = beside_the_paper(density).query("table == @number").rename(columns={"paper_bpd": "the paper's"})
    if cells.empty:
        raise ValueError(f"the paper's density tables are numbered 2 to 6, not {number!r}")
    order = pd.Categorical(cells["dataset"], cells["dataset"].unique())
    table = cells.assign(dataset=order).pivot(index=["dataset", "components"], columns="scheme")
    return table[[(whose, scheme) for whose in ("the paper's", "ours") for scheme in SCHEMES]]
