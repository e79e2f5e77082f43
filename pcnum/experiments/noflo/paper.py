"""The paper's own numbers, from its Tables 2 to 6, and ours beside them."""

from pathlib import Path

import pandas as pd

from pcnum.experiments.claim import INCONCLUSIVE, NOT_REPRODUCED, NOT_RUN, REPRODUCED
from pcnum.experiments.noflo.run import with_init
from pcnum.experiments.noflo.slips import SUSPECT

TREES = {"cross": "neighbor", "neighbor": "halves"}
"""From the paper's name for a tree to ours for the one whose likelihoods match it. The docs give the evidence."""

SCHEMES = ["NoFlo", "LogSumExp"]
PAIR = ["dataset", "tree", "components", "lr"]  # what names a pair of cells, one for each scheme
CELL = [*PAIR, "scheme"]
SETS = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST"}
ROUNDING = 0.005  # bpd; the paper prints two decimals
SPARSE_HCLT = {"mnist": 1.14, "fashion-mnist": 3.27}  # test bpd in Dang, Liu and Van den Broeck (2022)


def paper_tables() -> pd.DataFrame:
    """One row for each cell. `named_tree` is the paper's name, and `paper_bpd` its mean over five runs."""
    pairs = pd.read_csv(Path(__file__).with_name("paper.csv"))
    settings = pairs.columns.difference(SCHEMES).tolist()
    cells = pairs.melt(settings, SCHEMES, var_name="scheme", value_name="paper_bpd", ignore_index=False)
    cells = cells.sort_index(kind="stable").reset_index(drop=True)
    return cells.assign(tree=cells["named_tree"].map(TREES))


def paper_gaps() -> pd.DataFrame:
    """One row for each pair of cells, with the paper's `LogSumExp`, its `NoFlo`, and the `gap` between them."""
    pairs = paper_tables().pivot(index=["table", "named_tree", *PAIR], columns="scheme", values="paper_bpd")
    pairs["gap"] = (pairs["LogSumExp"] - pairs["NoFlo"]).round(2)
    return pairs.rename_axis(columns=None).reset_index()


