"""Gaussian leaves for inputs so far out that a float64 log-density has no decimals left.

At x = 1e8 under N(0, 1), the log-density is -5e15, and float64 resolves it to one nat. That is plenty for log p. A
posterior, a conditional or a gradient depends on differences between such numbers, so there they must be exact.
"""

import decimal
import math
from decimal import Decimal

import torch
from torch import Tensor

from pcnum.arithmetic.extended import DIGIT_BITS, Extended, ExtendedRange
from pcnum.arithmetic.gaussians import log_densities

_RESOLVED = 2.0**32  # the sum of the leaves' logarithms that float64 still resolves to a millionth of a nat
_DECIMALS = 150  # a log-density is within 1e127


def far_leaves(scopes: Tensor, weights: Tensor, x: Tensor, dtype: torch.dtype) -> Extended:
    """The leaves' values, as `ExtendedRange` makes them, with every digit in the exponents of the far ones."""
    scheme, logs = ExtendedRange(), log_densities(scopes, weights, x, torch.float64)
    far = logs.detach() < -_RESOLVED / len(scopes)
    if not far.any():
        return scheme.leaf_from_log(logs, dtype)
    region, row, component = far.nonzero().unbind(1)
    values = x.detach()[row[:, None], scopes[region]].masked_fill(scopes[region] < 0, math.nan)
    means, variances = weights.detach()[region, :, component].chunk(2, 1)
    with decimal.localcontext(decimal.Context(prec=_DECIMALS)):
        log_2 = Decimal(2).ln()
        leaves = zip(values.tolist(), means.tolist(), variances.tolist(), strict=True)
        halvings, rests = zip(*(_split(*leaf, log_2) for leaf in leaves), strict=True)
    places = range(max(halvings).bit_length() // DIGIT_BITS, -1, -1)
    digits = [[-((count >> (DIGIT_BITS * place)) % 2**DIGIT_BITS) for place in places] for count in halvings]
    exponent = logs.new_zeros(*logs.shape, len(places)).index_put((region, row, component), _like(logs, digits))
    slopes = (logs - logs.detach())[far]  # 0, with the derivatives of the log-densities
    near = scheme.leaf_from_log(logs.index_put((region, row, component), _like(logs, rests) + slopes), dtype)
    return scheme.product([near, Extended(torch.ones_like(near.mantissa), exponent)])


def _split(values: list[float], means: list[float], variances: list[float], log_2: Decimal) -> tuple[int, float]:
    """A whole number n and a small rest, such that the log-density is rest - n log 2."""
    squares, constant = Decimal(0), 0.0
    for value, mean, variance in zip(values, means, variances, strict=True):
        if not math.isnan(value):
            squares += (Decimal(value) - Decimal(mean)) ** 2 / Decimal(variance)
            constant -= math.log(2 * math.pi * variance) / 2
    halvings, rest = divmod(squares / 2, log_2)
    return int(halvings), constant - float(rest)


def _like(logs: Tensor, numbers: object) -> Tensor:
    return torch.tensor(numbers, dtype=logs.dtype, device=logs.device)
