"""Telling outliers by a classifier's entropy, and how near each posterior is to a long Monte Carlo run."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.experiments.sweep import Place
from pcnum.experiments.tdi.run import (
    LOGNORMAL,
    LONG_RUN,
    METHODS,
    MONTE_CARLO,
    PLAIN,
    TDI,
    TDI_EXACT,
    Classifier,
    Images,
)
from pcnum.uncertainty import scores
from pcnum.uncertainty.posteriors import Posterior

BINS = 25  # of an entropy's histogram


@dataclass(frozen=True)
class Accuracy(Classifier):
    """The plain circuit on the whole test set."""

    table: ClassVar[str] = "classifiers"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        test = self.inlier_images("test")
        history = pd.DataFrame(run.circuit.notes["history"]).astype({"validation_error": float})
        kept = history[history["kept"]].iloc[0]
        row = {
            "test_accuracy": scores.accuracy(pcnum.posterior(run.circuit, run.standardise(test.x)).mean.cpu(), test.y),
            "test_images": len(test.x),
            "validation_accuracy": 1 - kept["validation_error"],
            "kept_epoch": kept["epoch"],
            "seconds": history["seconds"].sum(),
            "source": test.source,
        }
        return {self.table: pd.DataFrame([row | run.circuit.notes["origin"]])}


@dataclass(frozen=True)
class TrainingCurve(Classifier):
    """The loss under dropout in each epoch, and the validation error if the recipe holds images out."""

    table: ClassVar[str] = "classifier-curves"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        notes = self.train(place).circuit.notes
        history = pd.DataFrame(notes["history"])[["epoch", "train_loss", "validation_error", "source"]]
        return {self.table: history.astype({"validation_error": float}).assign(**notes["origin"])}


class Sets(NamedTuple):
    inliers: Images
    outliers: Images

    @property
    def source(self) -> str:
        return " against ".join(dict.fromkeys(images.source for images in self))


@dataclass(frozen=True)
class Pair(Classifier):
    """A classifier, and at most `images` inliers and outliers, under dropout at the rate `p`."""

    outliers: str = ""
    p: float = 0.2
    images: int = 2000
    long_run: int = 2000

    def check_data(self) -> None:
        super().check_data()
        self.outlier_images(self.outliers, "test", 1)

    def test_sets(self) -> Sets:
        return Sets(
            self.inlier_images("test").first(self.images), self.outlier_images(self.outliers, "test", self.images)
        )


@dataclass(frozen=True)
class Outliers(Pair):
    """A row of scores for each method, and histograms of its entropy. `standardised` is "training" or "own"."""

    table: ClassVar[str] = "outliers"
    standardised: str = "training"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        methods = (PLAIN, TDI, TDI_EXACT, LOGNORMAL, MONTE_CARLO, LONG_RUN)
        sets = self.test_sets()
        unknown = run.standardise_outliers(sets.outliers.x, self.outliers, self.standardised)
        known = run.standardise(sets.inliers.x, own=self.standardised == "own")
        inside, outside = (run.posteriors(x, self.p, methods, self.long_run) for x in (known, unknown))
        tables = {self.table: compare(inside, outside, sets.inliers.y)}
        if (self.seed, self.standardised, self.p) == (0, "training", self.train_p):
            tables["entropies"] = _histograms({"inliers": inside, "outliers": outside})
        return {name: table.assign(source=sets.source) for name, table in tables.items()}


def compare(inside: dict[str, Posterior], outside: dict[str, Posterior], labels: Tensor) -> pd.DataFrame:
    """A Taylor posterior is scored as the authors' code leaves it, and `left_simplex` counts where that changed it."""
    rows = []
    for method in inside:
        known, unknown = inside[method].clipped().cpu(), outside[method].clipped().cpu()
        row: dict[str, Any] = {
            "method": method,
            "accuracy": scores.accuracy(known, labels),
            "calibration_error": scores.calibration_error(known, labels),
            "roc_auc": scores.roc_auc(scores.entropy(known), scores.entropy(unknown)),
            "fpr_at_95": scores.false_positive_rate(scores.entropy(known), scores.entropy(unknown)),
        }
        for side, found, mean in (("in", inside, known), ("out", outside, unknown)):
            row[f"area_{side}"] = scores.slides_area(scores.entropy(mean))
            row[f"distance_{side}"] = scores.total_variation(mean, found[LONG_RUN].mean.cpu())
            row[f"left_simplex_{side}"] = int(found[method].outside.sum())
            row[f"images_{side}"] = len(mean)
        rows.append(row)
    return pd.DataFrame(rows)


def _histograms(sides: dict[str, dict[str, Posterior]]) -> pd.DataFrame:
    edges, tables = torch.arange(BINS, dtype=torch.float64, device="cpu") / BINS, []
    for side, found in sides.items():
        for method in METHODS:
            bins = torch.bucketize(scores.entropy(found[method].clipped().cpu()), edges[1:], right=True)
            counts = np.bincount(bins.numpy(), minlength=BINS)
            tables.append(
                pd.DataFrame({"side": side, "method": method, "entropy_from": edges.numpy(), "count": counts})
            )
    return pd.concat(tables, ignore_index=True)
