"""Figure 3, and a model of a training step's time from the machine's bandwidth and arithmetic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.optimize import nnls

from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.schemes import Scheme, check_scheme
from pcnum.bench.contestants import Ours
from pcnum.bench.fresh import run_fresh, training_memory
from pcnum.bench.turns import time_steps
from pcnum.bench.workload import DATASET, Workload
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import one_of
from pcnum.datasets import load_dataset
from pcnum.experiments.noflo.operations import cycles, paper_operations
from pcnum.experiments.noflo.recipes import BATCH_SIZES
from pcnum.experiments.noflo.run import BY_NAME
from pcnum.experiments.sweep import Job, Place
from pcnum.referee.timing import conditions, race

BATCH = BATCH_SIZES["paper"]
STEPS_IN_AN_EPOCH = math.ceil(57_000 / BATCH)  # MNIST, less its validation images
TERMS = ["steps", "bytes", "flops", "values"]
_RATES = {"bytes": "GB/s", "flops": "GFLOP/s", "values": "billion values a second"}
_SIGNIFICANCE = 0.01


def _workload(components: int, device: str) -> Workload:
    return Workload((28, 28), components, resolve_device(device, torch.device("cpu")))


def measure_training(schemes: Sequence[Scheme], components: int, *, device: str = "cpu") -> pd.DataFrame:
    """Time each scheme's step on the tuned and the plain path, in turns, and find its peak memory in a fresh process.

    Args:
        schemes: Ours or your own. On the tuned path, a subclass gets at most the fused optimiser, and no other kernel.
        components: C, of a circuit for 28×28 images.
        device: "cpu" or "cuda".
    Returns:
        Rows like those of the table `timing`, for `plots.time_and_memory`. `epoch_s` is extrapolated from the median
        of `steps` steps. On a GPU the memory is `max_memory_allocated`; on a CPU it is the resident set, and
        `baseline_mb` is what the imports take.
    """
    if not schemes:
        raise ValueError("schemes must hold at least one scheme")
    work = _workload(components, device)
    entries = [Ours(work, path, check_scheme(scheme)) for path in ("auto", "plain") for scheme in schemes]
    work.require_room(len(entries), training=True)
    steps = pd.DataFrame(time_steps(entries, 1000, BATCH, warmup=1, repeats=3, steps=1 + 64 // components))
    memory = pd.DataFrame([run_fresh(training_memory, entry, BATCH) for entry in entries])
    rows = {
        "components": components,
        "device": device,
        "scheme": steps["scheme"],
        "path": steps["contestant"].replace("auto", "tuned"),
        "step_ms": steps["value"],
        "q1_ms": steps["q1"],
        "q3_ms": steps["q3"],
        "steps": steps["samples"],
        "epoch_s": steps["value"] * STEPS_IN_AN_EPOCH / 1e3,
        "peak_mb": memory["value"],
        "baseline_mb": memory["baseline_mb"],
        "source": load_dataset(DATASET).label,
        "hardware": conditions(device),
    }
    return pd.DataFrame(rows)


@dataclass(frozen=True)
class Timing(Job):
    """`measure_training`, for schemes of ours by their names."""

    table: ClassVar[str] = "timing"

    components: int
    schemes: str = "NoFlo LogSumExp PowerOfTwo"
    device: str = "cpu"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        schemes = [BY_NAME[one_of("a scheme", name, BY_NAME)] for name in self.schemes.split()]
        rows = measure_training(schemes, self.components, device=place.device)
        return {self.table: rows.drop(columns=["components", "device", "hardware"])}  # which the sweep adds


@dataclass(frozen=True)
class Cost(Job):
    """`NoFlo`'s tuned step at several C, all in turns, for `fit_cost_model`.

    The sizes in `fitted` are timed at batches of 25 and 100, and those in `held_out` at the paper's 50.
    """

    table: ClassVar[str] = "cost"

    fitted: str
    held_out: str
    device: str = "cpu"

    @torch.no_grad()
    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        sizes = [(int(c), batch, "fitted") for c in self.fitted.split() for batch in (BATCH // 2, 2 * BATCH)]
        sizes += [(int(c), BATCH, "held out") for c in self.held_out.split()]
        largest = _workload(max(components for components, _, _ in sizes), place.device)
        largest.require_room(3, training=True)
        x = largest.images(12 * 2 * BATCH)

        def step_on_batch(step: Callable[[np.ndarray], object], batch: int, number: int) -> object:
            return step(batch * number + np.arange(batch))

        calls = {}
        for components, batch, role in sizes:
            entry = Ours(_workload(components, place.device), "auto", BY_NAME["NoFlo"])
            entry.build()
            calls[components, batch, role] = partial(step_on_batch, entry.stepper(x), batch)
        with strict(largest.device):
            race(largest.device, calls, [[0, 1]])
            seconds, _ = race(largest.device, calls, [[n, n + 1] for n in range(2, 12, 2)])
        rows = [(*size, 1e3 * np.median(times), len(times)) for size, times in seconds.items()]
        table = pd.DataFrame(rows, columns=["components", "batch", "role", "step_ms", "samples"])
        return {self.table: table.assign(source=load_dataset(DATASET).label)}


def work_in_a_step(components: int, batch: int) -> list[float]:
    """The `TERMS`: one step, 24 bytes a parameter, 6 operations a weight and image, and the values in all regions."""
    work = Workload((28, 28), components)
    regions = work.tree.variables + sum(map(len, work.tree.layers))
    return [1, 24 * work.parameters, 6 * work.weights * batch, regions * components * batch]


def fit_cost_model(cost: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Fit the prices of the `TERMS` to measured steps, by non-negative least squares on the relative error.

    Args:
        cost: The rows of the result table `cost` for one device. Only those whose `role` is "fitted" set the prices.
    Returns:
        The table with each row's `model_ms`, relative `miss` and `paper_ms`, and the prices in seconds. `paper_ms` is
        Equation 24 for every image, times the one factor that suits the same rows best, since clock cycles are not
        seconds. A price can be 0, or little but noise, so show them with `price_table`.
    Example:
        >>> from pcnum.experiments.noflo.cost import fit_cost_model
        >>> from pcnum.publishing.notebook import Results
        >>> table, prices = fit_cost_model(Results()["cost"].query("device == 'cpu'"))
        >>> prices.index.tolist()
        ['steps', 'bytes', 'flops', 'values']
    """
    work = _work(cost)
    paper = np.polyval(cycles(paper_operations()).loc["NoFlo, as printed"], cost["components"]) * cost["batch"]
    fitted, seconds = (cost["role"] == "fitted").to_numpy(), cost["step_ms"].to_numpy() / 1e3
    if fitted.sum() < len(TERMS):
        raise ValueError(f"{len(TERMS)} prices need as many fitted rows, and the table has {fitted.sum()}")
    paper_work = paper.to_numpy(float)[:, None]
    prices, factor = (_fit(terms[fitted], seconds[fitted])[0] for terms in (work, paper_work))
    table = cost.assign(model_ms=1e3 * work @ prices, paper_ms=1e3 * paper_work @ factor)
    return table.assign(miss=table["model_ms"] / table["step_ms"] - 1), pd.Series(prices, TERMS)


