"""Tidy tables from a trial's raw measurements. docs/probe.md defines every column."""

import math
from typing import Any

import numpy as np
import pandas as pd

from pcnum.arithmetic.precision import Precision, unit_roundoff
from pcnum.circuit.circuit import Circuit
from pcnum.referee.measure import Readings, Trial

COUNTS = ("underflowed", "subnormal", "nan", "spurious")
FAILURES = {"nan": "NaN", "spurious": "spurious mass", "underflowed": "underflow"}  # the gravest first


def layer_table(trial: Trial, readings: list[Readings], gradients: bool) -> pd.DataFrame:
    depths, rows = trial.circuit.depths(), []
    for number, (layer, weights) in enumerate(zip(readings, trial.small_weights(), strict=True)):
        u = unit_roundoff(
            Precision(trial.dtype.of_layer(number).values) if isinstance(trial.dtype, Precision) else trial.dtype
        )
        survivors, largest = layer["survivors"].sum(), layer["max_finite_error"].max(1)
        failures = sum(layer[name].sum(1) for name in FAILURES)
        row: dict[str, Any] = {
            "layer": number,
            "max_error": layer["max_error"].max(),
            "median_error": _median(layer["median_error"]),
            "max_finite_error": _largest(largest),
            "bias": layer["error_sum"].sum() / survivors if survivors else math.nan,
            "bits_lost": math.log2(1 + layer["max_error"].max() / u),
            "max_local_error": layer["max_local_error"].max(),
            "median_local_error": _median(layer["median_local_error"]),
            "max_finite_local_error": _largest(layer["max_finite_local_error"]),
            "local_bits_lost": math.log2(1 + layer["max_local_error"].max() / u),
            "bound": layer["bound"].max(),
            "values_probed": trial.standard.layers[number].high.size,
            **{name: layer[name].sum() for name in COUNTS},
            "weights_underflowed": weights[0],
            "weights_subnormal": weights[1],
            "worst_region": trial.circuit.starts[number] + np.lexsort((-largest, -failures))[0],
            "failure": next((text for name, text in FAILURES.items() if layer[name].any()), "none"),
        }
        rows.append(row)
    first = next((row["layer"] for row in rows if row["failure"] != "none"), None)
    table = pd.DataFrame(rows).assign(first_failed_layer=pd.array([first] * len(rows), dtype="Int64"), depth=depths)
    return table.assign(gradient_error=trial.gradient_errors()) if gradients else table


def _median(medians: np.ndarray) -> float:
    return 0.0 if np.isnan(medians).all() else float(np.nanmedian(medians))


def _largest(errors: np.ndarray) -> float:
    return float(errors.max()) if errors.max() >= 0 else math.nan


def region_table(circuit: Circuit, readings: list[Readings]) -> pd.DataFrame:
    def column(name: str, over_inputs: Any) -> np.ndarray:
        return np.concatenate([over_inputs(layer[name], axis=1) for layer in readings])

    return pd.DataFrame(
        {"layer": np.repeat(range(len(readings)), np.diff(circuit.starts)), "region": range(circuit.starts[-1])}
        | {name: column(name, np.max) for name in ("max_error", "max_local_error", "bound")}
        | {"contribution": column("contribution", np.mean)}
        | {name: column(name, np.sum) for name in COUNTS}
    )


def variable_table(circuit: Circuit, contributions: np.ndarray) -> pd.DataFrame:
    """Share each region's contribution to the root's error evenly among its variables."""
    # A region's first partition holds each of its variables once, so shares are handed down through those.
    scopes = circuit.leaves.scopes.cpu().numpy()
    firsts = [
        layer.child_regions.reshape(len(layer.logits), -1, layer.child_regions.shape[-1]) for layer in circuit.layers
    ]
    layers = [
        (slice(start, start + len(rows)), rows[:, 0]) for start, rows in zip(circuit.starts[1:], firsts, strict=False)
    ]
    sizes = np.zeros(circuit.starts[-1] + 1)  # the last serves the padding
    sizes[: len(scopes)] = (scopes >= 0).sum(1)
    for regions, children in layers:
        sizes[regions] = sizes[children].sum(1)
    per_variable = np.append(contributions / sizes[:-1], 0)
    for regions, children in reversed(layers):
        np.add.at(per_variable, children, per_variable[regions, None])
    shares = np.bincount(scopes[scopes >= 0], per_variable[np.nonzero(scopes >= 0)[0]])
    variables = np.arange(circuit.variables)
    row, column = np.divmod(variables, circuit.image_shape[1] if circuit.image_shape else circuit.variables)
    return pd.DataFrame({"variable": variables, "row": row, "column": column, "contribution": shares})


def input_table(trial: Trial, root: Readings) -> pd.DataFrame:
    log_p = trial.standard.layers[-1].high[0]
    inputs, heads = np.indices(log_p.shape).reshape(2, -1)
    return pd.DataFrame({"input": inputs, "head": heads, "log_p": log_p.ravel(), "error": root["root_error"].T.ravel()})
