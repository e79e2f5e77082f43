"""The three sizes of the reproduction, and how long their training takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

import pcnum
from pcnum.datasets.catalog import SAMPLE, SVHN_EXTRA_IMAGES, TRAINING_IMAGES
from pcnum.experiments.sweep import Job
from pcnum.experiments.tdi.copies import Copies
from pcnum.experiments.tdi.density import DensityScores
from pcnum.experiments.tdi.outliers import Accuracy, Outliers, TrainingCurve
from pcnum.experiments.tdi.recipes import prepare
from pcnum.experiments.tdi.rotation import Rotation
from pcnum.experiments.tdi.run import HELD_OUT, STANDARDISED, Classifier
from pcnum.experiments.tdi.shift import ROTATION, SHIFTS, Shift
from pcnum.experiments.tdi.thresholds import Thresholds
from pcnum.experiments.tdi.workings import Bounds, Convergence, MomentErrors, Passes, Speed

RATES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
SLIDES_OUTLIERS = ("cifar100", "cinic10", "lsun")
MNIST_OUTLIERS = ("fashion-mnist", "kmnist", "emnist-letters")
_THEIRS: dict[str, Any] = {"sums": 20, "recipe": "tdi", "max_epochs": 200}
THEIR_SIZE = (
    *(Classifier("mnist", sums=20, seed=seed) for seed in range(3)),
    Classifier("mnist", sums=20, train_p=0.0),
    *(Classifier("mnist", sums=20, recipe="tdi-script", max_epochs=20, train_p=p) for p in (0.2, 0.0)),
    Classifier("mnist", **_THEIRS),
    Classifier("mnist", **_THEIRS, train_p=0.0),
)


def jobs(profile: str, device: str) -> list[Job]:
    if profile == "paper":
        return _paper()
    return _quick(device) if profile == "quick" else _full(device)


def papers_figures(
    model: Classifier, outliers: Sequence[str], *, p: float = 0.2, images: int = 10_000, step: int = 5
) -> list[Job]:
    """One circuit's jobs for the paper's Figures 1, 3 and 4.

    Monte Carlo takes most of the time, so it runs only on the first seed of a circuit that was trained with dropout.
    """
    shared: dict[str, Any] = model.model | {"p": p, "images": images}
    sampled = model.train_p > 0 and model.seed == 0
    thresholds = [
        Thresholds(**shared, outliers=name, standardised=way, sampled=sampled and way == "own")
        for way in reversed(STANDARDISED)
        for name in outliers
    ]
    rotation = [] if model.dataset == "svhn" else [Rotation(**shared, step=step, sampled_step=15 if sampled else 0)]
    return [Accuracy(**model.model), TrainingCurve(**model.model), *thresholds, *rotation]


def _quick(device: str) -> list[Job]:
    model = Classifier(SAMPLE, classes=5, sums=4, max_epochs=6).settings
    pair: dict[str, Any] = model | {"outliers": HELD_OUT, "images": 200, "long_run": 2000}
    return [
        Convergence(most_passes=20_000),
        Copies(),
        Accuracy(**model),
        Bounds(**model, images=8),
        MomentErrors(**model),
        replace(Passes(**pair), images=100),
        Speed(4, device, memory=False),
        *(Outliers(**pair, p=p) for p in (0.2, 0.05, 0.5)),
        Outliers(**pair, standardised="own"),
        *papers_figures(Classifier(**model), [HELD_OUT], images=200, step=15)[1:],
        *(Shift(**model, shift=name, images=100, every=3 if name == ROTATION else 1) for name in SHIFTS),
        replace(DensityScores(**pair), sums=8, train_p=0.0, recipe="paper", max_epochs=2, images=50, long_run=0),
    ]


def _full(device: str) -> list[Job]:
    first = Outliers("mnist", outliers="fashion-mnist")
    pairs = [
        first,
        Outliers("fashion-mnist", outliers="mnist"),
        replace(first, outliers="cifar100"),
        replace(first, classes=5, outliers=HELD_OUT),
    ]
    others = [replace(first, seed=1), replace(first, seed=2), replace(first, train_p=0.0)]
    densities = [("mnist", "fashion-mnist"), ("fashion-mnist", "mnist")]
    return [
        *(Accuracy(**job.model) for job in (*pairs, *others)),
        *pairs,
        *others,
        *(replace(job, standardised="own") for job in pairs),
        *(replace(first, p=p) for p in RATES),
        *(Shift("mnist", shift=name) for name in SHIFTS),
        *(job for model in THEIR_SIZE for job in papers_figures(model, MNIST_OUTLIERS)),
        Convergence(),
        Copies(),
        Bounds("mnist"),
        *(MomentErrors("mnist", p=p) for p in (0.2, 0.01)),
        *(
            DensityScores(name, sums=16, recipe="paper", train_p=0.0, max_epochs=3, outliers=other, long_run=0)
            for name, other in densities
        ),
        Passes("mnist", sums=20, outliers="fashion-mnist", images=500, long_run=10_000),
        *(Speed(sums, device) for sums in (5, 10, 20, 30)),
    ]


def _paper() -> list[Job]:
    """The paper's Table 1 and Figures 1 and 3 on SVHN, its Figure 4, and our corruptions, all under its recipe."""
    svhn = [Classifier("svhn", **_THEIRS, train_p=train_p) for train_p in (0.1, 0.0)]
    mnist = [model for model in THEIR_SIZE if model.recipe == "tdi"]
    table = [
        Outliers(**model.model, outliers=name, p=0.1, images=10_000, standardised=way)
        for model in svhn
        for name in SLIDES_OUTLIERS
        for way in ("own", "training")
    ]
    return [
        *(job for model in svhn for job in papers_figures(model, SLIDES_OUTLIERS, p=0.1, images=90_000)),
        *table,
        *(job for model in mnist for job in papers_figures(model, [])),
        *(Shift("mnist", **_THEIRS, shift=name, images=10_000) for name in SHIFTS),
    ]


def training_hours(todo: Sequence[Job], device: str) -> Iterator[tuple[str, int, float, float]]:
    """For each classifier: its data set, its sums, and its hours twice, since none stops early."""

    @cache
    def seconds_an_image(variables: int, sums: int, recipe: str, p: float) -> float:
        """Of the whole training set, of which the recipe may hold some out."""
        circuit, options = prepare(recipe, [variables], 10, sums, p, 0)
        x, y = torch.randn(400, variables, device="cpu"), torch.arange(400, device="cpu") % 10
        options, held_out = options | {"validation": 0}, options["validation"]
        history = pcnum.fit_classifier(circuit, x, y, epochs=2, device=device, progress=False, **options)
        return history["seconds"].min() / len(x) * (1 - held_out)

    classifiers = (job for job in todo if isinstance(job, Classifier) and not isinstance(job, DensityScores))
    for job in dict.fromkeys(Accuracy(**job.model) for job in classifiers):
        images = (TRAINING_IMAGES[job.dataset] + (SVHN_EXTRA_IMAGES if job.takes_extra else 0)) * job.classes / 10
        seconds = seconds_an_image(3072 if job.dataset == "svhn" else 784, job.sums, job.recipe, job.train_p)
        hours = job.max_epochs * images * seconds / 3600
        yield job.dataset, job.sums, hours, hours
