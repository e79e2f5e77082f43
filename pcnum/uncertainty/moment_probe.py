"""The probe for dropout moments: their error in every layer, against mpmath."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.plain import log_leaves
from pcnum.arithmetic.precision import dtype_name, round_to, strict
from pcnum.arithmetic.walk import products
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.hardware import describe
from pcnum.circuit.limits import MAX_DIGITS, one_of, whole_number
from pcnum.referee.probe import FEWEST_DIGITS, listed
from pcnum.reference.exact import working_bits
from pcnum.reference.inputs import read_inputs
from pcnum.reference.moments import Region, mpmath_moments
from pcnum.uncertainty.masks import Dropout, working_dtype
from pcnum.uncertainty.treatments import TREATMENTS, Ignored, Moments, Partitions, Treatment

MAX_OPERATIONS = 10**8  # of mpmath, which does some hundred thousand a second


class AsPrinted(Ignored):
    """Var[P] = Π (Var[N] + E[N]²) - Π E[N]² as the paper prints it, on logarithms so that nothing underflows."""

    def product(self, children: Sequence[Moments]) -> Moments:
        log_mean, log_square = super().product([_squares(child) for child in children])
        return _difference(log_mean, log_square)

    def nodes(self, partitions: Partitions) -> Moments:
        if len(partitions[0]) == 1:
            return super().nodes(partitions)
        return _difference(*super().nodes([list(map(_squares, factors)) for factors in partitions]))


def _squares(value: Moments) -> Moments:
    return Moments(value.log_mean, 2 * value.log_mean[..., None] + value.spread)


def _difference(log_mean: Tensor, log_square: Tensor) -> Moments:
    return Moments(log_mean, (log_square - 2 * log_mean[..., None]).masked_fill(log_mean[..., None] == -math.inf, 0))


@torch.no_grad()
def probe_moments(
    circuit: Circuit,
    x: Any,
    p: float = 0.2,
    masks: str = "edge",
    covariance: str = "ignored",
    dtypes: Iterable[torch.dtype] = (torch.float64, torch.float32),
    *,
    root: bool = True,
    observed: Any = None,
    device: str | torch.device | None = None,
    digits: int = 50,
    source: str = "unspecified",
) -> pd.DataFrame:
    """Measure the rounding error of the moments' formulas in every layer, against mpmath.

    Here every logarithm is held in the dtype and no row is redone, so the errors are those of the formulas. They can
    be far larger than those of `dropout_moments`.

    Args:
        circuit, x, p, masks: As in `dropout_moments`.
        covariance: "ignored", "exact" or "upper".
        dtypes: The formats to measure, out of float32 and float64.
        root, observed, device: As in `dropout_moments`.
        digits: The digits of the reference.
        source: What the inputs are, for the table's column of that name.

    Returns:
        A row for each formula, dtype and layer. The formula "relative" is ours, and with covariances ignored the
        paper's "printed" stands beside it. `log_mean_error` is the largest in nats. The other errors are relative
        errors of log(1 + R), over the sums' variances and covariances, and over the products' variances.

    Example:
        >>> circuit = pcnum.rat_spn(4, 2, depth=2, repetitions=1, sums=2, leaves=2)
        >>> table = pcnum.probe_moments(circuit, np.ones((1, 4)), dtypes=[torch.float64])
        >>> table["formula"].unique().tolist(), bool(table["log_mean_error"].max() < 1e-12)
        (['relative', 'printed'], True)
    """
    evidence, dropout = Evidence(circuit, x, observed), Dropout(p, masks, root)
    one_of("covariance", covariance, ("exact", "upper", "ignored"))
    dtypes = [working_dtype(dtype) for dtype in listed(dtypes, "dtypes")]
    bits = working_bits(whole_number("digits", digits, FEWEST_DIGITS, MAX_DIGITS))
    evidence.require_inputs()
    _check_size(circuit, len(evidence), covariance)
    circuit, arrays, codes = circuit.on(device), circuit.to_arrays(), evidence.codes()
    by_input = [
        mpmath_moments(arrays, row, bits, dropout.rates(circuit), masks, covariance)
        for row in read_inputs(circuit, x, observed)
    ]
    truths = [
        (_read([nodes for nodes, _ in layer], False), _read([sums for _, sums in layer], covariance == "exact"))
        for layer in zip(*by_input, strict=True)
    ]
    formulas = {"relative": TREATMENTS[covariance](dropout)}
    if covariance == "ignored":
        formulas["printed"] = AsPrinted(dropout)
    rows = []
    for name, treatment in formulas.items():
        for dtype in dict.fromkeys(dtypes):
            with strict(circuit.device):
                found = _layers(circuit, treatment, codes, dtype)
            for number, ((nodes, sums), (true_nodes, true_sums)) in enumerate(zip(found, truths, strict=True), 1):
                keys = {"formula": name, "dtype": dtype_name(dtype), "layer": number}
                rows.append(keys | _errors("sum", sums, true_sums) | _errors("product", nodes, true_nodes))
    return pd.DataFrame(rows).assign(
        p=dropout.p,
        masks=masks,
        covariance=covariance,
        inputs=len(evidence),
        reference="mpmath",
        source=source,
        hardware=describe(circuit.device),
    )


def _check_size(circuit: Circuit, inputs: int, covariance: str) -> None:
    pairs = [layer.child_regions[0].shape[0] if layer.child_regions.ndim == 3 else 1 for layer in circuit.layers]
    sizes = zip((layer.logits for layer in circuit.layers), pairs, strict=True)
    operations = inputs * sum(t.numel() * (t.shape[1] // groups if covariance == "exact" else 4) for t, groups in sizes)
    if operations > MAX_OPERATIONS:
        raise ValueError(
            f"mpmath would take {operations:.0e} operations, and the limit is {MAX_OPERATIONS:.0e}; "
            "probe fewer inputs or a smaller circuit"
        )


def _layers(circuit: Circuit, treatment: Treatment, codes: Tensor, dtype: torch.dtype) -> list[tuple[Moments, Moments]]:
    """Each layer's products and sums."""
    leaves = log_leaves(circuit, circuit.leaves.weights(), codes, dtype)
    values = list(treatment.walk(circuit, treatment.store(circuit, dtype), round_to(leaves, dtype), None))
    nodes = (treatment.nodes(treatment.partitions(products(treatment, layer, values))) for layer in circuit.layers)
    return list(zip(nodes, values[1:], strict=True))


