"""Leaves for inputs so far out that a float64 log-density has no decimals left.

At x = 1e8 under N(0, 1), the log-density is -5e15, and float64 resolves it to one nat. That is plenty for log p. A
posterior, a conditional or a gradient depends on differences between such numbers, so there they must be exact.
"""

import decimal
import math
from decimal import Decimal

import torch
from torch import Tensor

from pcnum.arithmetic.extended import DIGIT_BITS, Extended, ExtendedRange
from pcnum.circuit.leaves import Leaves

_RESOLVED = 2.0**32  # the sum of the leaves' logarithms that float64 still resolves to a millionth of a nat
_DECIMALS = 150  # a log-density is within 1e127


def far_leaves(leaves: Leaves, weights: Tensor, codes: Tensor, dtype: torch.dtype) -> Extended:
    """The leaves' values, as `ExtendedRange` makes them, with every digit in the exponents of the far ones."""
    scheme, logs = ExtendedRange(), leaves.log_values(weights, codes, torch.float64)
    far = (logs < -_RESOLVED / len(logs)) & (logs > -math.inf)
    if not far.any():
        return scheme.leaf_from_log(logs, dtype)
    places = region, row, component = far.nonzero().unbind(1)
    own, values = leaves.rows(weights.detach().cpu()), leaves.inputs(codes.detach())[region, row]
    halvings, rests = [], []
    with decimal.localcontext(decimal.Context(prec=_DECIMALS)):
        log_2 = Decimal(2).ln()
        for r, c, x, rounded in zip(
            *(t.tolist() for t in (region, component, values, logs.detach()[far])), strict=True
        ):
            precise = leaves.precise_log(r, own[r][:, c].tolist(), x)
            if precise is None and rounded < -_RESOLVED:
                raise ValueError(f"a leaf's logarithm is {rounded:.3g}, and {leaves.kind} leaves have no precise_log")
            count, rest = divmod(-(Decimal(rounded) if precise is None else precise), log_2)
            halvings.append(int(count))
            rests.append(-float(rest))
    shifts = range(max(halvings).bit_length() // DIGIT_BITS * DIGIT_BITS, -1, -DIGIT_BITS)
    digits = [[-((count >> shift) % 2**DIGIT_BITS) for shift in shifts] for count in halvings]
    exponent = logs.new_zeros(*logs.shape, len(shifts)).index_put(places, _like(logs, digits))
    slopes = (logs - logs.detach())[far]  # 0, with the derivatives of the log-densities
    near = scheme.leaf_from_log(logs.index_put(places, _like(logs, rests) + slopes), dtype)
    return scheme.product([near, Extended(torch.ones_like(near.mantissa), exponent)])


def _like(logs: Tensor, numbers: object) -> Tensor:
    return torch.tensor(numbers, dtype=logs.dtype, device=logs.device)
