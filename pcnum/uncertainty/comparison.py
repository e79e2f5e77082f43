"""The plain posterior, TDI and Monte Carlo dropout side by side, on inputs that a classifier knows and on outliers."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.evidence import Evidence, check_labels
from pcnum.circuit.limits import MAX_PASSES, MAX_SEED, share, whole_number
from pcnum.referee.timing import conditions, timed
from pcnum.uncertainty import scores
from pcnum.uncertainty.masks import working_dtype
from pcnum.uncertainty.monte_carlo import monte_carlo_posterior
from pcnum.uncertainty.posteriors import AUTHORS_DROPOUT, Posterior, checked_log_priors, posterior, unclipped_tdi

PLAIN, TDI, MONTE_CARLO, STRATIFIED = "plain", "TDI", "Monte Carlo", "Monte Carlo, stratified"
_FIRST = ["method", "passes", "ms_an_input", "accuracy", "roc_auc", "area_in", "area_out"]  # pandas hides the middle


def compare_dropout(
    circuit: Circuit,
    inliers: Any,
    outliers: Any,
    p: float = 0.2,
    *,
    labels: Any = None,
    passes: int | Sequence[int] = 100,
    stratified: int | Sequence[int] = (),
    long_run: int = 0,
    repeats: int = 1,
    seed: int = 0,
    cpu_time: bool = False,
    priors: Any = None,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device | None = None,
) -> pd.DataFrame:
    """Score and time the plain posterior, TDI and Monte Carlo dropout, as the TDI paper compares them.

    An input's score is the entropy of its posterior, as a share of the largest, and a threshold flags the inputs
    that reach it. Dropout is that of `tdi_posterior`: on product nodes, and not at the root.

    Args:
        circuit: A trained classifier, with a head for each class.
        inliers: Inputs like those that trained it, as in `log_likelihood`. A table's gaps and a masked array's
            masked entries are marginalised.
        outliers: Inputs of another kind, prepared in the same way. With None, the inliers are scored alone.
        p: The probability of a drop, in [0, 1).
        labels: The inliers' classes, counted from 0. They add `accuracy` and `calibration_error`.
        passes: How many passes Monte Carlo averages. A list gives a row for each number, and `[]` gives none.
        stratified: The same for the stratified passes of `dropout_posterior`.
        long_run: So many other passes stand in for Monte Carlo's limit. They add `distance_in` and `distance_out`,
            the mean total variation from it.
        repeats: How often each method runs, with new masks and a row of its own.
        seed: Decides the masks. The long run has this seed, and the repeats have the next ones.
        cpu_time: Whether to count this process's CPU time, which other programs hardly move, and not the clock's.
            Take it with one thread, since idle threads spin.
        priors, dtype, device: As in `tdi_posterior`.

    Returns:
        A row for each method, which `pcnum.plots.flagged` and `flagged_difference` draw. `ms_an_input` is its time,
        once its kernel is compiled. `roc_auc` and `fpr_at_95` are as in `pcnum.uncertainty.scores`.
        `best_difference` is the most by which the percentage of outliers flagged exceeds that of the inliers. It lies
        at `best_threshold`, which flags `error_in` percent of the inliers and misses `error_out` percent of the
        outliers. These columns end in `_in` for the inliers and in `_out` for the outliers: `entropies` is the list
        of scores, `area` is 100 times their mean, and `median_entropy` is their median; `deviation` is the median
        standard deviation of the predicted class's probability; `left_simplex` counts the inputs, of `inputs`, at
        which TDI's expansion left [0, 1].

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]], [([[0]], [np.eye(2)])])
        >>> table = pcnum.compare_dropout(circuit, [[0], [1]], [[2]], labels=[0, 1])
        >>> table[["method", "accuracy", "roc_auc"]].values.tolist()
        [['plain', 1.0, 1.0], ['TDI', 1.0, 1.0], ['Monte Carlo', 1.0, 1.0]]
    """
    circuit, p = check_circuit(circuit).on(device), share("p", p)
    dtype = working_dtype(dtype)
    checked_log_priors(priors, circuit.heads)  # here, so that no set of inputs is blamed for them
    sides = {}
    for side, x in ({"in": inliers} if outliers is None else {"in": inliers, "out": outliers}).items():
        with _about(side):
            sides[side] = Evidence(circuit, x)
            sides[side].require_inputs()
    if labels is not None:
        labels = check_labels(labels, len(sides["in"]), circuit.heads)
    runs = [(PLAIN, 1), (TDI, 1)]
    runs += [(MONTE_CARLO, count) for count in _counts("passes", passes)]
    runs += [(STRATIFIED, count) for count in _counts("stratified", stratified)]
    long_run, repeats = whole_number("long_run", long_run, 0, MAX_PASSES), whole_number("repeats", repeats)
    seed = whole_number("seed", seed, 0, MAX_SEED - repeats)

    def ask(side: str, method: str, count: int, seed: int, rows: slice = slice(None)) -> Posterior:
        x, observed = sides[side].x[rows], sides[side].observed
        options: dict[str, Any] = {"priors": priors, "dtype": dtype}
        options["observed"] = None if observed is None else observed[rows]
        with _about(side):
            if method == PLAIN:
                return posterior(circuit, x, **options)
            if method == TDI:
                return unclipped_tdi(circuit, x, p, **options)
            options |= AUTHORS_DROPOUT | {"passes": count, "seed": seed, "stratified": method == STRATIFIED}
            return monte_carlo_posterior(circuit, x, p, **options)

    for method, count in dict(reversed(runs)).items():  # a first call compiles a kernel, which must not be timed
        ask("in", method, count, seed + 1, slice(1))
    limits = {side: ask(side, MONTE_CARLO, long_run, seed).mean for side in sides} if long_run else {}
    rows = []
    for repeat in range(1, repeats + 1):  # the methods take turns, so that a drift in speed falls on all alike
        for method, count in runs:
            began = time.process_time()
            calls = [timed(circuit.device, ask, side, method, count, seed + repeat) for side in sides]
            seconds, found = zip(*calls, strict=True)
            taken = time.process_time() - began if cpu_time else sum(seconds)
            row: dict[str, Any] = {"method": method, "passes": count}
            row["ms_an_input"] = 1e3 * taken / sum(map(len, sides.values()))
            if labels is not None:
                row["accuracy"] = scores.accuracy(found[0].clipped(), labels)
                row["calibration_error"] = scores.calibration_error(found[0].clipped(), labels)
            for side, result in zip(sides, found, strict=True):
                row |= {f"{name}_{side}": value for name, value in _summary(result, limits.get(side)).items()}
            if outliers is not None:
                row |= _detection(row["entropies_in"], row["entropies_out"])
            rows.append(row)
    table = pd.DataFrame(rows).assign(p=p, hardware=conditions(circuit.device))
    first = [name for name in _FIRST if name in table]
    return table[[*first, *table.columns.drop(first)]]


def flagged_curve(inliers: Sequence[float], outliers: Sequence[float]) -> pd.DataFrame:
    """The percentages `flagged_in` and `flagged_out` of the scores that reach each `threshold`.

    The thresholds are the scores themselves, with 0 and 1. A grid would step over a confident circuit's peak, which
    can lie at 0.001.
    """
    thresholds = np.unique(np.concatenate([[0.0, 1.0], inliers, outliers]))
    curve = {"threshold": thresholds}
    for name, values in {"flagged_in": inliers, "flagged_out": outliers}.items():
        curve[name] = 100 * (len(values) - np.searchsorted(np.sort(values), thresholds)) / len(values)
    return pd.DataFrame(curve)


def over_repeats(table: pd.DataFrame) -> pd.DataFrame:
    """The mean time, accuracy and distances of each method and number of passes, with standard errors."""
    if table["p"].nunique() > 1:
        raise ValueError("the table has several rates p, which have different limits; take the rows of one")
    repeats = table.groupby(["method", "passes"], sort=False)
    distances = [name for name in ("distance_in", "distance_out") if name in table]
    means = repeats[[name for name in ("ms_an_input", "accuracy", *distances) if name in table]].mean()
    return means.join(repeats[distances].sem().add_suffix("_error")).reset_index()


@contextmanager
def _about(side: str) -> Iterator[None]:
    """Say of a refusal whether it is about the inliers or the outliers."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"with x as the {side}liers: {error}") from error


