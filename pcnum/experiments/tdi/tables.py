"""The result tables as their readers want them: by pair of data sets, by way of training, and beside the paper's."""

import pandas as pd

from pcnum.circuit.limits import one_of
from pcnum.datasets.catalog import CATALOG, SAMPLE
from pcnum.datasets.photos import PHOTOS
from pcnum.experiments.claim import NOT_RUN, select, span
from pcnum.experiments.tdi.run import METHODS, MONTE_CARLO, PLAIN, STANDARDISED, TDI

SLIDES = pd.DataFrame(
    {"cifar100": [29.3, 64.6, 68.5], "cinic10": [29.9, 66.1, 70.0], "lsun": [30.3, 81.8, 84.9]},
    index=[PLAIN, TDI, MONTE_CARLO],
)
"""The paper's Table 1, which its slides repeat: the areas on outliers, for SVHN."""
TITLES = {name: entry.title for name, entry in CATALOG.items()} | {name: title for name, (title, _) in PHOTOS.items()}
TITLES[SAMPLE] = "Fashion sample"
RECIPE_TITLES = {"tdi": "their recipe", "tdi-script": "their script", "ours": "our recipe"}
RECIPE_TITLES["authors"] = "our recipe at their rate"
AT_THEIR_SIZE = (
    "dataset == 'mnist' and classes == 10 and sums == 20 and train_p in [0, 0.2] and (recipe == 'ours' "
    "or (recipe == 'tdi' and max_epochs == 200) or (recipe == 'tdi-script' and max_epochs == 20))"
)
"""A query for the runs that may decide a claim. A run of their recipe that was cut short is none of them."""
NO_DROPOUT = "plain, trained without dropout"
CURVES = (NO_DROPOUT, PLAIN, TDI, MONTE_CARLO)
"""The paper sets TDI against the first. The other three are one circuit, which was trained with dropout."""


def with_pair(table: pd.DataFrame) -> pd.DataFrame:
    """With a column `pair` that names the inliers and the outliers."""
    inliers, outliers = (table[column].replace(TITLES) for column in ("dataset", "outliers"))
    return table.assign(pair=inliers + " against " + outliers)


