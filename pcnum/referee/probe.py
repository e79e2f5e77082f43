"""The probe: schemes and dtypes against a reference in every layer, as tidy tables."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import DTYPES, Precision, as_format, dtype_name, strict, unit_roundoff
from pcnum.arithmetic.schemes import SCHEMES, ExponentOverflow, Scheme, check_scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.hardware import describe
from pcnum.circuit.limits import MAX_DIGITS, one_of, warn, whole_number
from pcnum.referee.measure import Comparison, Readings, run_reference
from pcnum.reference.exact import working_bits
from pcnum.reference.inputs import read_inputs
from pcnum.reference.truth import REFERENCES

FEWEST_DIGITS = 25  # fewer would not leave the reference's own error far below float64's
COUNTS = ("underflowed", "subnormal", "nan", "spurious")
FAILURES = {"nan": "NaN", "spurious": "spurious mass", "underflowed": "underflow"}  # the gravest first


@dataclass(frozen=True, eq=False, repr=False)
class Examination:
    """What `examine` found, as tidy tables.

    An error is the computed log-probability minus the true one, in nats. It is infinite for a value that is lost or
    NaN. Values are read as float64 logarithms, so an error below about 1e-16 times the size of log p is the reading's
    own. That matters only for `Linear` and `PowerOfTwo` in float64. Every table names its `scheme`, `dtype` and `path`,
    and the run's `inputs`, `reference`, `source`, `device` and `hardware`. The columns of `layers` are these:

    - `layer`, `depth`: 0 is the leaves. The depth is the most regions on a way down, and differs only in a graph.
    - `max_error`: the largest absolute error, with all that earlier layers passed on.
    - `median_error`: the median of each input's median. Marginalised values count; zeros that are rightly 0 do not.
    - `max_finite_error`, `bias`: the largest absolute and the mean signed error of the non-zero values that survived.
    - `max_local_error`, `median_local_error`, `max_finite_local_error`: the same, when the layer is fed correctly
      rounded true inputs. Their rounding counts.
    - `bits_lost`, `local_bits_lost`: log₂(1 + error / u), for the largest errors. It can exceed the dtype's precision.
    - `bound`: the largest `error_bound`, or NaN where there is none, as for a user's scheme.
    - `values_probed`: regions × inputs × components.
    - `underflowed`, `nan`: the values that are read as 0 although the truth is not 0, and those that are NaN.
    - `spurious`: the values that are +inf, or positive where the truth is 0, as an epsilon makes them.
    - `subnormal`: the stored numbers, scales included, below the normal range.
    - `weights_underflowed`, `weights_subnormal`: the positive weights that are stored as 0, or as subnormal numbers.
    - `failure`: "NaN", "spurious mass", "underflow" or "none", whichever is the gravest in this layer.
    - `first_failed_layer`: missing if none failed. A lost value need not be fatal, so read the root's error too.
    - `worst_region`: the one with the most failed values, then the largest error, numbered as in `from_arrays`.
    - `gradient_error`: the sum of absolute errors over the sum of absolute truths, for the derivatives of Σ log p in
      the logarithms of the layer's weights. It resolves about 1e-16. A lost input gets no gradient, so losing all gives
      1. It is infinite if the gradient overflows or is NaN, and NaN if the scheme has none or log p is below -1e16.

    A region's `contribution` is the first-order effect of its local errors on log p, as a mean size over the inputs. A
    variable gets an even share of each region that holds it. Sizes add up where signs would cancel, so their total is
    usually well above the root's error. Where log p itself is lost, they show only where values failed.

    Args:
        layers: A row for each scheme, dtype and layer.
        regions: Each region's largest errors, `bound`, counts of failures, and `contribution`.
        variables: The error map: each `row`, `column` and `contribution`. `root_failed` says if some log p is lost.
        inputs: The true `log_p` of each input and head, and its signed `error`.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> pcnum.examine(circuit, [[1]], [pcnum.Linear()], [torch.float16]).root["failure"].tolist()
        ['none']
    """

    layers: pd.DataFrame
    regions: pd.DataFrame
    variables: pd.DataFrame
    inputs: pd.DataFrame

    @property
    def root(self) -> pd.DataFrame:
        """The rows of `layers` for the last layer: the error of log p itself."""
        return self.layers[self.layers["layer"] == self.layers["layer"].max()].reset_index(drop=True)


def probe(
    circuit: Circuit,
    x: Any,
    schemes: Iterable[Scheme] = SCHEMES,
    dtypes: Iterable[Any] = DTYPES,
    *,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    reference: str = "flint",
    digits: int = 30,
    gradients: bool = True,
    source: str = "unspecified",
    progress: bool = False,
) -> pd.DataFrame:
    """Measure each layer's errors, their bound, and what underflowed.

    Args:
        circuit, x, schemes, dtypes: As in `examine`.
        observed, device, path, reference, digits, gradients, source, progress: Likewise.
    Returns:
        A row for each scheme, dtype and layer: the table `layers` of an `Examination`, which defines its columns.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> table = pcnum.probe(circuit, [[1]], [pcnum.Linear()], [torch.float32, torch.float64])
        >>> table[table["layer"] == 0]["failure"].tolist()
        ['underflow', 'none']
    """
    return examine(
        circuit,
        x,
        schemes,
        dtypes,
        observed=observed,
        device=device,
        path=path,
        reference=reference,
        digits=digits,
        gradients=gradients,
        source=source,
        progress=progress,
    ).layers


def examine(
    circuit: Circuit,
    x: Any,
    schemes: Iterable[Scheme] = SCHEMES,
    dtypes: Iterable[Any] = DTYPES,
    *,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    reference: str = "flint",
    digits: int = 30,
    gradients: bool = True,
    source: str = "unspecified",
    progress: bool = False,
) -> Examination:
    """Compare every value of every layer with the reference, which runs once on the CPU.

    It holds about 80 bytes for each value of each input, and refuses what does not fit in memory. A scheme whose
    exponent cannot hold an input is left out, with a warning.

    Args:
        circuit, x: As in `log_likelihood`.
        schemes, dtypes: Every scheme is examined in every dtype, which may be an emulated format.
        observed, device: As in `log_likelihood`.
        path: "plain", "fast", or "auto" for the one that `log_likelihood` takes. The column `path` says which.
        reference: "flint", or the much slower "mpmath".
        digits: The reference's decimal digits, at least 25.
        gradients: Whether to measure the error of the gradient too.
        source: A label for the data, which is copied into the tables.
        progress: Whether to show progress bars.
    Returns:
        An `Examination`, which holds the tables.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> pcnum.examine(circuit, [[0], [1]], [pcnum.Linear()], [torch.float16]).inputs["error"].tolist()
        [0.0, -inf]
    """
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    one_of("reference", reference, REFERENCES)
    bits = working_bits(whole_number("digits", digits, FEWEST_DIGITS, MAX_DIGITS))
    named = _names([check_scheme(scheme) for scheme in listed(schemes, "schemes")])
    plan = list(product(named, dict.fromkeys(map(as_format, listed(dtypes, "dtypes")))))
    context: dict[str, Any] = {"inputs": len(evidence), "reference": reference, "source": source}
    tables = []
    with torch.inference_mode(False), torch.no_grad():
        circuit = circuit.on(device)
        context |= {"device": circuit.device.type, "hardware": describe(circuit.device)}
        for (_, scheme), dtype in plan:
            choose_evaluator(circuit, scheme, dtype, path)  # a path that does not exist fails before the long wait
        truth = run_reference(circuit, read_inputs(circuit, x, observed), reference, bits, progress)
        for (name, scheme), dtype in tqdm(plan, "schemes", disable=not progress):
            with strict(circuit.device):
                evaluator = choose_evaluator(circuit, scheme, dtype, path)
                comparison = Comparison(circuit, evidence, truth, scheme, dtype, evaluator)
                try:
                    readings = comparison.readings()
                except ExponentOverflow:
                    far = f"an input is so far from the leaves' means that the exponent of {name} cannot hold it"
                    warn(f"{far}, so the tables have no rows for it in {dtype_name(dtype)}")
                    continue
                layers, regions = _layer_table(comparison, readings, gradients), _region_table(circuit, readings)
            variables = variable_table(circuit, regions["contribution"].to_numpy())
            variables["root_failed"] = layers["failure"].iloc[-1] != "none"
            keys = {"scheme": name, "dtype": dtype_name(dtype), "path": evaluator.path}
            found = (layers, regions, variables, _input_table(comparison, readings[-1]))
            tables.append([table.assign(**keys, **context)[[*keys, *table, *context]] for table in found])
    if not tables:
        raise ExponentOverflow(f"{far}; probe another scheme")
    return Examination(*(pd.concat(group, ignore_index=True) for group in zip(*tables, strict=True)))


def listed(given: Any, name: str) -> list[Any]:
    """One item stands for a list of one."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"{name} is empty, so there is nothing to run")
    return items


