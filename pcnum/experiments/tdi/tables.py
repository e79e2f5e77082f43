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


def named(table: pd.DataFrame) -> pd.DataFrame:
    """With a column `pair` that names the inliers and the outliers."""
    inliers, outliers = (table[column].replace(TITLES) for column in ("dataset", "outliers"))
    return table.assign(pair=inliers + " against " + outliers)


def usual(table: pd.DataFrame, standardised: str = "training") -> pd.DataFrame:
    """The rows whose p is the one that trained the circuit, and not SVHN's, which has a table of its own."""
    if table.empty:
        return table
    return named(table[(table["p"] == table["train_p"]) & (table["standardised"] == standardised)]).query(
        "dataset != 'svhn'"
    )


def pair_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row of text for each pair and method."""
    chosen, rows = usual(table), []
    for (pair, method), runs in chosen.groupby(["pair", "method"], sort=False) if len(chosen) else ():
        if method not in METHODS:
            continue
        mean = runs.mean(numeric_only=True)

        def spread(column: str, runs: pd.DataFrame = runs) -> str:
            return f"{runs[column].mean():.3f}" + (f" ± {runs[column].std():.3f}" if len(runs) > 1 else "")

        rows.append({
            "Pair": pair, "Method": method, "Slides' area": f"{mean['area_in']:.1f} / {mean['area_out']:.1f}",
            "ROC AUC": spread("roc_auc"), "FPR at 95% recall": spread("fpr_at_95"), "Accuracy": spread("accuracy"),
            "Calibration error": f"{mean['calibration_error']:.3f}",
            "Distance": f"{mean['distance_in']:.4f} / {mean['distance_out']:.4f}",
            "Left [0, 1]": f"{mean['left_simplex_in']:.0f} / {mean['left_simplex_out']:.0f}",
        })  # fmt: skip
    return pd.DataFrame(rows)


def svhn_areas(table: pd.DataFrame) -> pd.DataFrame:
    """Ours for each cell of `SLIDES` and for our posterior, measured the authors' way. NaN where it has not run."""
    areas = pd.DataFrame(index=[*SLIDES.index, OURS], columns=SLIDES.columns, dtype=float)
    if len(table):
        runs = table.query("dataset == 'svhn' and standardised == 'own'")
        runs = runs[(runs["method"] == PLAIN) == (runs["train_p"] == 0)]
        areas.update(runs.pivot_table("area_out", "method", "outliers"))
    return areas


def slides_table(table: pd.DataFrame) -> pd.DataFrame:
    ours, columns = svhn_areas(table), {}
    for name in SLIDES.columns:
        columns[f"{TITLES[name]}, the slides'"] = SLIDES[name].map("{:.1f}".format).reindex(ours.index, fill_value="–")
        columns[f"{TITLES[name]}, here"] = ours[name].map("{:.1f}".format).where(ours[name].notna(), NOT_RUN)
    return pd.DataFrame(columns).rename_axis("Method").reset_index()
