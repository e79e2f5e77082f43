"""One training run. Jobs with the same settings share its trained circuit."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.precision import as_dtype
from pcnum.arithmetic.queries import bits_per_dimension, log_likelihood
from pcnum.arithmetic.schemes import SCHEMES, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.structures import image_tree
from pcnum.datasets import load_dataset
from pcnum.experiments.images import centre
from pcnum.experiments.noflo.recipes import prepare
from pcnum.experiments.noflo.slips import SLIPS
from pcnum.experiments.sweep import Job, Place, train_once
from pcnum.training.fit import fit

BY_NAME = {scheme.name: scheme for scheme in (*SCHEMES, *SLIPS)}
PAPER_EPOCHS = 50


def with_init(table: pd.DataFrame) -> pd.DataFrame:
    """A table of runs in which every row names its start. The first release recorded none, and started uniform."""
    if table.columns.empty:  # nothing has been recorded
        return table
    if "init" in table:
        return table.assign(init=table["init"].astype(object).fillna("uniform"))
    table = table.copy()
    position = list(table).index("categories") + 1 if "categories" in table else len(table.columns)
    table.insert(position, "init", "uniform")
    return table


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
    lr: float = 0.05
    smoothing: float = 0.0
    max_epochs: int = PAPER_EPOCHS
    seed: int = 0
    dtype: str = "float32"
    pixels: str = "28x28"
    categories: int = 256
    init: str = field(default="normal", kw_only=True)

    upgrade = staticmethod(with_init)

    @property
    def circuit_name(self) -> str:
        """The name of its files in the work folder. With a uniform start, it is the first release's name."""
        return "-".join(map(str, self.settings.values())).removesuffix("-uniform")

    @property
    def arithmetic(self) -> Scheme:
        if self.scheme not in BY_NAME:
            raise ValueError(f"unknown scheme {self.scheme!r}; choose from {', '.join(BY_NAME)}")
        return BY_NAME[self.scheme]

    @property
    def shape(self) -> tuple[int, int]:
        height, width = map(int, self.pixels.split("x"))
        return height, width

    def cut(self, images: Tensor) -> Tensor:
        """The middle of the images, with the 256 grey levels in `categories` equal bins."""
        return (centre(images, *self.shape).int() * self.categories // 256).byte()

    def start(self, x: Tensor) -> tuple[Circuit, dict[str, Any]]:
        """The untrained circuit, and the options of `fit` that train it on `x`."""
        tree = image_tree(*self.shape, self.tree)
        circuit = Circuit.random(tree, self.components, self.categories, self.seed, init=self.init)
        options = prepare(self.recipe, circuit, x, self.lr, self.smoothing, self.seed)
        return circuit.to(as_dtype(self.dtype)), options | {"scheme": self.arithmetic, "epochs": self.max_epochs}

    def check_data(self) -> None:
        load_dataset(self.dataset)

    def train(self, place: Place) -> "Trained":
        data = load_dataset(self.dataset)

        def train(checkpoint: Path) -> tuple[Circuit, pd.DataFrame]:
            x = self.cut(data.train.x)
            circuit, options = self.start(x)
            options.update(checkpoint=checkpoint, device=place.device, progress=place.progress)
            return circuit, fit(circuit, x, source=data.label, **options)

        return Trained(train_once(self.circuit_name, place, train), self.cut(data.test.x))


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
    def log_p(self, x: Tensor, scheme: Scheme, dtype: str) -> Tensor:
        return log_likelihood(self.circuit, x, scheme, as_dtype(dtype)).cpu()

    def test_bpd(self, scheme: Scheme, dtype: str) -> float:
        return bits_per_dimension(self.log_p(self.test, scheme, dtype), self.circuit.variables)
