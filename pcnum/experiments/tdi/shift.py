"""Entropy and accuracy under corruptions of our own. Those of the paper's Figure 5 are made for photos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import ndimage

import pcnum
from pcnum import plots
from pcnum.circuit.limits import one_of
from pcnum.experiments.experiment import Experiment, Parameters, Results
from pcnum.experiments.sweep import Place, Tables
from pcnum.experiments.tdi.classifier import CHECKS, QUICK, THEIR_RECIPE, Classifier, own_classifier, own_scoring
from pcnum.experiments.tdi.data import standardised
from pcnum.experiments.tdi.trainings import METHODS, last_run, setting


def _elastic(x: np.ndarray, pixels: float, rng: np.random.Generator) -> np.ndarray:
    """Move each pixel by a smooth random field, with this standard deviation."""
    field = ndimage.gaussian_filter(rng.standard_normal((2, *x.shape)), 3, axes=(2, 3))
    places = np.indices(x.shape, float)
    places[1:] += pixels * field / field.std()
    return ndimage.map_coordinates(x, places, order=1)


SHIFTS: dict[str, tuple[Callable[[np.ndarray, float, np.random.Generator], np.ndarray], Sequence[float]]] = {
    "brightness": (lambda x, lift, _: x + lift, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "elastic": (_elastic, (0.5, 1, 1.5, 2, 3)),
    "Gaussian noise": (lambda x, sigma, rng: rng.normal(x, sigma), (0.1, 0.2, 0.3, 0.45, 0.6)),
    "blur": (lambda x, pixels, _: ndimage.gaussian_filter(x, pixels, axes=(1, 2)), (0.75, 1.25, 1.75, 2.25, 3)),
}
"""What each does to grey levels from 0 to 1, and its strengths."""


def shifted(x: torch.Tensor, shift: str, strength: float) -> torch.Tensor:
    """Corrupt grey images, which are taken to be black beyond their edges.

    Args:
        x: Images [count, height, width] as uint8, with levels from 0 to 255.
        shift: A name in `SHIFTS`.
        strength: Pixels for `elastic` and `blur`, and a share of white for the others.
    Returns:
        The changed images, as uint8 on the CPU.
    Example:
        >>> pcnum.experiments.tdi.shifted(torch.zeros(1, 1, 2, dtype=torch.uint8), "brightness", 0.2).tolist()
        [[[51, 51]]]
    """
    if x.ndim != 3 or x.dtype != torch.uint8:
        raise ValueError(f"x must be grey images [count, height, width] as uint8, not {list(x.shape)} as {x.dtype}")
    change, _ = SHIFTS[one_of("shift", shift, SHIFTS)]
    levels = change(x.cpu().numpy() / 255, strength, np.random.default_rng(0))
    return torch.from_numpy((255 * levels.clip(0, 1)).round().astype(np.uint8))


@dataclass(frozen=True)
class Shift(Classifier):
    """A row for each method and severity, from 0 for the images as they are. `every` skips severities."""

    table: ClassVar[str] = "shift"
    shift: str = "blur"
    p: float = 0.2
    images: int = 2000
    every: int = 1

    def perform(self, place: Place) -> Tables:
        circuit, data = self.train(place)
        test, tables = data.inliers("test", self.images), []
        for severity, strength in list(enumerate([0, *SHIFTS[self.shift][1]]))[:: self.every]:
            x = standardised(circuit, shifted(test.x, self.shift, strength) if severity else test.x)
            rows = pcnum.compare_dropout(circuit, x, None, self.p, labels=test.y)
            entropies = {"median_entropy": rows["median_entropy_in"], "mean_entropy": rows["area_in"] / 100}
            tables.append(rows[["method", "accuracy"]].assign(**entropies, severity=severity, strength=strength))
        return {self.table: pd.concat(tables, ignore_index=True).assign(source=test.source)}


def jobs(profile: str, device: str) -> list[Shift]:
    sizes = {"quick": (QUICK, 100), "full": (Classifier("mnist"), 2000), "paper": (THEIR_RECIPE, 10_000)}
    model, images = sizes[profile]
    return [Shift(**model.model, shift=name, images=images) for name in SHIFTS]


def own_jobs(given: Parameters) -> list[Shift]:
    return [Shift(**own_classifier(given).model, **own_scoring(given), shift=name) for name in SHIFTS]


def _rows(results: Results) -> pd.DataFrame:
    rows = results.rows("shift", shift=list(SHIFTS), method=METHODS)
    return last_run(rows, [field.name for field in fields(Shift) if field.name not in ("shift", "every")])


def caption(results: Results) -> str:
    rows = _rows(results)
    means = rows[rows["severity"] > 0].groupby("method", sort=False)[["median_entropy", "accuracy"]].mean()
    each = "; ".join(f"{method}: {entropy:.2f} and {right:.1%}" for method, entropy, right in means.itertuples())
    return (
        "One circuit under corruptions of our own. The entropy is a share of the largest. Each method has this mean "
        f"entropy and accuracy over the corruptions ({each}). {setting(rows)}"
    )


EXPERIMENT = Experiment(
    name="tdi-corruptions",
    notebook="09-tdi-shift",
    jobs=jobs,
    own_jobs=own_jobs,
    checks=CHECKS,
    draw=lambda results: plots.scores_by(_rows(results), "severity", ["median_entropy", "accuracy"], across="shift"),
    caption=caption,
)
