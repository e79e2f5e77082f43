"""One training run. Jobs with the same settings share its trained circuit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.precision import as_dtype
from pcnum.arithmetic.queries import bits_per_dimension, log_likelihood
from pcnum.arithmetic.schemes import SCHEMES, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of
from pcnum.circuit.structures import image_tree
from pcnum.datasets import load_dataset
from pcnum.datasets.catalog import SAMPLE, TRAINING_IMAGES
from pcnum.experiments.experiment import Parameters, Results
from pcnum.experiments.images import centre
from pcnum.experiments.noflo.recipes import BATCH_SIZES, VALIDATION, prepare
from pcnum.experiments.noflo.slips import SLIPS
from pcnum.experiments.sweep import RECORDED, Job, Place, train_once
from pcnum.plots.style import NothingToDraw
from pcnum.reference.certified import certified_log_likelihood
from pcnum.training.fit import fit

KNOWN = (*SCHEMES, *SLIPS)
DTYPES = ("float32", "float64")
LR, EPOCHS = 0.05, 50  # the paper's
CERTIFIED_IMAGES = 32
DIGITS = 20  # of a reference
_TIMED_IMAGES = 1000


@dataclass(frozen=True)
class Run(Job):
    """The settings of one training run, whose defaults are the paper's.

    `smoothing` is a width in grey levels, `pixels` is the size of the middle of the image that is kept, and `dtype` is
    the dtype of training. `init` is the start, as in `Circuit.random`. The paper does not state one: "normal" is our
    inference from its numbers. The recipes "em" and "em-shared" replace that start with their own.
    """

    dataset: str
    tree: str = "neighbor"
    components: int = 64
    scheme: str = "NoFlo"
    recipe: str = "paper"
    lr: float = LR
    smoothing: float = 0.0
    max_epochs: int = EPOCHS
    seed: int = 0
    dtype: str = "float32"
    pixels: str = "28x28"
    categories: int = 256
    init: str = field(default="normal", kw_only=True)

    @classmethod
    def own(cls, given: Parameters, **changes: Any) -> Self:
        """The run of a reader's parameters."""
        run = cls(given["DATASET"], given["TREE"], given["C"], lr=given.get("LR", LR), init=given["START"])
        dtype = one_of("DTYPE, which trains here,", given["DTYPE"], DTYPES)
        run = replace(run, max_epochs=given["EPOCHS"], seed=given["SEED"], dtype=dtype)
        return replace(run, **changes)

    @property
    def circuit_name(self) -> str:
        """The name of its files in the work folder. With a uniform start, it is the first release's name."""
        return "-".join(map(str, self.settings.values())).removesuffix("-uniform")

    @property
    def shape(self) -> tuple[int, int]:
        height, width = map(int, self.pixels.split("x"))
        return height, width

    def cut(self, images: Tensor) -> Tensor:
        """The middle of the images, with the 256 grey levels in `categories` equal bins."""
        return (centre(images, *self.shape).int() * self.categories // 256).byte()

    def start(self, x: Tensor, place: Place) -> tuple[Circuit, dict[str, Any]]:
        """The untrained circuit, and the options of `fit` that train it on `x`."""
        tree = image_tree(*self.shape, self.tree)
        circuit = Circuit.random(tree, self.components, self.categories, self.seed, init=self.init)
        options = prepare(self.recipe, circuit, x, self.lr, self.smoothing, self.seed)
        options.update(scheme=place.scheme(self.scheme, KNOWN), epochs=self.max_epochs)
        return circuit.to(as_dtype(self.dtype)), options | {"device": place.device, "progress": place.progress}

    def check_data(self) -> None:
        load_dataset(self.dataset)

    def train(self, place: Place) -> "Trained":
        data = load_dataset(self.dataset)
        images = data.train.x[: place.given.get("IMAGES")]
        source = data.label if len(images) == len(data.train.x) else f"{len(images):,} images of {data.label}"

        def train(checkpoint: Path) -> tuple[Circuit, pd.DataFrame]:
            x = self.cut(images)
            circuit, options = self.start(x, place)
            return circuit, fit(circuit, x, source=source, checkpoint=checkpoint, **options)

        return Trained(train_once(self.circuit_name, place, train, data=[images]), self.cut(data.test.x))

    def hours(self, device: str) -> tuple[str, str, int, float, float]:
        """Its circuit, data set and C, and the hours if patience stops it as usual, and if nothing does."""
        alike = replace(Run(**self.settings), dataset=SAMPLE, tree="neighbor", lr=LR, max_epochs=2, seed=0)
        epoch = _seconds_an_image(alike, device) * math.ceil(TRAINING_IMAGES[self.dataset] * (1 - VALIDATION)) / 3600
        likely = min(self.max_epochs, _usual_epochs(self.lr, self.tree, self.dataset))
        return self.circuit_name, self.dataset, self.components, epoch * likely, epoch * self.max_epochs


@cache
def _usual_epochs(lr: float, tree: str, dataset: str) -> float:
    """After how many epochs patience stopped the recorded runs that are most alike. If it stopped none, inf."""
    try:
        runs = Results(RECORDED).rows("density", stopped_by="patience", lr=lr)
    except NothingToDraw:
        return math.inf
    for column, value in (("tree", tree), ("dataset", dataset)):
        if value in set(runs[column]):
            runs = runs[runs[column] == value]
    return runs["epochs"].mean()


@cache
def _seconds_an_image(run: Run, device: str) -> float:
    """From the difference between two short epochs, which leaves out the work at an epoch's ends."""
    x, batch = run.cut(load_dataset(run.dataset).train.x), BATCH_SIZES[run.recipe]
    circuit, options = run.start(x, Place(Path(), device, progress=False))
    options.update(validation=0)
    short = fit(circuit, x[:batch], **options)["seconds"].min()
    long = fit(circuit, x[: batch + _TIMED_IMAGES], **options)["seconds"].min()
    if long <= short:  # the timings are too noisy to subtract
        return long / _TIMED_IMAGES
    return (long - short) / _TIMED_IMAGES


@dataclass(frozen=True)
class Trained:
    circuit: Circuit
    test: Tensor

    @cached_property
    def history(self) -> pd.DataFrame:
        return pd.DataFrame(self.circuit.notes["history"])

    @property
    def source(self) -> str:
        return self.history["source"][0]

    @torch.no_grad()
    def log_p(self, x: Tensor, scheme: Scheme, dtype: str) -> np.ndarray:
        return log_likelihood(self.circuit, x, scheme, as_dtype(dtype)).cpu().numpy()

    def bpd(self, log_p: np.ndarray) -> float:
        return bits_per_dimension(log_p, self.circuit.variables)

    @cached_property
    def _certified(self) -> np.ndarray:
        return np.array(certified_log_likelihood(self.circuit, self.test[:CERTIFIED_IMAGES], DIGITS), float)

    def certified_error(self, test_log_p: np.ndarray) -> float:
        """The largest distance from the certified reference on the first test images, in nats."""
        return np.abs(test_log_p[:CERTIFIED_IMAGES] - self._certified).max()


def with_own(schemes: Iterable[Scheme], place: Place) -> list[Scheme]:
    """These schemes and a reader's, each once."""
    return list({scheme.name: scheme for scheme in (*schemes, *place.given.get("SCHEMES", ()))}.values())


SETTINGS = list(Run(SAMPLE).settings)
_IN_WORDS = {
    "components": "C = {}",
    "lr": "lr {}",
    "smoothing": "smoothing {}",
    "max_epochs": "at most {} epochs",
    "seed": "seed {}",
    "categories": "{} grey levels",
    "init": "{} start",
}


def differences(runs: pd.DataFrame, settings: Iterable[str]) -> list[list[str]]:
    """For each row, those of the settings in which the rows differ, in words. Unlike runs must not share a label."""
    differing = [name for name in settings if runs[name].nunique() > 1]
    return [[_IN_WORDS.get(name, "{}").format(run[name]) for name in differing] for run in runs.to_dict("records")]
