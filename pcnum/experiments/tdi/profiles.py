"""The three sizes of the reproduction, and how long their training takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

import pcnum
from pcnum.datasets.catalog import SAMPLE, TRAINING_IMAGES
from pcnum.experiments.sweep import Job
from pcnum.experiments.tdi.density import DensityScores
from pcnum.experiments.tdi.outliers import Accuracy, Choice, Outliers
from pcnum.experiments.tdi.recipes import VALIDATION
from pcnum.experiments.tdi.run import HELD_OUT, Classifier
from pcnum.experiments.tdi.shift import ROTATION, SHIFTS, Shift
from pcnum.experiments.tdi.workings import Bounds, Convergence, Passes, Rounding, Speed

RATES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
SLIDES_OUTLIERS = ("cifar100", "cinic10", "lsun")
_AUTHORS: dict[str, Any] = {"sums": 20, "recipe": "authors", "max_epochs": 200}


def jobs(profile: str, device: str) -> list[Job]:
    if profile == "paper":
        return _paper()
    return _quick(device) if profile == "quick" else _full(device)


def _quick(device: str) -> list[Job]:
    model = Classifier(SAMPLE, classes=5, sums=4, max_epochs=6).settings
    pair: dict[str, Any] = model | {"outliers": HELD_OUT, "images": 200, "long_run": 2000}
    return [
        Convergence(most_passes=20_000),
        Accuracy(**model),
        Bounds(**model, images=8),
        Rounding(**model),
        replace(Passes(**pair), images=100),
        Speed(4, device, memory=False),
        *(Outliers(**pair, p=p) for p in (0.2, 0.05, 0.5)),
        Outliers(**pair, standardised="own"),
        Choice(**pair),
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
        Choice("mnist", outliers="fashion-mnist", images=1000),
        *pairs,
        *others,
        *(replace(job, standardised="own") for job in pairs),
        *(replace(first, p=p) for p in RATES),
        *(Shift("mnist", shift=name) for name in SHIFTS),
        Convergence(),
        Bounds("mnist"),
        *(Rounding("mnist", p=p) for p in (0.2, 0.01)),
        *(
            DensityScores(name, sums=16, recipe="paper", train_p=0.0, max_epochs=3, outliers=other, long_run=0)
            for name, other in densities
        ),
        Passes("mnist", outliers="fashion-mnist", images=1000, long_run=10_000),
        *(Speed(sums, device) for sums in (5, 10, 20, 30)),
    ]


def _paper() -> list[Job]:
    """The slides' table, whose plain circuit is trained without dropout, and their shifts."""
    table = [
        Outliers("svhn", **_AUTHORS, train_p=train_p, outliers=name, p=0.1, images=10_000, standardised=way)
        for train_p in (0.1, 0.0)
        for name in SLIDES_OUTLIERS
        for way in ("own", "training")
    ]
    shifts = [Shift("mnist", **_AUTHORS, shift=name, images=10_000) for name in SHIFTS]
    return [*(Accuracy(**job.model) for job in (*table, *shifts)), *table, *shifts]


def training_hours(todo: Sequence[Job], device: str) -> Iterator[tuple[str, int, float, float]]:
    """For each classifier: its data set, its sums, and its hours twice, since none stops early."""

    @cache
    def seconds_an_image(variables: int, sums: int) -> float:
        circuit = pcnum.rat_spn(variables, sums=sums, leaves=sums)
        x, y = torch.randn(400, variables, device="cpu"), torch.arange(400, device="cpu")
        history = pcnum.fit_classifier(circuit, x, y % 10, epochs=2, validation=0, device=device, progress=False)
        return history["seconds"].min() / len(x)

    classifiers = (job for job in todo if isinstance(job, Classifier) and not isinstance(job, DensityScores))
    for job in dict.fromkeys(Accuracy(**job.model) for job in classifiers):
        images = math.ceil(TRAINING_IMAGES[job.dataset] * job.classes / 10 * (1 - VALIDATION))
        hours = job.max_epochs * images * seconds_an_image(3072 if job.dataset == "svhn" else 784, job.sums) / 3600
        yield job.dataset, job.sums, hours, hours