def _names(schemes: Sequence[Scheme]) -> list[tuple[str, Scheme]]:
    """Schemes that share a name are numbered, so that their rows stay apart."""
    seen: Counter[str] = Counter()
    named = []
    for scheme in schemes:
        seen[scheme.name] += 1
        named.append((scheme.name + (f" ({seen[scheme.name]})" if seen[scheme.name] > 1 else ""), scheme))
    return named


def _layer_table(comparison: Comparison, readings: list[Readings], gradients: bool) -> pd.DataFrame:
    depths, rows = comparison.circuit.depths(), []
    for number, (layer, weights) in enumerate(zip(readings, comparison.small_weights(), strict=True)):
        dtype = comparison.dtype
        u = unit_roundoff(Precision(dtype.of_layer(number).values) if isinstance(dtype, Precision) else dtype)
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
            "values_probed": comparison.truth.layers[number].high.size,
            **{name: layer[name].sum() for name in COUNTS},
            "weights_underflowed": weights[0],
            "weights_subnormal": weights[1],
            "worst_region": comparison.circuit.starts[number] + np.lexsort((-largest, -failures))[0],
            "failure": next((text for name, text in FAILURES.items() if layer[name].any()), "none"),
        }
        rows.append(row)
    first = next((row["layer"] for row in rows if row["failure"] != "none"), None)
    table = pd.DataFrame(rows).assign(first_failed_layer=pd.array([first] * len(rows), dtype="Int64"), depth=depths)
    return table.assign(gradient_error=comparison.gradient_errors()) if gradients else table


def _median(medians: np.ndarray) -> float:
    return 0.0 if np.isnan(medians).all() else float(np.nanmedian(medians))


def _largest(errors: np.ndarray) -> float:
    return float(errors.max()) if errors.max() >= 0 else math.nan


def _region_table(circuit: Circuit, readings: list[Readings]) -> pd.DataFrame:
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
    layers = []
    for start, layer in zip(circuit.starts[1:], circuit.layers, strict=False):
        partitions = layer.child_regions.reshape(len(layer.logits), -1, layer.child_regions.shape[-1])
        layers.append((slice(start, start + len(partitions)), partitions[:, 0]))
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


def _input_table(comparison: Comparison, root: Readings) -> pd.DataFrame:
    log_p = comparison.truth.layers[-1].high[0]
    inputs, heads = np.indices(log_p.shape).reshape(2, -1)
    return pd.DataFrame({"input": inputs, "head": heads, "log_p": log_p.ravel(), "error": root["root_error"].T.ravel()})
