"""The classifier that the study's jobs share: its recipes, its sizes in each profile, and a reader's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import MAX_PASSES, one_of, whole_number
from pcnum.datasets.catalog import SAMPLE, SVHN_EXTRA_IMAGES, TRAINING_IMAGES
from pcnum.datasets.photos import PARTS, PHOTOS
from pcnum.experiments.checks import Check, choice
from pcnum.experiments.experiment import Parameters
from pcnum.experiments.sweep import Job, Place, train_once
from pcnum.experiments.tdi import data
from pcnum.experiments.tdi.data import HELD_OUT, YOUR_ARRAYS, YOUR_OUTLIERS, Data

THEIR_RATES = {"tdi": 1e-3, "tdi-script": 1e-2}  # the paper's learning rate, and that of the authors' public script
RECIPES = ("ours", *THEIR_RATES)
CHECKS: dict[str, Check] = {
    "ARRAYS": data.check_arrays,
    "OUTLIERS": data.check_outliers,
    "CLASSES": lambda name, value: whole_number(name, value, 2),
    "SUMS": whole_number,
    "RECIPE": choice(*RECIPES),
    "LONG_RUN": lambda name, value: whole_number(name, value, most=MAX_PASSES),
}
_PART_IMAGES = 8000  # that the recorded part of SVHN trains on
_DEPTH = 5  # the paper's, which needs 32 variables


def prepare(
    recipe: str, shape: Sequence[int], classes: int, sums: int, p: float, seed: int
) -> tuple[Circuit, dict[str, Any]]:
    """The recipe's untrained circuit, and its options for `fit_classifier` under dropout at the rate `p`."""
    init, options = "narrow", dict[str, Any](p=p, masks="node", validation=0.05, seed=seed)
    if one_of("recipe", recipe, RECIPES) in THEIR_RATES:
        init, rate = "tdi", THEIR_RATES[recipe]
        options.update(lr=rate, leaf_lr=rate, anneal=False, shared=False, hide=0.0, leaf_dropout=p, validation=0.0)
        # Their code takes a logarithm on every edge, so it loses no product when dropout takes the largest.
        options["scheme"] = pcnum.ExtendedRange()
    depth = max(1, min(_DEPTH, int(math.log2(math.prod(shape)))))
    return pcnum.rat_spn(shape, classes, depth=depth, sums=sums, leaves=sums, seed=seed, init=init), options


@cache
def _seconds_an_image(variables: int, sums: int, recipe: str, p: float, device: str) -> float:
    """Of the whole training set, of which the recipe may hold some out."""
    circuit, options = prepare(recipe, [variables], 10, sums, p, 0)
    x, y = torch.randn(400, variables, device="cpu"), torch.arange(400, device="cpu") % 10
    options, held_out = options | {"validation": 0}, options["validation"]
    history = pcnum.fit_classifier(circuit, x, y, epochs=2, device=device, progress=False, **options)
    return history["seconds"].min() / len(x) * (1 - held_out)


class Trained(NamedTuple):
    circuit: Circuit
    data: Data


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

    @property
    def circuit_name(self) -> str:
        return "-".join(map(str, ("rat", *self.model.values())))

    @property
    def takes_extra(self) -> bool:
        """Whether it also trains on SVHN's split `extra`, as the authors do."""
        return self.dataset == "svhn" and self.recipe in THEIR_RATES

    def check_data(self) -> None:
        Data(self.dataset, self.classes, {}).inliers()

    def hours(self, device: str) -> tuple[str, str, int, float, float]:
        """Its circuit, data set and sums, and its hours of training twice, since it never stops early."""
        whole = _PART_IMAGES if self.dataset in PARTS else TRAINING_IMAGES[self.dataset]
        images = (whole + (SVHN_EXTRA_IMAGES if self.takes_extra else 0)) * self.classes / 10
        variables = 3072 if self.dataset in (*PHOTOS, *PARTS) else 784
        seconds = _seconds_an_image(variables, self.sums, self.recipe, self.train_p, device)
        hours = self.max_epochs * images * seconds / 3600
        return self.circuit_name, self.dataset, self.sums, hours, hours

    def train(self, place: Place) -> Trained:
        sets = Data(self.dataset, self.classes, place.given)

        def fit(checkpoint: Path) -> tuple[Circuit, pd.DataFrame]:
            (x, y, source, _), standard = sets.training_set(self.takes_extra)
            circuit, options = prepare(self.recipe, x.shape[1:], self.classes, self.sums, self.train_p, self.seed)
            circuit.notes["standard"] = standard
            options["batch_size"] = 50 if self.dataset in (SAMPLE, YOUR_ARRAYS) else 200  # few inputs need more steps
            options |= {"checkpoint": checkpoint, "device": place.device, "progress": place.progress}
            return circuit, pcnum.fit_classifier(circuit, x, y, epochs=self.max_epochs, source=source, **options)

        return Trained(train_once(self.circuit_name, place, fit, data=sets.inliers("train")[:2]), sets)


