"""The paper's Figure 4: entropy, accuracy and the posterior's deviation as the test images turn."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from torch import Tensor

import pcnum
from pcnum import plots
from pcnum.circuit.limits import whole_number
from pcnum.experiments.experiment import Claim, Experiment, Parameters, Results, effect_verdict
from pcnum.experiments.sweep import Place, Tables
from pcnum.experiments.tdi import classifier
from pcnum.experiments.tdi.classifier import Classifier, own_classifier, own_scoring, twins
from pcnum.experiments.tdi.data import standardised
from pcnum.experiments.tdi.trainings import NO_DROPOUT, Decisive, by_training, first_seed, listed, setting, shown
from pcnum.uncertainty.comparison import TDI


def rotated(x: Tensor, degrees: float) -> Tensor:
    """Turn images anticlockwise as the authors do: each pixel takes its nearest neighbour's level, or else is black.

    Args:
        x: Images [count, height, width], perhaps with a last axis of colours, in which 0 is black.
        degrees: The angle.
    Returns:
        The turned images, with the shape, dtype and device of `x`.
    Example:
        >>> pcnum.experiments.tdi.rotated(torch.tensor([[[1, 2], [3, 4]]]), 90).tolist()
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


@dataclass(frozen=True)
class Rotation(Classifier):
    """A row for each method and angle, with the accuracy, the median entropy in nats and the median deviation.

    Monte Carlo runs at the multiples of `sampled_step`, or never if that is 0.
    """

    table: ClassVar[str] = "rotation"
    p: float = 0.2
    images: int = 10_000
    step: int = 5
    sampled_step: int = 15

    def perform(self, place: Place) -> Tables:
        angles = range(0, 91, whole_number("step", self.step, most=90))
        circuit, data = self.train(place)
        test, tables = data.inliers("test", self.images), []
        for degrees in angles:
            x = standardised(circuit, rotated(test.x, degrees))
            passes = [100] if self.sampled_step and degrees % self.sampled_step == 0 else []
            rows = pcnum.compare_dropout(circuit, x, None, self.p, labels=test.y, passes=passes)
            nats = rows["median_entropy_in"] * math.log(self.classes)  # as on the paper's axis
            rows = rows[["method", "accuracy"]].assign(entropy=nats, deviation=rows["deviation_in"])
            tables.append(rows.assign(degrees=degrees, source=test.source))
        return {self.table: pd.concat(tables, ignore_index=True)}


def jobs(profile: str, device: str) -> list[Rotation]:
    """Monte Carlo takes most of the time, so it runs only on the first seed of a circuit that learns with dropout."""
    models, images, step = {
        "quick": (twins(classifier.QUICK), 200, 15),
        "full": (classifier.THEIR_SIZE, 10_000, 5),
        "paper": (twins(classifier.THEIR_RECIPE), 10_000, 5),
    }[profile]
    return [
        Rotation(**model.model, images=images, step=step, sampled_step=15 if model.train_p and model.seed == 0 else 0)
        for model in models
    ]


def own_jobs(given: Parameters) -> list[Rotation]:
    step = given.get("STEP", 15)
    return [
        Rotation(**model.model, **own_scoring(given), step=step, sampled_step=step if model.train_p else 0)
        for model in twins(own_classifier(given))
    ]


def _rows(results: Results) -> pd.DataFrame:
    return first_seed(shown(results.rows("rotation")))


def caption(results: Results) -> str:
    rows = _rows(results)
    means = rows[rows["degrees"] >= 45].groupby("method", sort=False)["entropy"].mean()
    nats = "; ".join(f"{method}: {mean:.2f}" for method, mean in means.items())
    return (
        "Rotated test images, as in the TDI paper's Figure 4. Plain, TDI and Monte Carlo share one circuit, which was "
        f"trained with dropout. Each method has this mean entropy from 45° to 90° ({nats}). The deviation is that "
        f"of the predicted class's probability under dropout. {setting(rows)}"
    )


def table(results: Results) -> pd.DataFrame:
    """Every training, and not only the one that is drawn, at those of three angles that it has."""
    rows = by_training(first_seed(results.rows("rotation", degrees=[0, 45, 90])))
    columns = {"Training": "{training}", "Degrees": "{degrees}", "Method": "{method}", "Accuracy": "{accuracy:.1%}"}
    columns |= {"Entropy": "{entropy:.2g}", "Deviation": "{deviation:.2g}"}
    return listed(rows, ["training", "degrees"], columns)


def _larger(results: Results) -> tuple[str, str]:
    run = Decisive(results.rows("rotation", dataset="mnist"), "degrees", [NO_DROPOUT, TDI])
    plain, tdi = (run.mean(method, "entropy").loc[45:].mean() for method in (NO_DROPOUT, TDI))
    verdict = effect_verdict(tdi - plain, run.seeds_range("entropy").loc[45:].mean(), enough=plain / 2)
    return run.says(f"{tdi:.2f} nats against {plain:.2f}, from 45° to 90° (we ask for 1.5 times)", verdict)


_CLAIM = Claim("TDI, Figure 4", "TDI gives rotated digits a much larger entropy", "Up to about 0.2 nats")
EXPERIMENT = Experiment(
    name="tdi-figure-4",
    notebook="09-tdi-shift",
    jobs=jobs,
    own_jobs=own_jobs,
    checks=classifier.CHECKS | {"STEP": lambda name, value: whole_number(name, value, most=90)},
    draw=lambda results: plots.scores_by(_rows(results), "degrees", ["entropy", "accuracy", "deviation"]),
    caption=caption,
    table=table,
    claims=lambda results: [_CLAIM.tested(_larger, results)],
)
