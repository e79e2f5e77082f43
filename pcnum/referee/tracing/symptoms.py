"""What can be measured on one operation: its error, what left the range, a guard at work, and cancellation."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOGARITHMS = frozenset(
    "log log2 log10 log1p _log_softmax logsumexp logaddexp logaddexp2 _logcumsumexp log_sigmoid_forward lgamma xlogy "
    "xlog1py binary_cross_entropy binary_cross_entropy_with_logits".split()
)
EXPONENTIALS = frozenset("exp exp2 expm1 _softmax sigmoid".split())
ADDING = frozenset("add sub rsub".split())
SUMMING = frozenset("sum mean mm bmm mv dot addmm baddbmm".split())
LIMITING = frozenset(
    "clamp clamp_min clamp_max hardtanh threshold maximum minimum fmax fmin where masked_fill nan_to_num".split()
)
VANISHING = frozenset("exp exp2 _softmax mul prod".split())
_LEAST = 2.0**-1044  # stands in for a positive number that float64 cannot hold either


def error_of(values: Tensor, truth: Tensor, is_log: bool) -> float:
    """The largest error: absolute for logarithms, |log(ratio)| if none is negative, or else relative to the largest."""
    if not is_log and not truth.amin() < 0:
        ratios = values / truth
        low, high = (bound.item() for bound in ratios.aminmax())
        if math.isnan(low):
            low, high = (bound.item() for bound in _settled(ratios, values, truth, 1).aminmax())
        return max(math.log(high), -math.log(low)) if low > 0 else math.inf
    gaps = values - truth
    low, high = (bound.item() for bound in gaps.aminmax())
    if math.isnan(low):
        low, high = (bound.item() for bound in _settled(gaps, values, truth, 0).aminmax())
    gap = max(high, -low)
    return gap if is_log or not 0 < gap < math.inf else gap / (truth.nan_to_num(0, 0, 0).abs().max().item() or gap)


def _settled(errors: Tensor, values: Tensor, truth: Tensor, none: float) -> Tensor:
    """Equal infinities are no error, nor is NaN on both sides. Any other NaN is an infinite one."""
    same = (values == truth) | (values.isnan() & truth.isnan())
    return errors.nan_to_num(math.inf, math.inf, -math.inf).masked_fill(same, none)


def keep_positive(name: str, arguments: tuple[Any, ...], result: Tensor) -> Tensor:
    """For an operator in `VANISHING`: a result that underflows even in float64 is still told from a true 0."""
    if name == "mul":
        positive = (arguments[0] > 0) & (arguments[1] > 0)
    elif name == "prod":
        positive = (arguments[0] > 0).all(*arguments[1:])
    else:
        positive = arguments[0] > -math.inf
    return result.masked_fill(positive & (result == 0), _LEAST)


def underflows(real: Tensor, exact: Tensor, dtype: torch.dtype, low: float, high: float) -> int:
    """How many values underflowed. `low` and `high` are the extremes of `real`, which often spare the count."""
    tiny = torch.finfo(dtype).tiny
    if low >= tiny or high <= -tiny:
        return 0
    return int(((real.abs() < tiny) & (exact.abs() < tiny) & (real != exact)).count_nonzero())


def overflows(real: Tensor, exact: Tensor, low: float, high: float) -> int:
    if -math.inf < low and high < math.inf:
        return 0
    return int((real.isinf() & exact.isfinite()).count_nonzero())


class Limit(NamedTuple):
    """A clamp or an epsilon `changed` so many values of the argument at `place`, by `most` at most.

    It is a guard if it `raises` or `lowers` them to a level that protects the arithmetic and is no part of a model.
    """

    place: int
    changed: int
    most: float
    raises: bool
    lowers: bool

    def lift(self, given: Tensor, limited: Tensor) -> Tensor:
        lifted = torch.minimum(given, limited) if self.raises else limited
        return torch.where(given > limited, given, lifted) if self.lowers else lifted


def find_limit(name: str, arguments: tuple[Any, ...], result: Tensor) -> Limit | None:
    """From the real values alone, so that `clamp`, `maximum`, `where` and `+ 1e-8` need no rule each."""
    places = {"where": (1, 2)}.get(name, (0, 1) if name in ("add", "maximum", "minimum", "fmax", "fmin") else (0,))
    for place, other in zip(places, places[::-1], strict=True):
        given, level = arguments[place], _constant(arguments[other]) if other != place else 0.0
        if level is None or not isinstance(given, Tensor) or given.shape != result.shape:
            continue
        if name == "add":
            # An epsilon is tiny, and counts where it changes a small value by more than a thousandth.
            if not 0 < level <= 1e-3 or not given.amin() >= 0:
                continue
            count = int((given < min(1000 * level, 0.01)).count_nonzero())
            return Limit(place, count, level, True, False) if count else None
        raised, lowered = given < result, given > result
        floor, ceiling = result.amin().item(), result.amax().item()
        if not (raised | lowered).any() or (result[raised] != floor).any() or (result[lowered] != ceiling).any():
            continue
        # A guard keeps a probability off 0 or 1, or a logarithm within the range of exp. Other levels, such as a
        # ReLU's 0, are a part of the model, and those beyond ±1e29 stand in for infinity.
        raises = bool(raised.any()) and (0 < floor <= 0.01 or -1e29 < floor <= -10)
        lowers = bool(lowered.any()) and name != "masked_fill" and (0.99 <= ceiling < 1 or 30 <= ceiling < 1e29)
        most = (result - given).abs().nan_to_num(0, math.inf).max().item()
        return Limit(place, int((raised | lowered).count_nonzero()), most, raises, lowers)
    return None


def _constant(given: Any) -> float | None:
    if not isinstance(given, Tensor):
        return float(given)
    first = given[(0,) * given.ndim].item()
    return first if given[(-1,) * given.ndim].item() == first and bool((given == first).all()) else None


def cancelled_bits(terms: Tensor | float, result: Tensor) -> float:
    """How many leading bits of the terms are gone in the result, at most. A result that is truly 0 loses nothing."""
    low, high = (bound.item() for bound in (terms / result).nan_to_num_(0, 0, 0).aminmax())
    return math.log2(max(1, high, -low))
