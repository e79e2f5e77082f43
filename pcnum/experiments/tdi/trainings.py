"""Which of several trained circuits a figure shows, and which decides a claim.

As in the authors' code, TDI on a circuit that was trained with dropout is set against the plain pass of a twin that
was trained without. Such a pair is one *training*.
"""

from collections.abc import Callable, Sequence

import pandas as pd

from pcnum.datasets.catalog import CATALOG, SAMPLE
from pcnum.datasets.photos import PHOTOS
from pcnum.experiments.experiment import INCONCLUSIVE
from pcnum.plots.style import NothingToDraw, origin, require
from pcnum.uncertainty.comparison import MONTE_CARLO, PLAIN, TDI

METHODS = [PLAIN, TDI, MONTE_CARLO]
NO_DROPOUT = "plain, trained without dropout"
LEARNED = 0.9  # the accuracy on MNIST below which a circuit cannot stand for the paper's
TITLES = {name: entry.title for name, entry in CATALOG.items()} | {name: title for name, (title, _) in PHOTOS.items()}
TITLES[SAMPLE] = "Fashion sample"
_RECIPES = {"tdi": "their recipe", "tdi-script": "their script", "ours": "our recipe"}  # in the order of their say
_AT_THEIR_SIZE = (  # a run of their recipe that was cut short decides nothing
    "dataset == 'mnist' and classes == 10 and sums == 20 and train_p in [0, 0.2] and (recipe == 'ours' "
    "or (recipe == 'tdi' and max_epochs == 200) or (recipe == 'tdi-script' and max_epochs == 20))"
)

Curves = dict[str, pd.DataFrame]
"""A training's rows for `NO_DROPOUT` and for each method, indexed by the set of outliers or by the angle."""


def training_names(table: pd.DataFrame) -> pd.Series:
    """Each row's recipe, size and epochs in words, and whatever else but dropout differs between the rows' circuits."""
    names = table["recipe"].map(lambda recipe: _RECIPES.get(recipe, f"the recipe “{recipe}”"))
    names += ", " + table["sums"].astype(str) + " sums, " + table["max_epochs"].astype(str) + " epochs"
    for column, form in {"dataset": "{}", "classes": "{} classes", "seed": "seed {}", "images": "{:,} images"}.items():
        if table[column].nunique() > 1:
            names += ", " + table[column].map(lambda value, form=form: form.format(TITLES.get(value, value)))
    return names


def last_run(table: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """The rows that have the same `settings` as the last one."""
    require(table)
    return table[(table[list(settings)] == table[list(settings)].iloc[-1]).all(axis=1)]


def by_training(table: pd.DataFrame) -> pd.DataFrame:
    """The first seed's rows, with a column `training`, the authors' recipes first. A twin's method is `NO_DROPOUT`."""
    table, order = table.query("seed == seed.min()"), {recipe: place for place, recipe in enumerate(_RECIPES)}
    table = table.sort_values("recipe", key=lambda recipes: recipes.map(order), kind="stable")
    several_rates = len(table.query("train_p > 0")[["train_p", "p"]].drop_duplicates()) > 1
    parts = []
    for name, runs in table.groupby(training_names(table), sort=False):
        twin = runs[(runs["train_p"] == 0) & (runs["method"] == PLAIN)].assign(method=NO_DROPOUT)
        dropped = runs[runs["train_p"] > 0]
        if dropped.empty:
            parts.append(twin.assign(training=name))
        for (train_p, p), rows in dropped.groupby(["train_p", "p"], sort=False):
            rates = f", p = {train_p}" + (f" and then {p}" if p != train_p else "")
            parts.append(pd.concat([twin, rows]).assign(training=f"{name}{rates}" if several_rates else name))
    return pd.concat(parts, ignore_index=True)


def shown(table: pd.DataFrame) -> pd.DataFrame:
    """The one training that a figure shows: the paper's own on SVHN, or else the one that decides the claims."""
    choices = [table.query("dataset == 'svhn' and recipe == 'tdi'"), table.query(_AT_THEIR_SIZE), table]
    rows = by_training(next(rows for rows in choices if len(rows)))
    trainings, passed_over = [runs for _, runs in rows.groupby("training", sort=False)], ""
    for runs in trainings:
        accuracy = runs.groupby("method")["accuracy"].max().min()
        if accuracy >= LEARNED:
            return runs.assign(passed_over=passed_over)
        passed_over += f" With {runs['training'].iloc[0]}, the accuracy is only {accuracy:.0%}, so that is not drawn."
    return trainings[0]


def judged(
    table: pd.DataFrame, case: str, needs: Sequence[str], evidence: Callable[[Curves], tuple[str, str]]
) -> tuple[str, str]:
    """The `evidence` of the first training at their size that has learned, and has the curves that it `needs`."""
    table, undecided = table.query(_AT_THEIR_SIZE), []
    require(table)
    for training, runs in by_training(table).groupby("training", sort=False):
        curves = {name: runs[runs["method"] == name].groupby(case).last() for name in needs}
        shared = [value for value in curves[needs[0]].index if all(value in rows.index for rows in curves.values())]
        if not shared:
            continue
        text, verdict = evidence({name: rows.loc[shared] for name, rows in curves.items()})
        text = f"On MNIST with {str(training).partition(',')[0]}, {text}"
        accuracy = min(rows["accuracy"].max() for rows in curves.values())
        if accuracy >= LEARNED:
            return text, verdict
        undecided.append(f"{text}, at only {accuracy:.0%} accuracy")
    if not undecided:
        raise NothingToDraw("no training has the runs that the claim needs")
    return undecided[0], INCONCLUSIVE


def seeds_range(table: pd.DataFrame, column: str, case: str) -> pd.Series:
    """How far the seeds alone move TDI's `column` under our recipe, in each `case`. NaN with only one seed."""
    table = table.query(_AT_THEIR_SIZE)
    runs = table.query("recipe == 'ours' and train_p > 0 and p == train_p and method == 'TDI'").groupby(case)
    spread = (runs[column].max() - runs[column].min()).where(runs["seed"].nunique() > 1)
    return spread.reindex(sorted(table[case].unique()))


def setting(rows: pd.DataFrame) -> str:
    """The end of a caption: how the circuit was trained, on what data and hardware, and why no other is drawn."""
    name = rows["training"].iloc[0] if "training" in rows else training_names(rows).iloc[0]
    rate = "" if "p = " in name else f", p = {rows['train_p'].max():g}"
    return f"Trained with {name}{rate} ({origin(rows)}).{rows.iloc[0].get('passed_over', '')}"
