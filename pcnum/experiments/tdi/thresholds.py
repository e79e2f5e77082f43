"""The paper's Figures 1 and 3: the shares of inliers and outliers whose entropy passes a threshold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from pcnum.experiments.sweep import Place
from pcnum.experiments.tdi.rotation import median_deviation
from pcnum.experiments.tdi.run import METHODS, PLAIN, TDI, Classifier
from pcnum.uncertainty import scores
from pcnum.uncertainty.posteriors import Posterior

STEPS = 40  # of the threshold, from 0 to 1


def flagged(inside: Mapping[str, Posterior], outside: Mapping[str, Posterior]) -> pd.DataFrame:
    """Count the images whose entropy passes each threshold, as the paper's Figures 1 and 3 do.

    Args:
        inside, outside: Each method's posterior on the inliers, and on the outliers.
    Returns:
        A row for each method and threshold, with the percentages `flagged_in` and `flagged_out`. An image is flagged
        if its entropy, as a share of the largest, is at least the threshold.
    Example:
        >>> from pcnum.experiments.tdi.thresholds import flagged
        >>> sure, unsure = (pcnum.Posterior(torch.tensor([[a, 1 - a]]), torch.zeros(1, 2)) for a in (0.99, 0.6))
        >>> flagged({"plain": sure}, {"plain": unsure}).query("threshold == 0.5").values.tolist()
        [['plain', 0.5, 0.0, 100.0]]
    """
    thresholds, tables = torch.arange(STEPS + 1, dtype=torch.float64, device="cpu") / STEPS, []
    for method in inside:
        known, unknown = (_percent(_entropy(side[method]), thresholds).numpy() for side in (inside, outside))
        columns = {"method": method, "threshold": thresholds.numpy(), "flagged_in": known, "flagged_out": unknown}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def detection(inside: Mapping[str, Posterior], outside: Mapping[str, Posterior], labels: Tensor) -> pd.DataFrame:
    """Sum up how well each method's entropy tells outliers from inliers.

    Args:
        inside, outside: As in `flagged`.
        labels: The inliers' classes.
    Returns:
        A row for each method: its `accuracy`, the areas under its two curves, and `roc_auc`. `best_difference` is the
        peak of Figure 3 over all thresholds. It lies at `best_threshold`, where `error_in` percent of the inliers are
        flagged, and `error_out` percent of the outliers are not. `deviation_in` and `deviation_out` are as in
        `rotation.medians`.
    Example:
        >>> from pcnum.experiments.tdi.thresholds import detection
        >>> sure, unsure = (pcnum.Posterior(torch.tensor([[a, 1 - a]]), torch.zeros(1, 2)) for a in (1.0, 0.5))
        >>> detection({"plain": sure}, {"plain": unsure}, torch.tensor([0]))[["roc_auc", "error_in"]].values.tolist()
        [[1.0, 0.0]]
    """
    rows = []
    for method in inside:
        known, unknown = _entropy(inside[method]), _entropy(outside[method])
        thresholds = unknown.sort().values  # the difference can only fall just past an outlier
        flagged_in, flagged_out = _percent(known, thresholds), _percent(unknown, thresholds)
        best = (flagged_out - flagged_in).argmax()
        row = {
            "method": method,
            "accuracy": scores.accuracy(inside[method].clipped(), labels),
            "area_in": scores.slides_area(known),
            "area_out": scores.slides_area(unknown),
            "roc_auc": scores.roc_auc(known, unknown),
            "best_difference": float(flagged_out[best] - flagged_in[best]),
            "best_threshold": float(thresholds[best]),
            "error_in": float(flagged_in[best]),
            "error_out": 100 - float(flagged_out[best]),
            "deviation_in": median_deviation(inside[method].clipped(), inside[method].variance),
            "deviation_out": median_deviation(outside[method].clipped(), outside[method].variance),
            "images_in": len(known),
            "images_out": len(unknown),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def _entropy(found: Posterior) -> Tensor:
    return scores.entropy(found.clipped().to("cpu", torch.float64))


def _percent(entropy: Tensor, thresholds: Tensor) -> Tensor:
    below = torch.searchsorted(entropy.sort().values, thresholds)
    return 100 * (len(entropy) - below).double() / len(entropy)


@dataclass(frozen=True)
class Thresholds(Classifier):
    """`flagged` and `detection` for the plain circuit, TDI and, if `sampled`, Monte Carlo, on at most `images` a side.

    The inliers are standardised as in training. The outliers are too if `standardised` is "training", and by their
    "own" statistics as the authors do.
    """

    table: ClassVar[str] = "detection"
    outliers: str = ""
    p: float = 0.2
    images: int = 10_000
    standardised: str = "own"
    sampled: bool = True

    def check_data(self) -> None:
        super().check_data()
        self.outlier_images(self.outliers, "test", 1)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run, methods = self.train(place), METHODS if self.sampled else (PLAIN, TDI)
        unknown = self.outlier_images(self.outliers, "test", self.images)
        outside = run.posteriors(run.standardise_outliers(unknown.x, self.outliers, self.standardised), self.p, methods)
        known = self.inlier_images("test").first(self.images)
        inside = run.posteriors(run.standardise(known.x), self.p, methods)
        tables = {self.table: detection(inside, outside, known.y), "flagged": flagged(inside, outside)}
        source = " against ".join(dict.fromkeys([known.source, unknown.source]))
        return {name: table.assign(source=source) for name, table in tables.items()}
