"""How it works: sampled masks beside the moments, the bounds, rounding, and accuracy against cost."""

import time
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.arithmetic.plain import log_leaves
from pcnum.bench.dropout import dropout_speed
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.hardware import torch_threads
from pcnum.experiments.sweep import Job, Place
from pcnum.experiments.tdi.outliers import Pair
from pcnum.experiments.tdi.run import LONG_RUN, MASKS, MONTE_CARLO, PASSES, PLAIN, TDI, Classifier
from pcnum.experiments.tdi.tables import training_names
from pcnum.referee.timing import conditions, timed
from pcnum.uncertainty import scores
from pcnum.uncertainty.masks import MASKS as BOTH_MASKS
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.posteriors import Posterior
from pcnum.uncertainty.treatments import TREATMENTS

STRATIFIED = "Monte Carlo, stratified"
PASS_COUNTS = {MONTE_CARLO: (1, 10, 30, 100), STRATIFIED: (10, 30, 50, 60, 70, 80, 100)}
SEEDS = range(1, 13)  # the long run has the seed 0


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
class MomentErrors(Classifier):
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
    """Each method's distance from the long run, and its time: one thread's CPU time, or the clock's on a GPU.

    All images share a pass's masks, so one seed is one draw. A row has the mean of `SEEDS`, and its standard error.
    """

    table: ClassVar[str] = "passes"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run, sets = self.train(place), self.test_sets()
        x, count = run.standardise(torch.cat([images.x for images in sets])), len(sets.inliers.x)
        truth = run.estimators(x, self.p, self.long_run)[LONG_RUN]().mean.cpu()

        def estimate(x: Tensor, method: str, passes: int, seed: int) -> Posterior:
            if method not in PASS_COUNTS:
                return run.estimators(x, self.p)[method]()
            options: dict[str, Any] = {"root": False, "stratified": method == STRATIFIED, "dtype": torch.float32}
            return pcnum.monte_carlo_posterior(run.circuit, x, self.p, MASKS, passes, seed=seed, **options)

        keys = [(PLAIN, 1), (TDI, 1), *((method, n) for method, counts in PASS_COUNTS.items() for n in counts)]
        turns = [(*key, seed) for seed in SEEDS for key in keys]
        rows, device = [], run.circuit.device
        with torch_threads(1):  # an idle thread spins, and that would count as CPU time
            for method in (PLAIN, TDI, *PASS_COUNTS):
                estimate(x[:1], method, 1, 0)  # which compiles its kernel
            for method, passes, seed in turns:
                began = time.process_time()
                seconds, found = timed(device, estimate, x, method, passes, seed)
                seconds = time.process_time() - began if device.type == "cpu" else seconds
                mean = found.clipped().cpu()
                rows.append(
                    {
                        "method": method,
                        "passes": passes,
                        "ms_an_image": 1e3 * seconds / len(x),
                        "accuracy": scores.accuracy(mean[:count], sets.inliers.y),
                        "distance_in": scores.total_variation(mean[:count], truth[:count]),
                        "distance_out": scores.total_variation(mean[count:], truth[count:]),
                    }
                )
            origin = {"source": sets.source, "hardware": conditions(device)}
        draws = pd.DataFrame(rows).groupby(["method", "passes"], sort=False)
        errors = draws[["distance_in", "distance_out"]].sem().add_suffix("_error")
        return {self.table: draws.mean().join(errors).reset_index().assign(**origin)}


def run_names(table: pd.DataFrame) -> pd.Series:
    """Each row's run of `Passes`, in words."""
    names = training_names(table) + ", p = " + table["p"].astype(str)
    for column in ("train_p", "outliers", "long_run"):
        if table[column].nunique() > 1:
            names += f", {column} = " + table[column].astype(str)
    return names


def cheapest_matches(table: pd.DataFrame) -> pd.DataFrame:
    """Find the fewest stratified passes that are as near to the long run as 100 ordinary ones, on both sets.

    Args:
        table: Rows of the result table `passes`.
    Returns:
        A row for each run that has such a match, with its `run`, its `passes`, and its `share_of_time`.
    Example:
        >>> from pcnum.experiments.tdi.workings import cheapest_matches
        >>> len(cheapest_matches(pd.DataFrame()))
        0
    """
    matches = []
    for run, rows in table.groupby(run_names(table), sort=False) if len(table) else []:
        for usual in rows[(rows["method"] == MONTE_CARLO) & (rows["passes"] == PASSES)].itertuples():
            near = (rows["distance_in"] <= usual.distance_in) & (rows["distance_out"] <= usual.distance_out)
            found = rows[near & (rows["method"] == STRATIFIED)].nsmallest(1, "passes")
            matches += [
                (run, n, ms / usual.ms_an_image) for n, ms in zip(found["passes"], found["ms_an_image"], strict=True)
            ]
    return pd.DataFrame(matches, columns=["run", "passes", "share_of_time"])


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
