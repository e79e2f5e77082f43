"""Our own experiments around the TDI paper. Its authors claim nothing about these, so they get no verdict."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from pcnum.experiments.claim import Cells, Experiment, ReadTable, select, span
from pcnum.experiments.tdi.run import MONTE_CARLO, PLAIN, TDI
from pcnum.experiments.tdi.tables import (
    AT_THEIR_SIZE,
    at_training_rate,
    by_training,
    detection_scores,
    first_seed,
    pair_scores,
    training_names,
)

WORKINGS, OUTLIERS, SHIFT = "07-tdi-how-it-works", "08-tdi-out-of-distribution", "09-tdi-shift"


def same_circuit(table: pd.DataFrame) -> list[str]:
    """Say what dropout at inference changes on one and the same circuit.

    Args:
        table: Rows of the result table `detection`, for one way to standardise.
    Returns:
        A sentence for each way of training with dropout.
    Example:
        >>> from pcnum.experiments.tdi.questions import same_circuit
        >>> same_circuit(pd.DataFrame())
        []
    """
    table, sentences = by_training(select(table, "train_p > 0")), []
    for training, runs in table.groupby("training", sort=False) if len(table) else []:
        scores: Any = runs.groupby(["method", "outliers"])[["area_out", "roc_auc"]].mean()
        changes = []
        for method in (name for name in (TDI, MONTE_CARLO) if name in set(runs["method"])):
            gain = (scores.loc[method] - scores.loc[PLAIN]).dropna()
            area, roc = span(gain["area_out"], "+z.1f"), span(gain["roc_auc"], "+z.3f")
            changes.append(f"{method} changes the area by {area} and ROC AUC by {roc}")
        sentences.append(f"With {training}, {'; '.join(changes)}.")
    return sentences


def _same_circuit(read: ReadTable) -> Iterator[Experiment | Cells]:
    table = first_seed(select(read("detection"), AT_THEIR_SIZE))
    words = "What does dropout at inference add to one and the same circuit?"
    question = Experiment(words, OUTLIERS, main=True, figure="tdi-figure-3")
    sentences = same_circuit(select(table, "standardised == 'own'"))
    yield question.found(" ".join(sentences)) if sentences else question

    question = Experiment("Does it matter that each set of outliers is standardised by its own statistics?", OUTLIERS)
    runs = select(table, f"method == '{TDI}' and train_p > 0")
    if len(runs) and runs["standardised"].nunique() > 1:
        ways = runs.pivot_table(["area_out", "roc_auc"], ["recipe", "outliers"], "standardised").dropna()
        area, roc = (ways[column, "own"] - ways[column, "training"] for column in ("area_out", "roc_auc"))
        question = question.found(f"It changes TDI's area by {span(area, '+.1f')}, and ROC AUC by {span(roc, '+.3f')}.")
    yield question
    caption = "Figures 1 and 3 again, with the outliers standardised by the training set's statistics."
    yield Cells("Outliers standardised as in training", caption, detection_scores(table, "training"), own=True)


def _without_dropout(read: ReadTable) -> Iterator[Experiment]:
    question = Experiment("What does TDI do to a circuit that was trained without dropout?", OUTLIERS)
    table = first_seed(select(read("detection"), f"{AT_THEIR_SIZE} and train_p == 0 and standardised == 'own'"))
    if len(table):
        sentences = []
        for training, runs in table.groupby(training_names(table)):
            scores: Any = runs.groupby(["method", "outliers"])[["area_in", "area_out", "roc_auc", "accuracy"]].mean()
            gain = scores.loc[TDI] - scores.loc[PLAIN]
            sentences.append(
                f"With {training}, it changes the outliers' area by {span(gain['area_out'], '+.1f')}, the inliers' by "
                f"{span(gain['area_in'], '+.1f')}, and ROC AUC by {span(gain['roc_auc'], '+.3f')}."
            )
        question = question.found(" ".join(reversed(sentences)))
    yield question


def _lost_variance(read: ReadTable) -> Iterator[Experiment]:
    question = Experiment("How much of the heads' variance is left if covariances are ignored?", WORKINGS)
    table = select(read("bounds"), "layer == layer.max()")
    if len(table):
        heads = table.pivot_table("relative_variance", "masks", "covariance")
        kept = heads["ignored"] / heads["exact"]
        question = question.found("{edge:.0%} for edge masks, and {node:.0%} for node masks.".format_map(kept))
    yield question


def _taylor(read: ReadTable) -> Iterator[Experiment | Cells]:
    question = Experiment("Is TDI's posterior nearer to a long Monte Carlo run than the plain one is?", OUTLIERS)
    table = at_training_rate(read("outliers"))
    if len(table):
        means: Any = table.groupby(["method", "pair"]).mean(numeric_only=True)
        plain, tdi = means.loc[PLAIN], means.loc[TDI]
        ratios = pd.concat([tdi[column] / plain[column] for column in ("distance_in", "distance_out")])
        left = (tdi["left_simplex_in"] + tdi["left_simplex_out"]) / (tdi["images_in"] + tdi["images_out"])
        question = question.found(
            f"With {span(table['sums'], 'd')} sums, it is {span(ratios, '.2f')} times as far. "
            f"On {span(left, '.1%')} of the images it leaves [0, 1]."
        )
    yield question
    caption = (
        "These circuits are smaller, and trained by our recipe. Every set is standardised with the training set's "
        "statistics. “Distance” is the total variation from a long Monte Carlo run, and “left [0, 1]” counts the "
        "images whose Taylor mean did. Two numbers are for inliers / outliers, and ± is the deviation over seeds."
    )
    pairs = pair_scores(read("outliers")).rename(columns={"Slides' area": "Area"})
    yield Cells("Other pairs of data sets", caption, pairs, own=True)


def _corruptions(read: ReadTable) -> Iterator[Experiment]:
    question = Experiment("Under four corruptions of ours, does TDI add entropy or accuracy on MNIST?", SHIFT)
    table = select(read("shift"), "shift != 'rotation' and dataset == 'mnist'")
    if len(table):
        sentences = []
        for training, runs in table.groupby(training_names(table), sort=False):
            before = runs.query("severity == 0").groupby("method").mean(numeric_only=True)
            after = runs.query("severity > 0").groupby("method").mean(numeric_only=True)
            rise, right = after["median_entropy"] - before["median_entropy"], after["accuracy"]
            sentences.append(
                f"With {training}, its median score rises by {rise[TDI]:.3f} (plain {rise[PLAIN]:.3f}, Monte Carlo "
                f"{rise[MONTE_CARLO]:.3f}), and its accuracy is {right[TDI]:.1%} (plain {right[PLAIN]:.1%})."
            )
        question = question.found(" ".join(sentences))
    yield question


SECTIONS = (_same_circuit, _without_dropout, _lost_variance, _taylor, _corruptions)
