"""Figure 4 and what it leaves open: the same weights in several schemes, the sum over all states, and the slips."""

from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.queries import bits_per_dimension
from pcnum.arithmetic.schemes import Linear, LogSumExp, NoFlo
from pcnum.experiments.noflo.density import CERTIFIED_IMAGES, DIGITS, certified
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.noflo.slips import SLIPS, SUSPECT
from pcnum.experiments.sweep import Place
from pcnum.reference.exact import reference_log_likelihood

CORRECT = (NoFlo(), LogSumExp(), Linear())
DTYPES = ("float32", "float64")
MPMATH_IMAGES = 2
SLIP_IMAGES = 200
MAX_STATES = 2**20


@dataclass(frozen=True)
class Ablation(Run):
    """Evaluate the test set with each scheme in each dtype. Errors are the largest on the first images, in nats.

    `lost` counts the images whose likelihood is 0, or subnormal in `Linear`. `survivors_error` is the largest distance
    from float64 `LogSumExp` on the others.
    """

    table: ClassVar[str] = "ablation"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        truth = certified(run.circuit, run.test)
        slow_truth = np.array(reference_log_likelihood(run.circuit, run.test[:MPMATH_IMAGES], DIGITS), float)
        results = {(s.name, d): run.log_p(run.test, s, d).numpy() for s, d in product((*CORRECT, SUSPECT), DTYPES)}
        rows = []
        for (name, dtype), log_p in results.items():
            survived = log_p > (np.log(float(np.finfo(dtype).tiny)) if name == "Linear" else -np.inf)
            distances = pd.Series(log_p - results["LogSumExp", "float64"]).abs()
            row = {
                "evaluated_with": name,
                "evaluated_in": dtype,
                "test_bpd": bits_per_dimension(log_p, run.circuit.variables),
                "certified_error": np.abs(log_p[:CERTIFIED_IMAGES] - truth).max(),
                "mpmath_error": np.abs(log_p[:MPMATH_IMAGES] - slow_truth).max(),
                "images": len(log_p),
                "lost": int((~survived).sum()),
                "survivors_error": distances[survived].max(),
            }
            rows.append(row)
        return {self.table: pd.DataFrame(rows).assign(source=run.source)}


@dataclass(frozen=True)
class Forensics(Run):
    """What each slip gains over `LogSumExp` on the first test images, in bpd. Correct `NoFlo` is the control."""

    table: ClassVar[str] = "slips"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        rows = []
        x = run.test[:SLIP_IMAGES]
        merges = sum(count for layer in run.circuit.layers for arity, count in layer.groups if arity == 3)
        for dtype in DTYPES:
            correct = run.log_p(x, LogSumExp(), dtype)
            for scheme in (NoFlo(), *SLIPS):
                gain = bits_per_dimension(correct - run.log_p(x, scheme, dtype), run.circuit.variables)
                rows.append({"evaluated_with": scheme.name, "evaluated_in": dtype, "gain_bpd": gain})
        return {self.table: pd.DataFrame(rows).assign(images=len(x), three_way_merges=merges, source=run.source)}


@dataclass(frozen=True)
class Mass(Run):
    """The sum of p over every state of a small patch, in each scheme and slip. A distribution has 1."""

    table: ClassVar[str] = "mass"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        variables = self.shape[0] * self.shape[1]
        if self.categories**variables > MAX_STATES:
            raise ValueError(f"{self.categories}^{variables} states are too many to sum; the limit is {MAX_STATES:,}")
        run = self.train(place)
        states = torch.from_numpy(np.indices([self.categories] * variables, np.uint8).reshape(variables, -1).T)
        rows = [
            {
                "evaluated_with": scheme.name,
                "evaluated_in": dtype,
                "total_mass": float(run.log_p(states, scheme, dtype).exp().sum()),
                "test_bpd": bits_per_dimension(run.log_p(run.test, scheme, dtype), variables),
            }
            for scheme, dtype in product((*CORRECT, *SLIPS), DTYPES)
        ]
        return {self.table: pd.DataFrame(rows).assign(states=len(states), source=run.source)}
