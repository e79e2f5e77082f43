"""Which of several trained circuits a figure shows. The same one decides the figure's claims.

As in the authors' code, TDI on a circuit that was trained with dropout is set against the plain pass of a twin that
was trained without. Such a pair, with all its seeds, is one *training*.
"""

from collections.abc import Mapping, Sequence

import pandas as pd

from pcnum.datasets.catalog import CATALOG, SAMPLE
from pcnum.datasets.photos import PARTS, PHOTOS
from pcnum.experiments.experiment import INCONCLUSIVE, effect_verdict, overall
from pcnum.plots.style import origin, require
from pcnum.uncertainty.comparison import MONTE_CARLO, PLAIN, TDI

METHODS = [PLAIN, TDI, MONTE_CARLO]
NO_DROPOUT = "plain, trained without dropout"
LEARNED = 0.9  # the accuracy on MNIST below which a circuit cannot stand for the paper's
TITLES = {name: entry.title for name, entry in CATALOG.items()} | {name: title for name, (title, _) in PHOTOS.items()}
TITLES |= {part: f"{TITLES[whole]} (part)" for part, whole in PARTS.items()} | {SAMPLE: "Fashion sample"}
_RECIPES = {"tdi": "their recipe", "tdi-script": "their script", "ours": "our recipe"}  # in the order of their say
_LIKE_THE_PAPERS = (  # the nearest first. A run that was cut short decides nothing.
    "dataset == 'svhn' and recipe == 'tdi'",
    "dataset == 'svhn-part' and classes == 10 and sums == 20 and train_p in [0, 0.1] and max_epochs >= 40",
    "dataset == 'mnist' and classes == 10 and sums == 20 and train_p in [0, 0.2] and (recipe == 'ours' "
    "or (recipe == 'tdi' and max_epochs == 200) or (recipe == 'tdi-script' and max_epochs == 20))",
)


def training_names(table: pd.DataFrame) -> pd.Series:
    """Each row's recipe, size and epochs in words, and what else differs between the rows but dropout and the seed."""
    names = table["recipe"].map(lambda recipe: _RECIPES.get(recipe, f"the recipe “{recipe}”"))
    names += ", " + table["sums"].astype(str) + " sums, " + table["max_epochs"].astype(str) + " epochs"
    for column, form in {"dataset": "{}", "classes": "{} classes", "images": "{:,} images"}.items():
        if table[column].nunique() > 1:
            names += ", " + table[column].map(lambda value, form=form: form.format(TITLES.get(value, value)))
    return names