def price_table(cost: pd.DataFrame) -> pd.DataFrame:
    """Say what each term of the cost model comes to, where the measured steps determine that.

    The terms grow together, and arithmetic can hide behind the wait for memory. The fit may then give a term a price
    near 0, whose inverse is no rate of any machine. So a term gets a figure only if the fit is significantly worse
    without it, by an F-test at the 1% level.

    Args:
        cost: The rows of the result table `cost` for one device.
    Returns:
        A row for each of the `TERMS`. `largest_share` is the most that it takes of any fitted step, and `amounts_to`
        is text, such as "47 GB/s" or "not determined by these timings".
    Example:
        >>> from pcnum.experiments.noflo.cost import price_table
        >>> from pcnum.publishing.notebook import Results
        >>> price_table(Results()["cost"].query("device == 'cpu'"))["term"].tolist()
        ['steps', 'bytes', 'flops', 'values']
    """
    prices, fitted = fit_cost_model(cost)[1].to_numpy(), cost[cost["role"] == "fitted"]
    work, seconds = _work(fitted), fitted["step_ms"].to_numpy() / 1e3
    squares, freedom = _fit(work, seconds)[1], len(fitted) - len(TERMS)
    noise = max(squares / freedom, np.finfo(float).eps) if freedom else math.inf
    rows = []
    for number, (term, price) in enumerate(zip(TERMS, prices, strict=True)):
        worsening = _fit(np.delete(work, number, axis=1), seconds)[1] - squares
        text = "not determined by these timings"
        if freedom and worsening > noise * stats.f.isf(_SIGNIFICANCE, 1, freedom):
            text = f"{1e-9 / price:.3g} {_RATES[term]}" if term in _RATES else f"{1e3 * price:.3g} ms a step"
        rows.append((term, (work[:, number] * price / (work @ prices)).max(), text))
    return pd.DataFrame(rows, columns=["term", "largest_share", "amounts_to"])


def _work(cost: pd.DataFrame) -> np.ndarray:
    return np.array([work_in_a_step(c, batch) for c, batch in zip(cost["components"], cost["batch"], strict=True)])


def _fit(terms: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, float]:
    """The prices, and the sum of the squared relative errors that they leave."""
    relative = terms / seconds[:, None]
    scaled, residual = nnls(relative / relative.max(0), np.ones(len(relative)))
    return scaled / relative.max(0), residual**2
