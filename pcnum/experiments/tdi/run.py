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
from pcnum.circuit.limits import one_of, require_memory
from pcnum.datasets.catalog import SAMPLE
from pcnum.datasets.outliers import load_test_images
from pcnum.datasets.photos import PHOTOS, load_photos
from pcnum.experiments.sweep import Job, Place, train_once
from pcnum.experiments.tdi.recipes import AS_PUBLISHED, prepare
from pcnum.uncertainty.posteriors import Posterior

HELD_OUT = "held-out classes"  # as outliers: the data set's own images of the classes that were not trained on
MASKS = "node"
PASSES = 100  # of Monte Carlo dropout
PLAIN, TDI, TDI_EXACT, LOGNORMAL = "plain", "TDI", "TDI, exact covariance", "log-normal"
MONTE_CARLO, LONG_RUN = "Monte Carlo", "Monte Carlo, long run"
METHODS = (PLAIN, TDI, MONTE_CARLO)
STANDARDISED = ("training", "own")
_LSUN_IN_THEIR_CODE = [[0.5071, 0.4699, 0.4325], [0.0355, 0.0356, 0.0382]]  # means and deviations, as shares of white


class Images(NamedTuple):
    """Grey levels from 0 to 255, [N, height, width] or with a last axis of colours."""

    x: Tensor
    y: Tensor
    source: str

    def take(self, rows: Any) -> "Images":
        return Images(self.x[rows], self.y[rows], self.source)

    def first(self, count: int) -> "Images":
        return Images(self.x[:count], self.y[:count], self.source)

    def spaced(self, count: int | None) -> "Images":
        """At most `count` of them, evenly spaced."""
        if count is None or count >= len(self.x):
            return self
        return self.take(torch.arange(count, device=self.x.device) * len(self.x) // count)


def load_images(name: str, split: str, limit: int | None = None) -> Images:
    """The first `limit` images of a split, or evenly spaced ones if it is sorted by class."""
    if name in PHOTOS:
        photos = load_photos(name, split, limit=limit)
        labels = torch.full((len(photos.x),), -1, device=photos.x.device) if photos.y is None else photos.y
        return Images(photos.x, labels, photos.label)
    if split == "train":
        data = pcnum.load_dataset(name)
        return Images(data.train.x[:limit], data.train.y[:limit], data.label)
    test, label = load_test_images(name)
    if (test.y.diff() >= 0).all():
        return Images(test.x, test.y, label).spaced(limit)
    return Images(test.x[:limit], test.y[:limit], label)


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
        known = images.y < self.classes
        return images if known.all() else images.take(known)

    @property
    def takes_extra(self) -> bool:
        """Whether it also trains on SVHN's split `extra`, as the authors do."""
        return self.dataset == "svhn" and self.recipe in AS_PUBLISHED

    def training_set(self) -> tuple[Images, list[list[float]]]:
        """The standardised training images, and the mean and deviation of the split `train` that made them so."""
        parts = [self.inlier_images(split) for split in (("train", "extra") if self.takes_extra else ("train",))]
        mean, deviation = statistics(parts[0].x)
        y, shape = torch.cat([part.y for part in parts]), parts[0].x.shape[1:]
        require_memory(4 * len(y) * shape.numel(), f"standardising {len(y):,} training images")
        x = torch.empty(len(y), *shape, dtype=torch.float32, device=y.device)  # the only copy: 7.4 GB for SVHN
        for rows, part in zip(x.split([len(part.x) for part in parts]), parts, strict=True):
            rows.copy_(part.x)
        source = " and ".join(dict.fromkeys(part.source for part in parts))
        return Images(x.sub_(mean).div_(deviation), y, source), [mean.tolist(), deviation.tolist()]

    def outlier_images(self, name: str, split: str, count: int) -> Images:
        """Outliers. For a grey model, photos are made grey and scaled down."""
        if name == HELD_OUT:
            images = load_images(self.dataset, split)
            if (images.y < self.classes).all():
                raise ValueError(f"{self.dataset} has no {HELD_OUT} if the circuit learns {self.classes} classes")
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
            (x, y, source), standard = self.training_set()
            circuit, options = prepare(self.recipe, x.shape[1:], self.classes, self.sums, self.train_p, self.seed)
            circuit.notes["standard"] = standard
            return circuit, pcnum.fit_classifier(
                circuit,
                x,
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

    def standardise_outliers(self, x: Tensor, name: str, way: str) -> Tensor:
        """In one of the ways of `STANDARDISED`. For LSUN, the authors' "own" statistics are those in their code."""
        own = one_of("standardised", way, STANDARDISED) == "own"
        if own and name == "lsun" and x.ndim == 4:
            mean, deviation = 255 * torch.tensor(_LSUN_IN_THEIR_CODE, dtype=torch.float32, device=x.device)
            return (x - mean) / deviation
        return self.standardise(x, own=own)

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
            MONTE_CARLO: lambda: monte_carlo(PASSES, seed=1),
            LONG_RUN: lambda: monte_carlo(long_run, seed=0),
        }

    def posteriors(self, x: Tensor, p: float, methods: Sequence[str], long_run: int = 0) -> dict[str, Posterior]:
        estimators = self.estimators(x, p, long_run)
        return {method: estimators[method]() for method in methods}
