"""The probe: schemes and dtypes against a reference in every layer, as tidy tables."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.precision import DTYPES, Dtype, Precision, as_format, dtype_name, strict, unit_roundoff
from pcnum.arithmetic.schemes import SCHEMES, ExponentOverflow, Scheme, check_scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.hardware import describe
from pcnum.circuit.limits import MAX_DIGITS, MEDIUM, block_rows, one_of, require_memory, warn, whole_number
from pcnum.referee.measure import COUNTS, LARGEST, SUMS, Comparison, TrueLayer
from pcnum.reference.exact import working_bits
from pcnum.reference.inputs import input_reader, values_per_input
from pcnum.reference.truth import DOUBLE_DOUBLE, REFERENCES

FEWEST_DIGITS = 25  # fewer would not leave the reference's own error far below float64's
FAILURES = {"nan": "NaN", "spurious": "spurious mass", "underflowed": "underflow"}  # the gravest first
PERCENTILES = (5, 50, 95)
_REGION_COLUMNS = ("layer", "region", "max_error", "max_local_error", "bound", "contribution", *COUNTS)
_BLOCK = 3 * MEDIUM  # values. Each block pays for reading all the weights, and a larger one falls out of the cache
_CHECKED = 3  # inputs, against arbitrary precision
_BYTES_PER_WEIGHT, _BYTES_PER_ROW = 72, 256  # at the peak, with one scheme's own share; and in the table of inputs


@dataclass(frozen=True, eq=False, repr=False)
class Examination:
    """What `examine` found, as tidy tables.

    An error is the logarithm of what a scheme stores minus the true one, in nats. It is infinite for a value that is
    lost or NaN. A query's result is rounded once more, to a float64 logarithm. Every table names its `scheme`, `dtype`
    and `path`, and the run's `inputs`, `reference`, `source`, `device` and `hardware`. The default reference adds how
    many inputs it could not vouch for (`inputs_handed_over`), and that on so many of the worst (`inputs_checked`), no
    value was farther than `check_error` from arbitrary precision (`checked_against`). `layers` has these columns:

    - `layer`, `depth`: 0 is the leaves. The depth is the most regions on a way down, and differs only in a graph.
    - `max_error`: the largest absolute error, with all that earlier layers passed on.
    - `median_error`: the median of each input's median. Marginalised values count; zeros that are rightly 0 do not.
    - `max_finite_error`, `bias`: the largest absolute and the mean signed error of the non-zero values that survived.
    - `max_local_error`, `median_local_error`, `max_finite_local_error`: the same, when the layer is fed correctly
      rounded true inputs. Their rounding counts.
    - `bits_lost`, `local_bits_lost`: log₂(1 + error / u), for the largest errors. It can exceed the dtype's precision.
    - `worst_input`: the first row of `x` that has the layer's `max_error`.
    - `input_error_5`, `input_error_50`, `input_error_95`: percentiles, over the inputs, of each one's largest error.
    - `resolution`, `local_resolution`: a smaller error may be the probe's own. It is about 1e-25 for pcnum's schemes.
      For one without `read_exactly`, or locally without `encode`, it is the last place of a float64 logarithm.
    - `bound`: the largest `error_bound` among `inputs_bounded` inputs (see `every_bound` in `examine`), or NaN where
      there is none, as for a user's scheme.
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
      1. It is infinite if the gradient overflows or is NaN, and NaN if the scheme has none or log p is below -1e15.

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
    reference: str = DOUBLE_DOUBLE,
    digits: int = 30,
    gradients: bool = True,
    every_bound: bool = False,
    source: str = "unspecified",
    progress: bool = False,
) -> pd.DataFrame:
    """Measure each layer's errors, their bound, and what underflowed.

    Args:
        circuit, x, schemes, dtypes: As in `examine`.
        observed, device, path, reference, digits, gradients, every_bound, source, progress: Likewise.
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
        every_bound=every_bound,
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
    reference: str = DOUBLE_DOUBLE,
    digits: int = 30,
    gradients: bool = True,
    every_bound: bool = False,
    source: str = "unspecified",
    progress: bool = False,
) -> Examination:
    """Compare every value of every layer with the reference, which runs once on the CPU.

    It streams the inputs, and keeps a few numbers for each input and layer. The schemes and their comparison with the
    truth run on the device. A scheme whose exponent cannot hold an input is left out, with a warning.

    Args:
        circuit, x: As in `log_likelihood`.
        schemes, dtypes: Every scheme is examined in every dtype, which may be an emulated format.
        observed, device: As in `log_likelihood`.
        path: "plain", "fast", or "auto" for the one that `log_likelihood` takes. The column `path` says which.
        reference: "double-double", the slower "flint", or the much slower "mpmath".
        digits: The decimal digits of flint or mpmath, at least 25.
        gradients: Whether to measure the error of the gradient too.
        every_bound: Whether to bound every input, which takes several times as long. Otherwise these are bounded: the
            first three million values' worth, and in each layer the worst input and the one with the largest logarithm.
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
    with torch.inference_mode(False), torch.no_grad():
        circuit = circuit.on(device)
        with strict(circuit.device):
            run = _Run(circuit, evidence, plan, path, progress)
            context = run.stream(input_reader(circuit, x, observed), reference, bits, gradients)
            context |= {"source": source, "device": circuit.device.type, "hardware": describe(circuit.device)}
            tables = [run.tables(key, every_bound, context) for key in list(run.comparisons)]
    return Examination(*(pd.concat(group, ignore_index=True) for group in zip(*tables, strict=True)))


