"""The paper's Figure 4: entropy, accuracy and the posterior's deviation as the test images turn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from torch import Tensor

import pcnum
from pcnum.circuit.limits import whole_number
from pcnum.experiments.sweep import Place
from pcnum.experiments.tdi.run import MASKS, MONTE_CARLO, PLAIN, TDI, Classifier
from pcnum.uncertainty import scores
from pcnum.uncertainty.moments import DropoutMoments
from pcnum.uncertainty.posteriors import Posterior


def rotated(x: Tensor, degrees: float) -> Tensor:
    """Turn images anticlockwise as the authors do: each pixel takes its nearest neighbour's level, or else is black.

    Args:
        x: Images [count, height, width], perhaps with a last axis of colours, in which 0 is black.
        degrees: The angle.
    Returns:
        The turned images, with the shape, dtype and device of `x`.
    Example:
        >>> from pcnum.experiments.tdi.rotation import rotated
        >>> rotated(torch.tensor([[[1, 2], [3, 4]]]), 90).tolist()
        [[[2, 4], [1, 3]]]
    """
    if x.ndim not in (3, 4):
        raise ValueError(f"x must be images [count, height, width], not {list(x.shape)}")
    if not (isinstance(degrees, Real) and math.isfinite(degrees)):
        raise ValueError(f"degrees must be a finite number, not {degrees!r}")
    pixels = np.arange(x.shape[1] * x.shape[2]).reshape(x.shape[1:3])
    origins = ndimage.rotate(pixels, degrees, reshape=False, order=0, mode="grid-constant", cval=-1)
    places = torch.from_numpy(origins).to(x.device)
    turned = x.flatten(1, 2)[:, places]
    turned[:, places < 0] = 0
    return turned


def medians(found: Mapping[str, Posterior], labels: Tensor, *, moments: DropoutMoments | None = None) -> pd.DataFrame:
    """The points of the paper's Figure 4 at one angle.

    Args:
        found: Each method's posterior on the same images.
        labels: The images' classes.
        moments: Those of the method "TDI". With them, its row also has `deviation_in_their_code`.
    Returns:
        A row for each method: its `accuracy`, the median `entropy` in nats, and the median `deviation`, which is the
        root of the variance of the predicted class's probability.
    Example:
        >>> from pcnum.experiments.tdi.rotation import medians
        >>> found = pcnum.Posterior(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.25, 0.25]]))
        >>> medians({"TDI": found}, torch.tensor([0])).to_dict("records")
        [{'method': 'TDI', 'accuracy': 1.0, 'entropy': 0.0, 'deviation': 0.5}]
    """
    rows = []
    for method, posterior in found.items():
        mean = posterior.clipped()
        row = {
            "method": method,
            "accuracy": scores.accuracy(mean, labels),
            "entropy": float(scores.entropy(mean).quantile(0.5)) * math.log(mean.shape[1]),
            "deviation": median_deviation(mean, posterior.variance),
        }
        if method == TDI and moments is not None:
            row["deviation_in_their_code"] = median_deviation(mean, variance_in_their_code(moments))
        rows.append(row)
    return pd.DataFrame(rows)


def median_deviation(mean: Tensor, variance: Tensor) -> float:
    """Of the predicted class's probability, from two tensors [batch, classes]."""
    return float(variance.gather(1, mean.argmax(1, keepdim=True)).sqrt().quantile(0.5))


def variance_in_their_code(moments: DropoutMoments) -> Tensor:
    """The posterior's variance [batch, classes] as the authors' code has it, for equal priors.

    The last term of the paper's Equation 14 divides by the square of the sum of the heads' means. Their code divides
    by the sum of the squares. That adds a positive term to the equation, so no two terms cancel here.
    """
    plain = moments.log_mean.double().softmax(1)
    weighted = plain.square() * moments.log1p_relative_covariance.double().diagonal(0, 1, 2).expm1()
    others = plain @ (1 - torch.eye(plain.shape[1], dtype=plain.dtype, device=plain.device))
    excess = (plain * others).sum(1, keepdim=True) / plain.square().sum(1, keepdim=True)  # 1 / Σ π² - 1
    return pcnum.taylor_posterior(moments).variance + plain.square() * weighted.sum(1, keepdim=True) * excess


@dataclass(frozen=True)
class Rotation(Classifier):
    """`medians` from 0 to 90 degrees. Monte Carlo runs at the multiples of `sampled_step`, or never if that is 0."""

    table: ClassVar[str] = "rotation"
    p: float = 0.2
    images: int = 10_000
    step: int = 5
    sampled_step: int = 15

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        angles = range(0, 91, whole_number("step", self.step, most=90))
        run, test, tables = self.train(place), self.inlier_images("test").first(self.images), []
        for degrees in angles:
            x = run.standardise(rotated(test.x, degrees))
            moments = pcnum.dropout_moments(run.circuit, x, self.p, MASKS, "ignored", torch.float32, root=False)
            found = run.posteriors(x, self.p, [PLAIN]) | {TDI: pcnum.taylor_posterior(moments)}
            if self.sampled_step and degrees % self.sampled_step == 0:
                found |= run.posteriors(x, self.p, [MONTE_CARLO])
            tables.append(medians(found, test.y, moments=moments).assign(degrees=degrees))
        return {self.table: pd.concat(tables, ignore_index=True).assign(source=test.source)}
