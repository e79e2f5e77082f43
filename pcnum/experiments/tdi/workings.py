"""How it works: sampled masks beside the moments, the bounds, rounding, and accuracy against cost."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

import pcnum
from pcnum.arithmetic.plain import log_leaves
from pcnum.bench.dropout import dropout_speed
from pcnum.circuit.evidence import Evidence
from pcnum.experiments.sweep import Job, Place
from pcnum.experiments.tdi.outliers import Pair
from pcnum.experiments.tdi.run import LONG_RUN, MASKS, MONTE_CARLO, OURS, PLAIN, TDI, Classifier
from pcnum.referee.timing import race
from pcnum.uncertainty import scores
from pcnum.uncertainty.masks import MASKS as BOTH_MASKS
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.treatments import TREATMENTS

PASS_COUNTS = (1, 3, 10, 30, 100, 300, 1000)
REPEATS = 3


@dataclass(frozen=True)
class Convergence(Job):
    """A small random circuit's first head: the mean and variance of ever more passes, over the exact ones."""

    table: ClassVar[str] = "convergence"
    p: float = 0.2
    most_passes: int = 100_000

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        circuit = pcnum.rat_spn(8, 2, depth=3, repetitions=2, sums=2, leaves=2).to(place.device)
        x, rows = np.linspace(-1, 1, 8)[None], []
        for masks in BOTH_MASKS:
            exact, ignored = (pcnum.dropout_moments(circuit, x, self.p, masks, name) for name in ("exact", "ignored"))
            heads = (pcnum.dropout_samples(circuit, x, self.p, masks, self.most_passes) - exact.log_mean)[:, 0, 0].exp()
            truth, without = (float(moments.relative_covariance[0, 0, 0]) for moments in (exact, ignored))
            for passes in np.geomspace(10, self.most_passes, 25).round().astype(int):
                rows.append(
                    {
                        "masks": masks,
                        "passes": passes,
                        "mean": float(heads[:passes].mean()),
                        "variance": float(heads[:passes].var()) / truth,
                        "variance_if_ignored": without / truth,
                        "relative_variance": truth,
                    }
                )
        return {self.table: pd.DataFrame(rows)}


@dataclass(frozen=True)
class Bounds(Classifier):
    """The median of Var / mean² over each layer's sums, for each treatment and kind of mask."""

    table: ClassVar[str] = "bounds"
    p: float = 0.2
    images: int = 32

    @torch.no_grad()
    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        test = self.inlier_images("test").first(self.images)
        rows = []
        circuit, codes = run.circuit, Evidence(run.circuit, run.standardise(test.x)).codes()
        leaves = log_leaves(circuit, circuit.leaves.weights(), codes, torch.float64)
        for masks in BOTH_MASKS:
            for name, kind in TREATMENTS.items():
                treatment = kind(Dropout(self.p, masks, False))
                _, *layers = treatment.walk(circuit, treatment.store(circuit, torch.float64), leaves, None)
                for number, layer in enumerate(layers, start=1):
                    median = float(treatment.diagonal(layer.spread)[..., 0].expm1().median())
                    rows.append({"masks": masks, "covariance": name, "layer": number, "relative_variance": median})
        return {self.table: pd.DataFrame(rows).assign(source=test.source)}


@dataclass(frozen=True)
class Rounding(Classifier):
    """`probe_moments` on the first test image."""

    table: ClassVar[str] = "moment-errors"
    p: float = 0.2

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        test = self.inlier_images("test").first(1)
        table = pcnum.probe_moments(run.circuit, run.standardise(test.x), self.p, MASKS, root=False, source=test.source)
        return {self.table: table.drop(columns="p")}


@dataclass(frozen=True)
class Passes(Pair):
    """Each method's time and its distance from the long run. Monte Carlo's is a mean over some seeds."""

    table: ClassVar[str] = "passes"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        known, unknown = self.test_sets()
        x = run.standardise(torch.cat([known.x, unknown.x]))
        one_pass = run.estimators(x, self.p, self.long_run)
        truth = one_pass[LONG_RUN]().mean.cpu()
        found: dict[tuple[str, int], list[torch.Tensor]] = {}

        def estimate(key: tuple[str, int], seed: int) -> None:
            method, passes = key
            if method == MONTE_CARLO:
                posterior = pcnum.monte_carlo_posterior(
                    run.circuit, x, self.p, MASKS, passes, root=False, seed=seed, dtype=torch.float32
                )
            else:
                posterior = one_pass[method]()
            found.setdefault(key, []).append(posterior.clipped().cpu())

        keys = [(PLAIN, 1), (TDI, 1), (OURS, 1), *((MONTE_CARLO, passes) for passes in PASS_COUNTS)]
        turns = [[seed] for seed in range(1, REPEATS + 1)]
        seconds, _ = race(run.circuit.device, {key: partial(estimate, key) for key in keys}, turns)
        rows, count = [], len(known.x)
        for (method, passes), means in found.items():
            rows.append(
                {
                    "method": method,
                    "passes": passes,
                    "ms_an_image": 1e3 * np.median(seconds[method, passes]) / len(x),
                    "accuracy": np.mean([scores.accuracy(mean[:count], known.y) for mean in means]),
                    "distance_in": np.mean([scores.total_variation(mean[:count], truth[:count]) for mean in means]),
                    "distance_out": np.mean([scores.total_variation(mean[count:], truth[count:]) for mean in means]),
                }
            )
        return {self.table: pd.DataFrame(rows).assign(source=known.source)}


@dataclass(frozen=True)
class Speed(Job):
    """`dropout_speed` at one size."""

    table: ClassVar[str] = "dropout-speed"
    sums: int = 10
    device: str = "cpu"
    memory: bool = True

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        sizes: dict[str, Any] = {} if self.memory else {"images": 256, "repeats": 2}
        table = dropout_speed([self.sums], memory=self.memory, device=place.device, progress=place.progress, **sizes)
        return {self.table: table.drop(columns=["sums", "device"])}