class _Run:
    """One call of `examine`: every comparison reads each block of the truth, and then each gives its tables."""

    def __init__(self, circuit: Circuit, evidence: Evidence, plan: list[Any], path: str, progress: bool) -> None:
        self.circuit, self.evidence, self.path, self.progress = circuit, evidence, path, progress
        self.block = block_rows(values_per_input(circuit), room=_BLOCK)
        sizes = [table.logits.numel() for table in circuit.tables]
        by_input = 24 * len(sizes) + _BYTES_PER_ROW * circuit.heads
        size = _BYTES_PER_WEIGHT * sum(sizes) + len(evidence) * (len(plan) + 1) * by_input
        require_memory(size, f"probing {len(evidence):,} inputs")
        circuit.check_parameters()
        weights = [table.weights().detach() for table in circuit.tables]
        self.comparisons = {
            (name, dtype): Comparison(circuit, evidence, weights, scheme, dtype, path) for (name, scheme), dtype in plan
        }
        self.log_p = np.empty((len(evidence), circuit.heads))
        self.sizes = np.empty((len(sizes), len(evidence)))  # of each input's largest finite |log p| in each layer

    def stream(self, read: Callable[[Any], np.ndarray], name: str, bits: int, gradients: bool) -> dict[str, Any]:
        """Measure every input, check the worst, and return the columns that describe the reference."""
        from pcnum.reference.stream import LEAST_LOG, Reference

        reference, count = Reference(self.circuit, name, bits, counting=gradients), len(self.evidence)
        with tqdm(total=count, desc="probing", unit="input", disable=not self.progress) as bar:
            for rows in self.evidence.slices(self.block):
                self._add(rows, reference.block(read(rows)))
                bar.update(rows.stop - rows.start)
        context: dict[str, Any] = {"inputs": count, "reference": name}
        if name == DOUBLE_DOUBLE:
            worst = self._worst_inputs()
            context |= {"inputs_handed_over": reference.handed_over, "inputs_checked": len(worst)}
            context |= {"checked_against": reference.exact, "check_error": reference.check(read(worst))}
        self.resolution = reference.resolution(self.sizes.max(1))
        self.gradients, self.counts = gradients, reference.counts() if gradients else []
        if gradients and ((self.log_p <= LEAST_LOG) & (self.log_p > -math.inf)).any():
            warn(f"the probe has no true gradient where log p is below {LEAST_LOG:.0e}, so gradient_error is NaN")
            self.counts = []
        return context

    def _add(self, rows: slice, arrays: list[tuple[np.ndarray, ...]]) -> None:
        truths = [TrueLayer(*(torch.from_numpy(part).to(self.circuit.device) for part in layer)) for layer in arrays]
        self.log_p[rows] = arrays[-1][0][0]
        sizes = [true.high.abs().nan_to_num_(posinf=0).amax((0, 2)) for true in truths]
        self.sizes[:, rows] = torch.stack(sizes).cpu().numpy()
        for (name, dtype), comparison in list(self.comparisons.items()):
            try:
                comparison.add(rows.start, truths)
            except ExponentOverflow:
                far = f"an input is so far from the leaves' means that the exponent of {name} cannot hold it"
                warn(f"{far}, so the tables have no rows for it in {dtype_name(dtype)}")
                del self.comparisons[name, dtype]
                if not self.comparisons:
                    raise ExponentOverflow(f"{far}; probe another scheme") from None
            if rows.stop == len(self.evidence):  # a new evaluator holds no rounded weights
                comparison.evaluator = choose_evaluator(self.circuit, comparison.scheme, dtype, self.path)

    def _worst_inputs(self) -> np.ndarray:
        """The inputs that are most often the worst, at the root before any other layer."""
        worst = np.array([comparison.inputs[0].argmax(1) for comparison in self.comparisons.values()])
        ranked = [row for rows in (worst[:, -1], worst.ravel()) for row, _ in Counter(rows).most_common(_CHECKED)]
        return np.array(list(dict.fromkeys(ranked))[:_CHECKED])

    def tables(self, key: tuple[str, Dtype], every_bound: bool, context: dict[str, Any]) -> list[pd.DataFrame]:
        comparison, count = self.comparisons.pop(key), len(self.evidence)
        # A bound costs more than all the rest of the probe. It grows with the logarithms, so it peaks where they do.
        extremes = np.union1d(comparison.inputs[0].argmax(1), self.sizes.argmax(1))
        chosen = np.union1d(range(count if every_bound else min(count, self.block)), extremes)
        regions = {name: column.cpu().numpy() for name, column in comparison.regions.items()}
        regions |= {name: regions[name].astype(int) for name in COUNTS}
        regions["contribution"] = regions["contribution"] / count
        regions["bound"], bounded = comparison.bounds(chosen)
        regions["layer"] = np.repeat(range(len(self.sizes)), np.diff(self.circuit.starts))
        regions["region"] = np.arange(self.circuit.starts[-1])
        layers = _layer_columns(comparison, regions, self.resolution, self.sizes.max(1))
        layers["inputs_bounded"] = bounded
        if self.gradients:
            layers["gradient_error"] = self._gradient_errors(key[0], comparison) if self.counts else math.nan
        variables = dict(variable_table(self.circuit, regions["contribution"]))
        inputs, heads = np.indices(self.log_p.shape).reshape(2, -1)
        tables: list[dict[str, Any]] = [
            layers,
            {name: regions[name] for name in _REGION_COLUMNS},
            {**variables, "root_failed": layers["failure"][-1] != "none"},
            {"input": inputs, "head": heads, "log_p": self.log_p.ravel(), "error": comparison.root_errors.ravel()},
        ]
        keys = {"scheme": key[0], "dtype": dtype_name(key[1]), "path": comparison.evaluator.path}
        return [pd.DataFrame(keys | columns | context) for columns in tables]

    def _gradient_errors(self, name: str, comparison: Comparison) -> list[float]:
        size = comparison.evaluator.block
        if comparison.evaluator.path != "fast":  # autograd holds a block's values many times over
            size = min(size, 2 * self.block)
        words = f"gradient of {name} in {dtype_name(comparison.dtype)}"
        blocks = tqdm(list(self.evidence.slices(size)), words, disable=not self.progress, leave=False)
        return comparison.gradient_errors(blocks, self.counts)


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


