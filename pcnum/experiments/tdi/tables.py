"""The table of outliers as its readers want it: by pair of data sets, and beside the slides' own."""

import pandas as pd

from pcnum.datasets.catalog import CATALOG, SAMPLE
from pcnum.datasets.photos import PHOTOS
from pcnum.experiments.claim import NOT_RUN
from pcnum.experiments.tdi.run import METHODS, MONTE_CARLO, OURS, PLAIN, TDI

SLIDES = pd.DataFrame(
    {"cifar100": [29.3, 64.6, 68.5], "cinic10": [29.9, 66.1, 70.0], "lsun": [30.3, 81.8, 84.9]},
    index=[PLAIN, TDI, MONTE_CARLO],
)
"""The slides' areas on outliers, for SVHN. Their plain circuit was trained without dropout."""
TITLES = {name: entry.title for name, entry in CATALOG.items()} | {name: title for name, (title, _) in PHOTOS.items()}
TITLES[SAMPLE] = "Fashion sample"


def with_pair(table: pd.DataFrame) -> pd.DataFrame:
    """With a column `pair` that names the inliers and the outliers."""
    inliers, outliers = (table[column].replace(TITLES) for column in ("dataset", "outliers"))
    return table.assign(pair=inliers + " against " + outliers)


def at_training_rate(table: pd.DataFrame, standardised: str = "training") -> pd.DataFrame:
    """The rows whose p is the one that trained the circuit, and not SVHN's, which has a table of its own."""
    if table.empty:
        return table
    return with_pair(table.query("p == train_p and standardised == @standardised and dataset != 'svhn'"))


def pair_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Summarise the scores on each pair of data sets, over the seeds.

    Args:
        table: The result table `outliers`.
    Returns:
        A row of text for each pair and method. Two numbers in a cell are for inliers / outliers.
    Example:
        >>> from pcnum.experiments.tdi.tables import pair_scores
        >>> from pcnum.publishing.notebook import Results
        >>> pair_scores(Results()["outliers"])["Method"].unique().tolist()
        ['plain', 'TDI', 'ours', 'Monte Carlo']
    """
    chosen, rows = at_training_rate(table), []
    if chosen.empty:
        return pd.DataFrame()
    for (pair, method), runs in chosen[chosen["method"].isin(METHODS)].groupby(["pair", "method"], sort=False):
        mean = runs.mean(numeric_only=True)
        row = {
            "Pair": pair,
            "Method": method,
            "Slides' area": f"{mean['area_in']:.1f} / {mean['area_out']:.1f}",
            "ROC AUC": _mean_and_deviation(runs["roc_auc"]),
            "FPR at 95% recall": _mean_and_deviation(runs["fpr_at_95"]),
            "Accuracy": _mean_and_deviation(runs["accuracy"]),
            "Calibration error": f"{mean['calibration_error']:.3f}",
            "Distance": f"{mean['distance_in']:.4f} / {mean['distance_out']:.4f}",
            "Left [0, 1]": f"{mean['left_simplex_in']:.0f} / {mean['left_simplex_out']:.0f}",
        }
        rows.append(row)
    return pd.DataFrame(rows)


def _mean_and_deviation(values: pd.Series) -> str:
    return f"{values.mean():.3f} ± {values.std():.3f}" if len(values) > 1 else f"{values.mean():.3f}"


def svhn_areas(table: pd.DataFrame) -> pd.DataFrame:
    """Ours for each cell of `SLIDES` and for our posterior, measured the authors' way. NaN where it has not run."""
    areas = pd.DataFrame(index=[*SLIDES.index, OURS], columns=SLIDES.columns, dtype=float)
    if len(table):
        runs = table.query("dataset == 'svhn' and standardised == 'own'")
        runs = runs[(runs["method"] == PLAIN) == (runs["train_p"] == 0)]
        areas.update(runs.pivot_table("area_out", "method", "outliers"))
    return areas


def slides_table(table: pd.DataFrame) -> pd.DataFrame:
    """Set the slides' areas for SVHN beside ours.

    Args:
        table: The result table `outliers`.
    Returns:
        A row of text for each method. A cell of ours says "not run" until its job is recorded.
    Example:
        >>> from pcnum.experiments.tdi.tables import slides_table
        >>> slides_table(pd.DataFrame()).iloc[0, :3].tolist()
        ['plain', '29.3', 'not run']
    """
    ours, columns = svhn_areas(table), {}
    for name in SLIDES.columns:
        columns[f"{TITLES[name]}, the slides'"] = SLIDES[name].map("{:.1f}".format).reindex(ours.index, fill_value="–")
        columns[f"{TITLES[name]}, here"] = ours[name].map("{:.1f}".format).where(ours[name].notna(), NOT_RUN)
    return pd.DataFrame(columns).rename_axis("Method").reset_index()
