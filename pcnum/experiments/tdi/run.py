"""One classifier, the images that it is shown, and the posteriors that are compared on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.circuit.circuit import Circuit
from pcnum.datasets.catalog import SAMPLE
from pcnum.datasets.photos import PHOTOS, load_photos
from pcnum.experiments.sweep import Job, Place, train_once
from pcnum.experiments.tdi.recipes import prepare
from pcnum.uncertainty.posteriors import Posterior

HELD_OUT = "held-out classes"  # as outliers: the data set's own images of the classes that were not trained on
MASKS = "node"
PASSES = 100  # of Monte Carlo dropout
PLAIN, TDI, TDI_EXACT, LOGNORMAL, OURS = "plain", "TDI", "TDI, exact covariance", "log-normal", "ours"
MONTE_CARLO, LONG_RUN = "Monte Carlo", "Monte Carlo, long run"
METHODS = (PLAIN, TDI, OURS, MONTE_CARLO)


class Images(NamedTuple):
    """Grey levels from 0 to 255, [N, height, width] or with a last axis of colours."""

    x: Tensor
    y: Tensor
    source: str

    def take(self, rows: Any) -> "Images":
        return Images(self.x[rows], self.y[rows], self.source)

    def first(self, count: int) -> "Images":
        return Images(self.x[:count], self.y[:count], self.source)


def load_images(name: str, split: str, limit: int | None = None) -> Images:
    if name in PHOTOS:
        photos = load_photos(name, split, limit=limit)
        labels = torch.full((len(photos.x),), -1, device=photos.x.device) if photos.y is None else photos.y
        return Images(photos.x, labels, photos.label)
    data = pcnum.load_dataset(name)
    part = data.train if split == "train" else data.test
    return Images(part.x[:limit], part.y[:limit], data.label)


def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each colour, from the counts of its levels."""
    channels = x.reshape(-1, x.shape[3] if x.ndim == 4 else 1).T
    shares = torch.stack([c.bincount(minlength=256) for c in channels]).double() / channels.shape[1]
    levels = torch.arange(256, dtype=torch.float64, device=x.device)
    mean = shares @ levels
    return mean.float(), (shares @ levels**2 - mean**2).sqrt().float()


@dataclass(frozen=True)
class Classifier(Job):
    """A RAT-SPN on the first `classes` classes, with `sums` sums and leaves a region. Jobs with these share it."""

    dataset: str
    classes: int = 10
    sums: int = 10
    recipe: str = "ours"
    train_p: float = 0.2
    max_epochs: int = 12
    seed: int = 0

    @property
    def model(self) -> dict[str, Any]:
        """The settings that decide the circuit."""
        return {field.name: getattr(self, field.name) for field in fields(Classifier)}

    def check_data(self) -> None:
        load_images(self.dataset, "test", 1)

    def inlier_images(self, split: str) -> Images:
        """The split's images of the classes that the circuit knows."""
        images = load_images(self.dataset, split)
        return images.take(images.y < self.classes)

    def outlier_images(self, name: str, split: str, count: int) -> Images:
        """Outliers. For a grey model, photos are made grey and scaled down."""
        if name == HELD_OUT:
            images = load_images(self.dataset, split)
            return images.take((images.y >= self.classes).nonzero()[:count, 0])
        images = load_images(name, split, count)
        if images.x.ndim == 3 or self.dataset in PHOTOS:
            return images
        from PIL import Image

        grey = [
            Image.fromarray(photo).convert("L").resize((28, 28), Image.Resampling.BILINEAR)
            for photo in images.x.numpy()
        ]
        return images._replace(x=torch.from_numpy(np.array(grey)))

    def train(self, place: Place) -> "Trained":
        def fit(checkpoint: Path) -> tuple[Circuit, pd.DataFrame]:
            x, y, source = self.inlier_images("train")
            circuit, options = prepare(self.recipe, x.shape[1:], self.classes, self.sums, self.train_p, self.seed)
            circuit.notes["standard"] = [part.tolist() for part in statistics(x)]
            return circuit, pcnum.fit_classifier(
                circuit,
                Trained(circuit).standardise(x),
                y,
                epochs=self.max_epochs,
                source=source,
                batch_size=50 if self.dataset == SAMPLE else 200,
                checkpoint=checkpoint,
                device=place.device,
                progress=place.progress,
                **options,
            )

        name = "-".join(map(str, self.model.values()))
        return Trained(train_once(f"rat-{name}", place, fit))


@dataclass(frozen=True)
class Trained:
    circuit: Circuit

    def standardise(self, x: Tensor, *, own: bool = False) -> Tensor:
        """With the training set's statistics, or with its `own` as the authors do."""
        if own:
            mean, deviation = statistics(x)
        else:
            mean, deviation = torch.tensor(self.circuit.notes["standard"], dtype=torch.float32, device=x.device)
        return x.to(torch.float32, copy=True).sub_(mean).div_(deviation)

    def estimators(self, x: Tensor, p: float, long_run: int = 0) -> dict[str, Callable[[], Posterior]]:
        """Each method, with node masks and no dropout at the root. The long run has masks of its own.

        All are in float32 but for the exact covariances, whose terms cancel too far in a Taylor expansion.
        """
        circuit = self.circuit

        @cache
        def exact_moments() -> Any:
            return pcnum.dropout_moments(circuit, x, p, MASKS, "exact", root=False, dtype=torch.float64)

        def tdi() -> Posterior:
            moments = pcnum.dropout_moments(circuit, x, p, MASKS, "ignored", root=False, dtype=torch.float32)
            return pcnum.taylor_posterior(moments)

        def monte_carlo(passes: int, seed: int) -> Posterior:
            return pcnum.monte_carlo_posterior(circuit, x, p, MASKS, passes, seed=seed, root=False, dtype=torch.float32)

        return {
            PLAIN: lambda: pcnum.posterior(circuit, x),
            TDI: tdi,
            TDI_EXACT: lambda: pcnum.taylor_posterior(exact_moments()),
            LOGNORMAL: lambda: pcnum.lognormal_posterior(exact_moments()),
            OURS: lambda: pcnum.dropout_posterior(circuit, x, p, MASKS, root=False, dtype=torch.float32),
            MONTE_CARLO: lambda: monte_carlo(PASSES, seed=1),
            LONG_RUN: lambda: monte_carlo(long_run, seed=0),
        }

    def posteriors(self, x: Tensor, p: float, methods: Sequence[str], long_run: int = 0) -> dict[str, Posterior]:
        estimators = self.estimators(x, p, long_run)
        return {method: estimators[method]() for method in methods}
