"""A reference's values and gradients as arrays, in a form that float64 errors can be measured against."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.reference.certified import ball_layers, flint_precision
from pcnum.reference.exact import mpmath_layers, working_bits
from pcnum.reference.inputs import input_blocks, read_inputs
from pcnum.reference.leaves import twins
from pcnum.reference.wiring import factors, partitions

REFERENCES = ("flint", "mpmath")
Wide = np.longdouble  # 64 bits of precision on x86-64; no wider than float64 on Windows and Apple silicon


@dataclass(frozen=True)
class Truth:
    """True log-probabilities [regions, batch, components] as the unevaluated sum high + low of two float64 arrays."""

    high: np.ndarray
    low: np.ndarray

    def error_of(self, log_p: np.ndarray) -> np.ndarray:
        """log_p minus the truth. It is 0 where both are -inf."""
        with np.errstate(invalid="ignore"):
            return np.where((log_p == -np.inf) & (self.high == -np.inf), 0, (log_p - self.high) - self.low)

    def binary(self) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities as a float64 fraction in [1, 2) or 0, and an integer exponent.

        A probability whose exponent is beyond int64, as a far Gaussian's can be, counts as 0.
        """
        held = self.high > _LEAST_LOG
        power = np.floor(np.where(held, self.high, 0) / math.log(2))
        remainder = np.where(held, self.high, -np.inf).astype(Wide)
        for piece in _LOG_2:  # a product with either of the first two pieces is exact
            remainder -= power.astype(Wide) * piece
        fraction, extra = np.frexp(np.exp(remainder + np.where(held, self.low, 0)))
        fraction, carry = np.frexp(fraction.astype(np.float64))
        return 2 * fraction, power.astype(np.int64) + extra + carry - 1


_LEAST_LOG = -(2.0**62)
_LOG_2 = tuple(map(float.fromhex, ("0x1.62e42p-1", "0x1.fdf47p-22", "0x1.ef35793c7673p-45")))


def true_layers(arrays: Arrays, x: np.ndarray, reference: str, bits: int) -> list[Truth]:
    """The truth in every layer for a block of inputs, from mpmath or from the midpoints of flint's balls."""
    if reference == "mpmath":
        layers = mpmath_layers(arrays, x, bits)
        return [Truth(*_split(layer.flat, lambda p: p.context.ln(p)).reshape(2, *layer.shape)) for layer in layers]
    from flint import arb

    truths = []
    with flint_precision(bits):
        for regions in ball_layers(arrays, x):
            pairs = _split((p for region in regions for p in region), arb.log)
            truths.append(Truth(*pairs.reshape(2, len(regions), -1, len(x)).swapaxes(2, 3).copy()))
    return truths


def true_log_likelihood(circuit: Circuit, x: Any, observed: Any) -> Truth:
    """The root's truth alone, as [batch, heads], from the certified reference."""
    from flint import arb

    arrays, bits, blocks = circuit.to_arrays(), working_bits(30), []
    for block in input_blocks(circuit, read_inputs(circuit, x, observed), bits):
        with flint_precision(bits):
            *_, (root,) = ball_layers(arrays, block)
            blocks.append(_split(root, arb.log).reshape(2, -1, len(block)).mT)
    return Truth(*np.concatenate(blocks, 1))


def _split(probabilities: Iterable[Any], log: Callable[[Any], Any]) -> np.ndarray:
    def pair(p: Any) -> tuple[float, float]:
        if p == 0:
            return -math.inf, 0
        log_p = log(p)
        high = float(log_p)
        return high, float(log_p - high)

    return np.fromiter(map(pair, probabilities), np.dtype((np.float64, 2))).T.copy()


def true_flows(arrays: Arrays, x: np.ndarray, truths: list[Truth], edges: list[np.ndarray]) -> list[np.ndarray]:
    """How much the sum of the finite log p moves with the logarithm of each value, shaped like each layer's truth.

    The same derivative for each weight, its expected count, is added to `edges`, shaped like the transposed logits.
    A count is a sum of positive terms, so it is good to a few units in the last place of `Wide`.
    """
    leaves, layers = arrays
    regions = [pair for truth in truths for pair in zip(truth.high, truth.low, strict=True)]
    flows = {len(regions) - 1: (truths[-1].high[0] > -np.inf).astype(Wide)}
    region = len(regions)
    for (children, weights, *kind), counts in zip(layers[::-1], edges[:0:-1], strict=True):
        for groups, matrix, count in zip(map(partitions, children[::-1]), weights[::-1], counts[::-1], strict=True):
            region -= 1
            components = range(regions[groups[0][0]][0].shape[1])
            picks = np.array(list(factors([components] * len(groups[0]), kind))).T  # [children, products]
            log_p = _log_products([[regions[child] for child in group] for group in groups], picks)
            edge_flows, inflow = _distribute(flows[region], matrix.astype(Wide), log_p)
            count += edge_flows
            for group, share in zip(groups, np.split(inflow, len(groups), 1), strict=True):
                for child, pick in zip(group, picks, strict=True):
                    flows[child] = flows.get(child, 0) + (share @ (pick[:, None] == components) if kind else share)
    for region, leaf in enumerate(twins(leaves)):
        leaf.add_counts(x, flows[region], edges[0][region])
    ordered = (flows[region] for region in range(len(regions)))
    return [np.array([next(ordered) for _ in truth.high], np.float64) for truth in truths]


def _log_products(groups: list[list[tuple[np.ndarray, np.ndarray]]], picks: np.ndarray) -> np.ndarray:
    """The logarithms of a region's products [batch, products], less a shift for each input that keeps them small."""
    logs, shifts = [], []
    for group in groups:
        largest = [_largest(high, low) for high, low in group]
        below = [
            (high - top_high) + (low - top_low) for (high, low), (top_high, top_low) in zip(group, largest, strict=True)
        ]
        logs.append(sum(child[:, pick] for child, pick in zip(below, picks, strict=True)))
        shifts.append(sum(high + low for high, low in largest))
    return np.concatenate([p + (shift - np.max(shifts, 0)) for p, shift in zip(logs, shifts, strict=True)], 1)


def _largest(high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both halves of each input's largest component, or zeros if all its probabilities are 0."""
    top = high.max(-1, keepdims=True)
    top_low = np.where(high == top, low, -np.inf).max(-1, keepdims=True)
    return np.where(top == -np.inf, 0, top).astype(Wide), top_low.astype(Wide)


def _distribute(flow: np.ndarray, weights: np.ndarray, log_p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Share each output's flow among its edges, in proportion to weight * product. Returns it by edge and by input."""
    p = np.exp(log_p)
    sums = p @ weights.T
    small = sums < np.sqrt(np.finfo(Wide).tiny)
    ratio = flow / np.where(small, np.inf, sums)
    by_edge, by_input = weights * (ratio.T @ p), p * (ratio @ weights)
    for row, output in np.argwhere(small & (flow > 0)):  # beyond even this type's range: shift each output alone
        with np.errstate(divide="ignore"):
            terms = np.log(weights[output]) + log_p[row]
        shares = np.exp(terms - terms.max())
        shares *= flow[row, output] / shares.sum()
        by_edge[output] += shares
        by_input[row] += shares
    return by_edge, by_input