def _counts(name: str, given: Any) -> list[int]:
    return [whole_number(name, count, most=MAX_PASSES) for count in (given if np.ndim(given) else [given])]


def _summary(found: Posterior, limit: Tensor | None) -> dict[str, Any]:
    mean = found.clipped()
    entropy = scores.entropy(mean).cpu()
    variance = found.variance.gather(1, mean.argmax(1, keepdim=True)).cpu()
    summary = {
        "area": scores.slides_area(entropy),
        "median_entropy": np.median(entropy.numpy()),
        "deviation": np.median(variance.sqrt().numpy()),
        "left_simplex": int(found.outside.sum()),
        "inputs": len(mean),
        "entropies": entropy.tolist(),  # a list, because a CSV file would keep only the ends of an array
    }
    if limit is not None:
        summary["distance"] = scores.total_variation(mean, limit)
    return summary


def _detection(inliers: Any, outliers: Any) -> dict[str, float]:
    curve = flagged_curve(inliers, outliers)
    peak = curve.iloc[(curve["flagged_out"] - curve["flagged_in"]).argmax()]
    return {
        "roc_auc": scores.roc_auc(inliers, outliers),
        "fpr_at_95": scores.false_positive_rate(inliers, outliers),
        "best_difference": peak["flagged_out"] - peak["flagged_in"],
        "best_threshold": peak["threshold"],
        "error_in": peak["flagged_in"],
        "error_out": 100 - peak["flagged_out"],
    }