def prefer_normal(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Of the rows that agree in `keys`, those from the normal start, or the uniform ones if there are none."""
    table = with_init(table)
    normal = table["init"] == "normal"
    group_has_normal = normal.groupby([table[key] for key in keys]).transform("any")
    return table[normal == group_has_normal]


def comparable(density: pd.DataFrame, recipe: str = "paper") -> pd.DataFrame:
    """The runs on the paper's task, with each cell's longest limit on epochs.

    `cut_at` is that limit if it ended the run, and 0 if patience did.
    """
    settings = ["recipe", "smoothing", "pixels", "categories", "dtype", "seed", "max_epochs", "init"]
    scores = ["test_bpd", "correct_bpd", "slip_bpd"]
    runs = with_init(density).reindex(columns=[*CELL, *settings, *scores, "stopped_by"])
    runs = runs.query("recipe == @recipe and (recipe != 'paper' or smoothing == 0)")
    runs = runs.query("pixels == '28x28' and categories == 256 and dtype == 'float32'")
    longest = runs.groupby([*CELL, "smoothing", "init"])["max_epochs"].transform("max")
    runs = runs[runs["max_epochs"] == longest].astype(paper_tables()[CELL].dtypes)
    return runs.assign(cut_at=runs["max_epochs"].where(runs["stopped_by"] == "max_epochs", 0))


def our_gaps(density: pd.DataFrame) -> pd.DataFrame:
    """Our LogSumExp bpd less our NoFlo bpd, as `ours`, for each seed and start that ran both, beside the paper's."""
    runs = comparable(density).query("cut_at == 0")
    noflo, logsumexp = runs.query("scheme == 'NoFlo'"), runs.query("scheme == 'LogSumExp'")
    pairs = noflo.merge(logsumexp, on=[*PAIR, "seed", "init"], suffixes=("_noflo", "_logsumexp"))
    pairs["ours"] = pairs["test_bpd_logsumexp"] - pairs["test_bpd_noflo"]
    return paper_gaps().merge(pairs[[*PAIR, "seed", "init", "ours"]])


def seeds_spread(density: pd.DataFrame) -> float:
    """The largest difference in bpd between two seeds of one cell and start. It is NaN until a cell has two."""
    runs = comparable(density).query("cut_at == 0").merge(paper_tables()[CELL])
    cells = runs.groupby([*CELL, "init"])["test_bpd"].agg(["min", "max", "size"]).query("size > 1")
    return float((cells["max"] - cells["min"]).max())


def summarise(density: pd.DataFrame, recipe: str = "paper") -> pd.DataFrame:
    """The test bpd of each cell and start: its mean and deviation over the seeds."""
    cells = comparable(density, recipe).groupby([*CELL, "smoothing", "init"], as_index=False)
    return cells.agg(
        bpd=("test_bpd", "mean"), sd=("test_bpd", "std"), seeds=("test_bpd", "size"), cut_at=("cut_at", "max")
    )


def in_words(cell: pd.Series) -> str:
    """A row of `summarise` as the text of a table's cell."""
    if pd.isna(cell["bpd"]):
        return NOT_RUN
    number, remarks = f"{cell['bpd']:.4f}", ["1 seed"]
    if cell["seeds"] > 1:
        number, remarks = f"{number} ± {cell['sd']:.4f}", [f"{cell['seeds']:.0f} seeds"]
    if cell["init"] != "normal":
        remarks.append(f"{cell['init']} start")
    if cell["cut_at"]:
        remarks.append(f"stopped at {cell['cut_at']:.0f} epochs")
    return f"{number} ({', '.join(remarks)})"


def beside_the_paper(density: pd.DataFrame) -> pd.DataFrame:
    """Every cell of Tables 2 to 6 with ours: from the normal start, or else from the uniform one, labelled as such."""
    cells = paper_tables().merge(prefer_normal(summarise(density), CELL), "left", on=CELL)
    return cells.assign(ours=cells.apply(in_words, axis=1))


def cell_verdicts(density: pd.DataFrame) -> pd.DataFrame:
    """`beside_the_paper` with a `verdict`, which only a run from the normal start that was not cut short can give."""
    cells, spread = beside_the_paper(density), seeds_spread(density)

    def verdict(cell: pd.Series) -> str:
        if cell["init"] != "normal" or cell["cut_at"] != 0:
            return NOT_RUN
        beyond_rounding = abs(cell["bpd"] - cell["paper_bpd"]) - ROUNDING
        if beyond_rounding <= 0:
            return REPRODUCED
        return NOT_REPRODUCED if beyond_rounding > spread else INCONCLUSIVE

    return cells.assign(verdict=cells.apply(verdict, axis=1))


def slip_table(density: pd.DataFrame) -> pd.DataFrame:
    """Set the paper's two columns beside our correct circuit and our slip, for runs from the normal start.

    Args:
        density: The result table `density`.
    Returns:
        A row for each pair of cells in Tables 2 and 3 at C = 64 on MNIST and Fashion-MNIST, and for any other that
        has run. `LogSumExp` and `NoFlo` are the paper's bpd. `correct` is our mean over the `runs` that a correct
        scheme trained, and `slip` scores the same weights with `SumInThreeWay`. `trained_with_slip` is from runs that
        the slip both trained and scored. What has not run is NaN, and runs that were cut short are left out.
    Example:
        >>> from pcnum.experiments.noflo.paper import slip_table
        >>> slip_table(pd.DataFrame())[["dataset", "LogSumExp", "NoFlo", "correct"]].values[0].tolist()
        ['mnist', 1.22, 1.18, nan]
    """
    runs = comparable(density).query("init == 'normal' and cut_at == 0")
    correct = runs[runs["scheme"].isin(SCHEMES)].groupby(PAIR)
    wrong = runs[runs["scheme"] == SUSPECT.name].groupby(PAIR)
    ours = correct.agg(runs=("test_bpd", "size"), correct=("test_bpd", "mean"), slip=("slip_bpd", "mean"))
    table = paper_gaps().join(ours, on=PAIR).join(wrong["test_bpd"].mean().rename("trained_with_slip"), on=PAIR)
    main = (table["table"] <= 3) & (table["components"] == 64) & table["dataset"].isin(SETS)
    table = table[main | table["correct"].notna() | table["trained_with_slip"].notna()]
    table = table.assign(other=~main).sort_values(
        ["other", "tree", "dataset", "table", "components"], ascending=[True, False, False, True, True]
    )
    return table.drop(columns="other").reset_index(drop=True)


def density_table(density: pd.DataFrame, number: int) -> pd.DataFrame:
    """Set one of the paper's density tables beside our runs.

    Args:
        density: The result table `density`.
        number: The number of the paper's table, from 2 to 6.
    Returns:
        A row for each data set and C, with the paper's two columns and ours. A cell without a run from the
        normal start shows the uniform one and says so, or else says "not run".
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