def _layer_columns(
    comparison: Comparison, regions: dict[str, np.ndarray], resolution: np.ndarray, sizes: np.ndarray
) -> dict[str, Any]:
    circuit, dtype, starts = comparison.circuit, comparison.dtype, comparison.circuit.starts[:-1]
    sums = {name: np.add.reduceat(regions[name], starts) for name in SUMS}
    largest = {name: np.maximum.reduceat(regions[name], starts) for name in (*LARGEST, "bound")}
    largest = {name: np.where(errors >= 0, errors, math.nan) for name, errors in largest.items()}  # if none survived
    formats = [
        Precision(dtype.of_layer(n).values) if isinstance(dtype, Precision) else dtype for n in range(len(starts))
    ]
    u, (by_input, medians, local_medians) = np.array(list(map(unit_roundoff, formats))), comparison.inputs
    failures = np.sum([regions[name] for name in FAILURES], 0)
    ranked = np.lexsort((-regions["max_finite_error"], -failures, regions["layer"]))
    failure = np.select([sums[name] > 0 for name in FAILURES], list(FAILURES.values()), "none")
    failed, weights = np.flatnonzero(failure != "none"), np.array(list(comparison.small_weights()))
    coarse = resolution + 2**-52 * np.maximum(sizes, 1)  # of a logarithm in float64
    return {
        "layer": np.arange(len(starts)),
        "max_error": largest["max_error"],
        "median_error": list(map(_median, medians)),
        "max_finite_error": largest["max_finite_error"],
        "bias": sums["error_sum"] / np.where(sums["survivors"], sums["survivors"], math.nan),
        "bits_lost": np.log2(1 + largest["max_error"] / u),
        "max_local_error": largest["max_local_error"],
        "median_local_error": list(map(_median, local_medians)),
        "max_finite_local_error": largest["max_finite_local_error"],
        "local_bits_lost": np.log2(1 + largest["max_local_error"] / u),
        "bound": largest["bound"],
        "values_probed": [table.logits[:, 0].numel() * by_input.shape[1] for table in circuit.tables],
        **{name: sums[name] for name in COUNTS},
        "weights_underflowed": weights[:, 0],
        "weights_subnormal": weights[:, 1],
        "worst_region": ranked[starts],
        "worst_input": by_input.argmax(1),
        **{f"input_error_{n}": np.percentile(by_input, n, 1, method="inverted_cdf") for n in PERCENTILES},
        "failure": failure,
        "first_failed_layer": pd.array([failed[0] if len(failed) else None] * len(u), dtype="Int64"),
        "depth": circuit.depths(),
        "resolution": resolution if comparison.is_exact else coarse,
        "local_resolution": resolution if comparison.is_exact and comparison.encodes else coarse,
    }


def _median(medians: np.ndarray) -> float:
    return 0.0 if np.isnan(medians).all() else float(np.nanmedian(medians))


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
