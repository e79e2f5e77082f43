"""Accuracy and entropy under our own shifts. Their rotation is bilinear; the paper's is in `rotation.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

from pcnum.circuit.limits import one_of
from pcnum.experiments.sweep import Place
from pcnum.experiments.tdi.run import METHODS, Classifier
from pcnum.uncertainty import scores
from pcnum.uncertainty.posteriors import Posterior

ROTATION = "rotation"


def _elastic(x: np.ndarray, pixels: float, rng: np.random.Generator) -> np.ndarray:
    """Move each pixel by a smooth random field, with this standard deviation."""
    field = ndimage.gaussian_filter(rng.standard_normal((2, *x.shape)), 3, axes=(2, 3))
    places = np.indices(x.shape, float)
    places[1:] += pixels * field / field.std()
    return ndimage.map_coordinates(x, places, order=1)


SHIFTS: dict[str, tuple[Callable[[np.ndarray, float, np.random.Generator], np.ndarray], Sequence[float]]] = {
    ROTATION: (lambda x, degrees, _: ndimage.rotate(x, degrees, (1, 2), reshape=False, order=1), range(5, 91, 5)),
    "brightness": (lambda x, lift, _: x + lift, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "elastic": (_elastic, (0.5, 1, 1.5, 2, 3)),
    "Gaussian noise": (lambda x, sigma, rng: rng.normal(x, sigma), (0.1, 0.2, 0.3, 0.45, 0.6)),
    "blur": (lambda x, pixels, _: ndimage.gaussian_filter(x, pixels, axes=(1, 2)), (0.75, 1.25, 1.75, 2.25, 3)),
}
"""What each does to grey levels from 0 to 1, and its strengths."""


def shifted(x: torch.Tensor, shift: str, strength: float) -> torch.Tensor:
    """Rotate or corrupt grey images, which are taken to be black beyond their edges.

    Args:
        x: Images [count, height, width] with levels from 0 to 255.
        shift: A name in `SHIFTS`.
        strength: Degrees for a rotation, pixels for `elastic` and `blur`, and a share of white for the others.
    Returns:
        The changed images, as uint8 on the CPU.
    Example:
        >>> from pcnum.experiments.tdi.shift import shifted
        >>> shifted(torch.zeros(1, 1, 2), "brightness", 0.2).tolist()
        [[[51, 51]]]
    """
    change, _ = SHIFTS[one_of("shift", shift, SHIFTS)]
    levels = change(x.cpu().numpy() / 255, strength, np.random.default_rng(0))
    return torch.from_numpy((255 * levels.clip(0, 1)).round().astype(np.uint8))


def shift_scores(found: Mapping[str, Posterior], labels: torch.Tensor) -> pd.DataFrame:
    """Score the posteriors at one severity.

    Args:
        found: Each method's posterior on the same images.
        labels: The images' classes.
    Returns:
        A row for each method: its `accuracy`, and its `median_entropy` and `mean_entropy` as shares of the largest.
    Example:
        >>> from pcnum.experiments.tdi.shift import shift_scores
        >>> sure = pcnum.Posterior(torch.tensor([[1.0, 0.0]]), torch.zeros(1, 2))
        >>> shift_scores({"plain": sure}, torch.tensor([0])).values.tolist()
        [['plain', 1.0, 0.0, 0.0]]
    """
    rows = []
    for method, posterior in found.items():
        mean = posterior.clipped().cpu()
        entropy = scores.entropy(mean)
        rows.append((method, scores.accuracy(mean, labels), float(entropy.quantile(0.5)), float(entropy.mean())))
    return pd.DataFrame(rows, columns=["method", "accuracy", "median_entropy", "mean_entropy"])


@dataclass(frozen=True)
class Shift(Classifier):
    """A row for each method and severity, from 0 for the images as they are. `every` skips severities."""

    table: ClassVar[str] = "shift"
    shift: str = ROTATION
    p: float = 0.2
    images: int = 2000
    every: int = 1

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        test = self.inlier_images("test").first(self.images)
        strengths, tables = [0, *SHIFTS[self.shift][1]], []
        for severity in range(0, len(strengths), self.every):
            strength = strengths[severity]
            x = run.standardise(shifted(test.x, self.shift, strength) if severity else test.x)
            rows = shift_scores(run.posteriors(x, self.p, METHODS), test.y)
            tables.append(rows.assign(severity=severity, strength=strength))
        return {self.table: pd.concat(tables, ignore_index=True).assign(source=test.source)}