def first_seed(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that are shown. The other seeds only say how far a result moves."""
    return select(table, "seed == seed.min()")


def training_names(table: pd.DataFrame) -> pd.Series:
    """Each row's recipe, size and epochs in words, and whatever else but dropout differs between the rows' circuits."""
    names = table["recipe"].replace(RECIPE_TITLES)
    names += ", " + table["sums"].astype(str) + " sums, " + table["max_epochs"].astype(str) + " epochs"
    for column, form in {"dataset": "{}", "classes": "{} classes", "seed": "seed {}", "images": "{:,} images"}.items():
        if column in table and table[column].nunique() > 1:
            names += ", " + table[column].map(lambda value, form=form: form.format(TITLES.get(value, value)))
    return names


def outlier_names(table: pd.DataFrame) -> pd.Series:
    """Each row's set of outliers in words, which say if it is only a part."""
    names = table["outliers"].replace(TITLES)
    if "source" not in table:
        return names
    return names.mask(
        table["source"].str.split(" against ").str[-1].str.contains("(part", regex=False), names + " (part)"
    )


def by_training(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the paper's comparison, with the authors' recipes first.

    The column `training` names a circuit that was trained with dropout, and `curve` is one of `CURVES`. The plain rows
    of its twin without dropout carry the same name.
    """
    if table.empty:
        return table
    order = {recipe: place for place, recipe in enumerate(RECIPE_TITLES)}
    table = table.sort_values("recipe", key=lambda recipes: recipes.map(order), kind="stable")
    several_rates = len(table.query("train_p > 0")[["train_p", "p"]].drop_duplicates()) > 1
    parts = []
    for name, runs in table.groupby(training_names(table), sort=False):
        twin = runs[(runs["train_p"] == 0) & (runs["method"] == PLAIN)].assign(curve=NO_DROPOUT)
        dropped = runs[runs["train_p"] > 0]
        if dropped.empty:
            parts.append(twin.assign(training=name))
        for (train_p, p), rows in dropped.groupby(["train_p", "p"], sort=False):
            rates = f", p = {train_p}" + (f" and then {p}" if p != train_p else "")
            both = pd.concat([twin, rows.assign(curve=rows["method"])])
            parts.append(both.assign(training=f"{name}{rates}" if several_rates else name))
    return pd.concat(parts, ignore_index=True)


def detection_scores(table: pd.DataFrame, standardised: str = "own") -> pd.DataFrame:
    """Summarise the paper's Figures 1 and 3 in numbers.

    Args:
        table: The result table `detection`.
        standardised: Whether the outliers were standardised by their "own" statistics, or as in "training".
    Returns:
        A row of text for each way of training, set of outliers and method. Two numbers are for inliers / outliers.
    Example:
        >>> from pcnum.experiments.tdi.tables import detection_scores
        >>> detection_scores(pd.DataFrame()).empty
        True
    """
    rows = by_training(select(table, f"standardised == {one_of('standardised', standardised, STANDARDISED)!r}"))
    if rows.empty:
        return pd.DataFrame()
    rows = rows.assign(set=outlier_names(rows)).drop_duplicates(["training", "set", "curve"])
    rows = pd.concat([group for _, group in rows.groupby(["training", "set"], sort=False)], ignore_index=True)
    columns = {
        "Accuracy": "{accuracy:.2%}",
        "Area": "{area_in:.1f} / {area_out:.1f}",
        "ROC AUC": "{roc_auc:.3f}",
        "Best threshold": "{best_threshold:.2g}",
        "Errors there, in %": "{error_in:.1f} / {error_out:.1f}",
    }
    names = {"Training": rows["training"], "Outliers": rows["set"], "Method": rows["curve"]}
    return pd.DataFrame(names | {name: rows.apply(form.format_map, axis=1) for name, form in columns.items()})


def rotation_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Give the paper's Figure 4 in numbers.

    Args:
        table: The result table `rotation`.
    Returns:
        A row of text for each way of training and method, with its values at 0, 45 and 90 degrees.
    Example:
        >>> from pcnum.experiments.tdi.tables import rotation_scores
        >>> rotation_scores(pd.DataFrame()).empty
        True
    """
    if table.empty:
        return pd.DataFrame()
    rows = []
    columns = {"Accuracy": ("accuracy", ".1%"), "Entropy": ("entropy", ".2g"), "Deviation": ("deviation", ".2g")}
    for (training, curve), runs in by_training(table).groupby(["training", "curve"], sort=False):
        points, row = runs.groupby("degrees").last().reindex([0, 45, 90]), {"Training": training, "Method": curve}
        for title, (column, form) in columns.items():
            row[title] = ", ".join(NOT_RUN if pd.isna(value) else format(value, form) for value in points[column])
        rows.append(row | ({"Deviation": "–"} if curve in (PLAIN, NO_DROPOUT) else {}))
    return pd.DataFrame(rows)


def accuracy_table(table: pd.DataFrame) -> pd.DataFrame:
    """A row of text for each way of training in the result table `classifiers`, with the range over its seeds."""
    if table.empty:
        return pd.DataFrame()
    rows = []
    for (name, rate), runs in table.groupby([training_names(table.drop(columns="seed")), "train_p"]):
        accuracy = span(runs["test_accuracy"], ".2%")
        rows.append({"Training": name, "Dropout": rate, "Seeds": len(runs), "Test accuracy": accuracy})
    return pd.DataFrame(rows[::-1])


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
        ['plain', 'TDI', 'Monte Carlo']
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
    """Ours for each cell of `SLIDES`, measured the authors' way. NaN where it has not run."""
    areas = pd.DataFrame(index=SLIDES.index, columns=SLIDES.columns, dtype=float)
    if len(table):
        runs = table.query("dataset == 'svhn' and recipe == 'tdi' and standardised == 'own'")
        runs = runs[(runs["method"] == PLAIN) == (runs["train_p"] == 0)]
        areas.update(runs.pivot_table("area_out", "method", "outliers"))
    return areas


def slides_table(table: pd.DataFrame) -> pd.DataFrame:
    """Set the areas of the paper's Table 1, on SVHN, beside ours under the recipe "tdi".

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
        columns[f"{TITLES[name]}, the slides'"] = SLIDES[name].map("{:.1f}".format)
        columns[f"{TITLES[name]}, here"] = ours[name].map("{:.1f}".format).where(ours[name].notna(), NOT_RUN)
    return pd.DataFrame(columns).rename_axis("Method").reset_index()