def last_run(table: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """The rows that have the same `settings` as the last one."""
    require(table)
    return table[(table[list(settings)] == table[list(settings)].iloc[-1]).all(axis=1)]


def first_seed(table: pd.DataFrame) -> pd.DataFrame:
    return table.query("seed == seed.min()")


def by_training(table: pd.DataFrame) -> pd.DataFrame:
    """The rows with a column `training`, the authors' recipes first. A twin's method is `NO_DROPOUT`."""
    order = {recipe: place for place, recipe in enumerate(_RECIPES)}
    table = table.sort_values("recipe", key=lambda recipes: recipes.map(order), kind="stable")
    parts = []
    for name, runs in table.groupby(training_names(table), sort=False):
        twin = runs[(runs["train_p"] == 0) & (runs["method"] == PLAIN)].assign(method=NO_DROPOUT)
        dropped = runs[runs["train_p"] > 0]
        if dropped.empty:
            parts.append(twin.assign(training=f"{name}, p = 0"))
        for (train_p, p), rows in dropped.groupby(["train_p", "p"], sort=False):
            rates = f"p = {train_p}" + (f" and then {p}" if p != train_p else "")
            parts.append(pd.concat([twin, rows]).assign(training=f"{name}, {rates}"))
    return pd.concat(parts, ignore_index=True)


def shown(table: pd.DataFrame) -> pd.DataFrame:
    """The training that is most like the paper's. On MNIST, that is the first one that has learned."""
    like = _like_the_papers(table)
    rows = by_training(like if len(like) else table)
    trainings, passed_over = [runs for _, runs in rows.groupby("training", sort=False)], ""
    for runs in trainings:
        if _accuracy(runs) >= LEARNED:
            return runs.assign(passed_over=passed_over)
        passed_over += (
            f" With {runs['training'].iloc[0]}, the accuracy is only {_accuracy(runs):.0%}, so that is not drawn."
        )
    return trainings[0]


def _like_the_papers(table: pd.DataFrame) -> pd.DataFrame:
    return next((rows for rows in map(table.query, _LIKE_THE_PAPERS) if len(rows)), table.iloc[:0])


def _accuracy(runs: pd.DataFrame) -> float:
    """Of the worst method, on the inputs that it classifies best."""
    return runs.groupby("method")["accuracy"].max().min()


class Decisive:
    """The shown training, as evidence for a claim about some `methods`.

    A `case` is a set of outliers or an angle. It raises `NothingToDraw` if no run is like the paper's.
    """

    def __init__(self, table: pd.DataFrame, case: str, methods: Sequence[str]) -> None:
        self.like, self.case = _like_the_papers(table), case
        require(self.like)
        runs = shown(self.like).query("method in @methods")
        self.runs = runs[runs.groupby(case)["method"].transform("nunique") == len(methods)]
        require(self.runs)

    def mean(self, method: str, column: str) -> pd.Series:
        """Over the seeds, in each case."""
        return self.runs[self.runs["method"] == method].groupby(self.case)[column].mean()

    def seeds_range(self, column: str) -> pd.Series:
        """How far the seeds alone move TDI's `column` under our recipe, in each case. NaN with only one seed."""
        if self.runs["dataset"].iloc[0] == "svhn":  # one run stands against the paper's one
            return 0 * self.mean(TDI, column)
        ours = self.like.query("recipe == 'ours' and train_p > 0 and p == train_p and method == 'TDI'")
        runs = ours.groupby(self.case)
        spread = (runs[column].max() - runs[column].min()).where(runs["seed"].nunique() > 1)
        return spread.reindex(self.mean(TDI, column).index)

    def larger(self, column: str, enough: pd.Series | float = 0.0) -> str:
        """The verdict on TDI's `column` being larger than the twin's, by `enough`, in every case."""
        gain = self.mean(TDI, column) - self.mean(NO_DROPOUT, column)
        cases = pd.DataFrame({"effect": gain, "spread": self.seeds_range(column), "enough": enough}).to_numpy()
        return overall(effect_verdict(effect, spread, enough=least) for effect, spread, least in cases)

    def says(self, text: str, verdict: str) -> tuple[str, str]:
        """What we found, with the run that it comes from, and the verdict."""
        run = self.runs.iloc[0]
        if (seeds := self.runs["seed"].nunique()) > 1:  # a picture shows one of them, which may fall the other way
            text = f"as a mean of {seeds} seeds, {text}"
        text = f"On {TITLES[run['dataset']]} with {run['training'].partition(',')[0]}, {text}"
        if run["dataset"] == "mnist" and _accuracy(self.runs) < LEARNED:
            return f"{text}, at only {_accuracy(self.runs):.0%} accuracy", INCONCLUSIVE
        return text, verdict


def listed(rows: pd.DataFrame, groups: Sequence[str], columns: Mapping[str, str]) -> pd.DataFrame:
    """A table for print, in which each group's rows stand together. `columns` has each heading and its format."""
    rows = pd.concat([runs for _, runs in rows.groupby(list(groups), sort=False)], ignore_index=True)
    return pd.DataFrame({heading: rows.apply(form.format_map, axis=1) for heading, form in columns.items()})


def setting(rows: pd.DataFrame) -> str:
    """The end of a caption: how the circuit was trained, on what data and hardware, and why no other is drawn."""
    first = rows.iloc[0]
    name = first.get("training") or f"{training_names(rows).iloc[0]}, p = {first['train_p']:g}"
    return f"Trained with {name} ({origin(rows)}).{first.get('passed_over', '')}"