@dataclass(frozen=True)
class Pair(Classifier):
    """A classifier, and at most `images` inliers and outliers, under dropout at the rate `p`."""

    outliers: str = ""
    p: float = 0.2
    images: int = 2000

    def check_data(self) -> None:
        Data(self.dataset, self.classes, {}).outliers(self.outliers, 1)

    def compare(self, trained: Trained, standardised: str = "training", **options: Any) -> pd.DataFrame:
        """`compare_dropout`, with the outliers standardised as in "training", or by their "own" statistics."""
        circuit, sets = trained
        inliers, outliers = sets.inliers("test", self.images), sets.outliers(self.outliers, self.images)
        if one_of("standardised", standardised, ("training", "own")) == "own":
            unknown = data.self_standardised(outliers.x, self.outliers)
        else:
            unknown = data.standardised(circuit, outliers.x)
        known = data.standardised(circuit, inliers.x)
        table = pcnum.compare_dropout(circuit, known, unknown, self.p, labels=inliers.y, **options)
        table["source"] = " against ".join(dict.fromkeys([inliers.source, outliers.source]))
        return table.rename(columns={"inputs_in": "images_in", "inputs_out": "images_out"})


QUICK = Classifier(SAMPLE, classes=5, sums=4, max_epochs=6)
THEIR_RECIPE = Classifier("mnist", sums=20, recipe="tdi", max_epochs=200)
_WITH_DROPOUT = (Classifier("mnist", sums=20), replace(THEIR_RECIPE, recipe="tdi-script", max_epochs=20), THEIR_RECIPE)


def twins(*models: Classifier) -> list[Classifier]:
    """Each classifier, and then the one that is trained alike but without dropout. The paper compares the two."""
    return [replace(model, train_p=rate) for model in models for rate in (model.train_p, 0.0)]


THEIR_SIZE = (*twins(*_WITH_DROPOUT), *(Classifier("mnist", sums=20, seed=seed) for seed in (1, 2)))


def own_classifier(given: Parameters) -> Classifier:
    if given["P"] == 0:
        raise ValueError("P must be above 0, since the study sets dropout against none")
    dataset = given["DATASET"] if given.get("ARRAYS") is None else YOUR_ARRAYS
    classes, sums, recipe = given.get("CLASSES", 5), given.get("SUMS", 5), given.get("RECIPE", "ours")
    return Classifier(dataset, classes, sums, recipe, given["P"], given["EPOCHS"], given["SEED"])


def own_scoring(given: Parameters) -> dict[str, Any]:
    """A reader's settings `p` and `images`. No more than 10,000 inputs are scored unless they say so."""
    return {"p": given["P"], "images": given["IMAGES"] or 10_000}


def own_pair(given: Parameters) -> Pair:
    outliers = given.get("OUTLIERS", HELD_OUT)
    name = outliers if isinstance(outliers, str) else YOUR_OUTLIERS
    return Pair(**own_classifier(given).model, outliers=name, **own_scoring(given))


def load_inliers(parameters: Parameters) -> tuple[Tensor, Tensor]:
    """The test inputs of the classes that a notebook's classifier learns.

    Args:
        parameters: `Yours.parameters`. With `ARRAYS=(x, y)`, a random fifth of those is the test set.
    Returns:
        At most `IMAGES` inputs, not yet standardised, and their classes.
    Example:
        >>> x, y = pcnum.experiments.tdi.load_inliers(pcnum.notebook.Yours(CLASSES=2, IMAGES=3).parameters)
        >>> list(x.shape)
        [3, 28, 28]
    """
    job = own_pair(parameters)
    sets = Data(job.dataset, job.classes, parameters)
    sets.inliers("train")  # so that a class with nothing to learn from is refused in the notebook's first cell
    return sets.inliers("test", job.images)[:2]


def load_outliers(parameters: Parameters) -> Tensor:
    """The inputs that a notebook's `OUTLIERS` names.

    Args:
        parameters: `Yours.parameters`.
    Returns:
        At most `IMAGES` inputs, not yet standardised.
    Example:
        >>> len(pcnum.experiments.tdi.load_outliers(pcnum.notebook.Yours(CLASSES=2, IMAGES=3).parameters))
        3
    """
    job = own_pair(parameters)
    return Data(job.dataset, job.classes, parameters).outliers(job.outliers, job.images).x
