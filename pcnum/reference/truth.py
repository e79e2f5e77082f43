"""A reference's values and gradients as arrays, in a form that float64 errors can be measured against."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.circuit.limits import MEDIUM, block_rows
from pcnum.reference.certified import ball_layers, ball_roots, flint_precision
from pcnum.reference.exact import mpmath_layers
from pcnum.reference.inputs import factors
from pcnum.reference.leaves import twins

REFERENCES = ("flint", "mpmath")
Wide = np.longdouble  # 64 bits of precision on x86-64; no wider than float64 on Windows and Apple silicon
_LEAST_LOG = -(2.0**62)
# log 2 in three pieces, so that a large multiple of it can be subtracted without losing the remainder's digits.
_LOG_2 = tuple(map(float.fromhex, ("0x1.62e42p-1", "0x1.fdf47p-22", "0x1.ef35793c7673p-45")))


@dataclass(frozen=True)
class Truth:
    """True log-probabilities [regions, batch, components] as the unevaluated sum high + low of two float64 arrays."""

    high: np.ndarray
    low: np.ndarray

    @classmethod
    def of(cls, log_p: np.ndarray) -> Self:
        """Float64 results that stand in for the truth."""
        return cls(log_p, np.zeros_like(log_p))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.high[rows], self.low[rows])

    def error_of(self, log_p: np.ndarray) -> np.ndarray:
        """log_p minus the truth. It is 0 where both are -inf."""
        with np.errstate(invalid="ignore"):
            return np.where((log_p == -np.inf) & (self.high == -np.inf), 0, (log_p - self.high) - self.low)

    def distance(self, log_p: np.ndarray) -> np.ndarray:
        """The size of the error, which is infinite for a value that is lost or NaN."""
        return np.nan_to_num(np.abs(self.error_of(log_p)), nan=math.inf, posinf=math.inf)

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

    pairs = np.array(ball_roots(circuit, x, observed, 30, lambda p: _pair(p, arb.log)), np.float64)
    return Truth(*np.moveaxis(pairs, 2, 0).copy())


def _pair(p: Any, log: Callable[[Any], Any]) -> tuple[float, float]:
    if p == 0:
        return -math.inf, 0
    log_p = log(p)
    high = float(log_p)
    return high, float(log_p - high)


def _split(probabilities: Iterable[Any], log: Callable[[Any], Any]) -> np.ndarray:
    return np.fromiter(map(_pair, probabilities, repeat(log)), np.dtype((np.float64, 2))).T.copy()


def true_flows(arrays: Arrays, x: np.ndarray, truths: list[Truth], edges: list[np.ndarray]) -> list[np.ndarray]:
    """How much the sum of the finite log p moves with the logarithm of each value, shaped like each layer's truth.

    The same derivative for each weight, its expected count, is added to `edges`, shaped like the transposed logits.
    A count is a sum of positive terms, so it is good to a few units in the last place of `Wide`.
    """
    (leaves, layers), starts = arrays, np.cumsum([0, *(len(truth.high) for truth in truths)])
    flows = [np.zeros(truth.high.shape, Wide) for truth in truths]
    flows[-1][:] = truths[-1].high > -np.inf
    for number, (children, weights, *kind) in reversed(list(enumerate(layers, start=1))):
        children = children.reshape(len(children), -1, children.shape[-1])  # [regions, partitions, arity]
        step = block_rows(weights[0].size + children[0].size * len(x) * weights.shape[2], room=MEDIUM)
        for some in (slice(first, first + step) for first in range(0, len(children), step)):
            sources = np.searchsorted(starts, children[some], side="right") - 1
            places = [(n, sources == n, children[some][sources == n] - starts[n]) for n in np.unique(sources) if n >= 0]
            width = truths[places[0][0]].high.shape[2]
            high, low = np.zeros((2, *sources.shape, len(x), width))  # so that the padding is a factor of 1
            for source, where, index in places:
                high[where], low[where] = truths[source].high[index], truths[source].low[index]
            picks = np.array(list(factors([range(width)] * sources.shape[2], kind))).T  # [arity, products]
            by_edge, by_input = _distribute(flows[number][some], weights[some], _log_products(high, low, picks))
            edges[number][some] += by_edge
            shares = by_input.reshape(len(sources), len(x), -1, 1, picks.shape[1]).transpose(0, 2, 3, 1, 4)
            shares = shares @ (picks[..., None] == np.arange(width)) if kind else np.broadcast_to(shares, high.shape)
            for source, where, index in places:
                np.add.at(flows[source], index, shares[where])
    for region, leaf in enumerate(twins(leaves)):
        leaf.add_counts(x, flows[0][region], edges[0][region])
    return [flow.astype(np.float64) for flow in flows]


def _log_products(high: np.ndarray, low: np.ndarray, picks: np.ndarray) -> np.ndarray:
    """The products' logarithms [regions, batch, products], less a shift for each input that keeps them small.

    The children's are [regions, partitions, arity, batch, components].
    """
    top_high, top_low = _largest(high, low)
    below, shifts = (high - top_high) + (low - top_low), (top_high + top_low).sum(2)
    logs = np.take_along_axis(below, picks[None, None, :, None], 4).sum(2) + (shifts - shifts.max(1, keepdims=True))
    return logs.swapaxes(1, 2).reshape(len(logs), logs.shape[2], -1)


def _largest(high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both halves of each input's largest component, or zeros if all its probabilities are 0."""
    top = high.max(-1, keepdims=True)
    top_low = np.where(high == top, low, -np.inf).max(-1, keepdims=True)
    return np.where(top == -np.inf, 0, top).astype(Wide), top_low.astype(Wide)


def _distribute(flow: np.ndarray, weights: np.ndarray, log_p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Share each output's flow among its edges, in proportion to weight * product. Returns it by edge and by input."""
    p, weights = np.exp(log_p), weights.astype(Wide)
    sums = p @ weights.mT
    small = sums < np.sqrt(np.finfo(Wide).tiny) * np.maximum(1, weights.max(2))[:, None]
    ratio = flow / np.where(small, np.inf, sums)
    by_edge, by_input = weights * (ratio.mT @ p), p * (ratio @ weights)
    for region, row, output in np.argwhere(small & (flow > 0)):  # beyond even this type's range: shift each alone
        with np.errstate(divide="ignore"):
            terms = np.log(weights[region, output]) + log_p[region, row]
        shares = np.exp(terms - terms.max())
        shares *= flow[region, row, output] / shares.sum()
        by_edge[region, output] += shares
        by_input[region, row] += shares
    return by_edge, by_input
