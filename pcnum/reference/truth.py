"""A reference's values as arrays, in a form that float64 errors can be measured against."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from pcnum.circuit.circuit import Arrays, Circuit
from pcnum.reference.certified import ball_layers, ball_roots, flint_precision
from pcnum.reference.exact import mpmath_layers

DOUBLE_DOUBLE = "double-double"
REFERENCES = (DOUBLE_DOUBLE, "flint", "mpmath")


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


def read_layers(
    arrays: Arrays, x: np.ndarray, reference: str, bits: int, read: Callable[[Any], Any]
) -> list[np.ndarray]:
    """The floats that `read` makes of each number of mpmath or flint: [floats, regions, batch, components] a layer."""
    if reference == "mpmath":
        layers = mpmath_layers(arrays, x, bits)
        return [_floats(layer.flat, read).reshape(-1, *layer.shape) for layer in layers]
    with flint_precision(bits):
        found = ((len(regions), _floats(chain(*regions), read)) for regions in ball_layers(arrays, x))
        return [floats.reshape(len(floats), regions, -1, len(x)).swapaxes(2, 3) for regions, floats in found]


def _floats(numbers: Iterable[Any], read: Callable[[Any], Any]) -> np.ndarray:
    return np.array(list(map(read, numbers)), np.float64).T.copy()


def true_layers(arrays: Arrays, x: np.ndarray, reference: str, bits: int) -> list[Truth]:
    """The truth in every layer for a block of inputs, from mpmath or from the midpoints of flint's balls."""
    return [Truth(*pairs) for pairs in read_layers(arrays, x, reference, bits, _log_pair)]


def true_log_likelihood(circuit: Circuit, x: Any, observed: Any) -> Truth:
    """The root's truth alone, as [batch, heads], from the certified reference."""
    pairs = np.array(ball_roots(circuit, x, observed, 30, _log_pair), np.float64)
    return Truth(*np.moveaxis(pairs, 2, 0).copy())


def _log_pair(p: Any) -> tuple[float, float]:
    if p == 0:
        return -math.inf, 0
    log_p = p.log() if hasattr(p, "log") else p.context.ln(p)
    high = float(log_p)
    return high, float(log_p - high)
