"""What can be measured on one operation: its error, what left the range, a guard at work, and cancellation."""

import math
from collections.abc import Iterator
from typing import Any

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
SELECTING = LIMITING | frozenset("max min amax amin sort topk abs neg relu".split())  # which round nothing
VANISHING = EXPONENTIALS | frozenset("softplus erfc mul div pow prod cumprod mean mm bmm mv dot _linalg_det".split())
FOLDING = frozenset("relu abs square mse_loss huber_loss smooth_l1_loss".split())  # signed values, onto the positive
IDIOMS: dict[tuple[str, float], str] = {(name, 0): "relu" for name in ("clamp", "clamp_min", "hardtanh")}
IDIOMS |= {("add", 1): "1 + x", ("rsub", 1): "1 - x", ("sub", 1): "x - 1", ("add", -1): "x - 1", ("pow", 2): "square"}
LAST_DIGIT = 2.0**-52  # of a float64
SMALL = 2**15  # the most values in a tensor of a small run
Limit = tuple[int, Tensor]  # how many values a clamp or an epsilon changed, and the result without its guards


def gaps(values: Tensor, truth: Tensor, by_ratio: bool) -> Tensor:
    """Equal infinities are no error, nor is NaN on both sides. Any other NaN is an infinite one."""
    errors = ((values / truth).log() if by_ratio else values - truth).abs().nan_to_num(math.inf, math.inf)
    return errors.masked_fill((values == truth) | (values.isnan() & truth.isnan()), 0)


def largest(values: Tensor) -> float:
    return values.nan_to_num(0, 0, 0).abs().max().item()


def error_of(values: Tensor, truth: Tensor, is_log: bool) -> float:
    """The largest error: absolute for logarithms, |log(ratio)| if none is negative, or else relative to the largest."""
    by_ratio = not is_log and not truth.amin() < 0
    low, high = (bound.item() for bound in (values / truth if by_ratio else values - truth).aminmax())
    gap = max(high, -low)
    if by_ratio:
        gap = math.log(max(high, 1 / low)) if low > 0 else math.nan
    if math.isnan(gap):  # only then is each value's gap needed, which takes longer
        gap = gaps(values, truth, by_ratio).max().item()
    return gap if is_log or by_ratio or not gap else gap / (largest(truth) or gap)


def is_long(values: Tensor) -> Tensor:
    """Rounding leaves a float64 with more digits than float32 holds. Counts, masks and halves have fewer."""
    return values != values.float()


def absorbs(name: str, given: Iterator[Tensor], result: Tensor) -> bool:
    """Whether a float64 result may be a round number only because something fell below its last digit."""
    if name in ADDING or name in ("sum", "mean"):
        if result.numel() > SMALL:  # of so many, some are taken to, unless they look like counts
            return bool(is_long(result.flatten()[:1000]).any())
        return any(((terms != 0) & (terms.abs() < LAST_DIGIT * largest(result))).any() for terms in given)
    levels_off = name in EXPONENTIALS or name in ("tanh", "erf", "erfc", "cos", "cosh")
    return levels_off and (result.numel() > SMALL or bool(next(given)[result.abs() == 1].nan_to_num(0, 0, 0).any()))


def find_limit(name: str, arguments: tuple[Any, ...], result: Tensor, read: Any) -> Limit | None:
    """From the values that `read` gives alone, so that `clamp`, `maximum`, `where` and `+ 1e-8` need no rule each."""
    places = [0]  # the arguments that may hold the values. Of two, the other is the level
    if name == "where":
        places = [1, 2]
    elif name in ("add", "maximum", "minimum", "fmax", "fmin"):
        places = [0, 1]
    for place, other in zip(places, places[::-1], strict=True):
        tensor, level = arguments[place], _constant(arguments[other]) if other != place else 0.0
        if level is None or not isinstance(tensor, Tensor) or tensor.shape != result.shape:
            continue
        given = read(tensor)
        if name == "add":
            # An epsilon is tiny, and counts where it changes a small value by more than a thousandth.
            if not 0 < level <= 1e-3 or not given.amin() >= 0:
                continue
            count = int((given < min(1000 * level, 0.01)).count_nonzero())
            return (count, given.clone()) if count else None
        raised, lowered = given < result, given > result
        floor, ceiling = result.amin().item(), result.amax().item()
        if not (raised | lowered).any() or (result[raised] != floor).any() or (result[lowered] != ceiling).any():
            continue
        # A guard keeps a probability off 0 or 1, or a logarithm within the range of exp. Other levels, such as a
        # ReLU's 0, are a part of the model, and those beyond ±1e29 stand in for infinity.
        is_floor = 0 < floor <= 0.01 or -1e29 < floor <= -10
        is_ceiling = name != "masked_fill" and (0.99 <= ceiling < 1 or 30 <= ceiling < 1e29)
        return int((raised | lowered).count_nonzero()), given.where(raised & is_floor | lowered & is_ceiling, result)
    return None


def _constant(given: Any) -> float | None:
    if not isinstance(given, Tensor):
        return float(given)
    first = given[(0,) * given.ndim].item()
    return first if given[(-1,) * given.ndim].item() == first and bool((given == first).all()) else None