def _read(inputs: Sequence[list[Region]], pairs: bool) -> Moments:
    """The true moments of each input's regions in one layer, rounded to float64."""
    context, count = inputs[0][0].means[0].context, len(inputs[0][0].means)
    log_mean = np.zeros((len(inputs[0]), len(inputs), count))
    spread = np.zeros((*log_mean.shape, count if pairs else 1))
    for region, row in np.ndindex(log_mean.shape[:2]):
        means, covariances = inputs[row][region]
        log_mean[region, row] = [float(context.ln(mean)) for mean in means]
        for (a, b), value in covariances.items():
            if value and means[a] and means[b] and (pairs or a == b):
                spread[region, row, a, b if pairs else 0] = context.log1p(value / (means[a] * means[b]))
    return Moments(torch.from_numpy(log_mean), torch.from_numpy(spread))


def _errors(kind: str, found: Moments, truth: Moments) -> dict[str, float]:
    log_mean, spread = (part.double().cpu() for part in found)
    counted = (truth.spread > 0) & (truth.log_mean > -math.inf)[..., None]
    errors = ((spread - truth.spread) / truth.spread)[counted].abs().nan_to_num(math.inf, math.inf).numpy()
    row = {f"{kind}_median_error": float(np.median(errors)) if len(errors) else 0.0}
    row[f"{kind}_max_error"] = float(errors.max(initial=0))
    if kind == "sum":
        off = torch.where(log_mean == truth.log_mean, 0, log_mean - truth.log_mean).abs().nan_to_num(math.inf, math.inf)
        row = {"log_mean_error": float(off.max()), "largest_log1p_r": float(truth.spread.max())} | row
    return row
