"""LayerWeights and differences of numbers that are held as logarithms, written so that nothing cancels."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from pcnum.arithmetic.schemes import scale_of


def softplus(values: Tensor) -> Tensor:
    """log(1 + e^x), without the threshold of torch's own."""
    return torch.logaddexp(values, values.new_zeros(()))


def log_expm1(values: Tensor) -> Tensor:
    """log(e^x - 1), the inverse of `softplus`."""
    return values + (-(-values).expm1()).log()


def outer_sum(factors: Sequence[Tensor]) -> Tensor:
    """The logarithm of an outer product along axis 2, the last factor changing fastest."""
    return reduce(lambda a, b: (a[:, :, :, None] + b[:, :, None]).flatten(2, 3), factors)


def log_shares(log_weights: Tensor, log_inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Each sum [regions, batch, outputs], and each input's share of it. A sum of 0 has shares of 0.

    The shares have the dtype of the weights, and the sums that of the inputs, which may be wider.
    """
    shift = scale_of(log_inputs, -math.inf, 0)
    terms = log_weights[:, None] + (log_inputs - shift).to(log_weights.dtype)[:, :, None]
    total = terms.logsumexp(3)
    return total + shift, terms.sub_(total.masked_fill(total == -math.inf, 0)[..., None])


def log_others(terms: Tensor) -> Tensor:
    """For each term along the last axis, the sum of all the others."""
    top, shift = terms.argmax(-1, keepdim=True), scale_of(terms, -math.inf, 0)
    scaled = (terms - shift).exp()
    others = (scaled.sum(-1, keepdim=True) - scaled).log() + shift
    return others.scatter_(-1, top, terms.scatter(-1, top, -math.inf).logsumexp(-1, keepdim=True))
