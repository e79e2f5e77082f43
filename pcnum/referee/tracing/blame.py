"""Each line's effect on the result, and whether one stands out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pcnum.referee.tracing.shadows import SHADOW, UNGUARDED, World
from pcnum.referee.tracing.sources import Line
from pcnum.referee.tracing.tracer import Tracer

_WITH_SYMPTOM, _WITHOUT = 16, 2000  # roundings of the result, above which an effect stands out


class Effect(NamedTuple):
    """The largest change of a result in `nats`, and the largest `share` of its size, to which rounding is relative."""

    nats: float = 0.0
    share: float = 0.0


def _change(values: Tensor, truth: Tensor, scale: str | float, skip_nan: bool) -> Effect:
    same = (values == truth) | (values.isnan() & (truth.isnan() | skip_nan))
    if scale == "ratio":
        gaps, sizes = (values / truth).log().abs(), 1 + truth.log().abs()
    else:
        gaps, sizes = (values - truth).abs(), 1 + truth.abs()
    if not isinstance(scale, str):
        gaps, sizes = gaps / scale, torch.ones_like(truth)
    gaps = gaps.nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return Effect(gaps.max().item(), (gaps / sizes.nan_to_num(1, 1)).max().item())


def _scale(truth: Tensor, is_log: bool) -> str:
    """Logarithms and rows of probabilities are compared by their differences, other positive numbers by their ratio."""
    if is_log or (truth < 0).any():
        return "difference"
    return "difference" if truth.ndim > 1 and ((truth.sum(-1) - 1).abs() < 1e-3).all() else "ratio"


class Blame:
    """`error` is that of the real results against their shadows, and `effects` has that of each world."""

    def __init__(self, tracer: Tracer, results: list[Tensor], gradients: list[Tensor]) -> None:
        self.tracer, self.error = tracer, Effect()
        self.effects: dict[World, Effect] = {}
        self.spoiled: Line | None = None
        sizes = [gradient.detach().nan_to_num(0, 0, 0).abs().max().item() for gradient in gradients if gradient.numel()]
        for result in results:
            self._measure(result)
        for gradient in gradients:
            self._measure(gradient, largest=max(sizes, default=0) or 1.0)
        self.unit = max((torch.finfo(result.dtype).eps / 2 for result in results), default=0.0)
        in_float32 = sum(torch.float32 in record.dtypes for record in tracer.records.values())
        if in_float32 >= 3:  # it is float32 code, whatever it returns
            self.unit = max(self.unit, 2.0**-24)

    def _measure(self, result: Tensor, largest: float = 0) -> None:
        """A gradient's error is taken relative to the `largest` entry of all gradients."""
        shadow = self.tracer.shadows.of(result)
        if shadow is None or not result.numel():
            return
        real, truth = result.detach().double(), shadow.read(result, SHADOW)
        truth = real if truth is None else truth
        scale = largest or _scale(truth, shadow.is_log)
        self.error = Effect(*map(max, self.error, _change(real, truth, scale, False)))
        if not (truth < math.inf).all() and not (real < math.inf).all():  # float64 does not cure it
            self.spoiled = self.spoiled or shadow.spoiled
        for world in shadow.buffers:
            if world != SHADOW and (self.tracer.follows_all or world in self.tracer.suspects):
                # Where the result is NaN without a guard, the guard is needed.
                change = _change(shadow.read(result, world), truth, scale, world in self.tracer.guards)  # type: ignore[arg-type]
                self.effects[world] = Effect(*map(max, self.effects.get(world, Effect()), change))

    @property
    def is_far_off(self) -> bool:
        return self.error.share > _WITHOUT * self.unit

    def effect(self, line: Line) -> float:
        """In nats, or NaN if the line was not followed."""
        if line == self.spoiled:
            return math.inf
        is_followed = self.tracer.follows_all or line in self.tracer.suspects
        return self.effects.get(line, Effect()).nats if is_followed else math.nan

    def culprit(self) -> tuple[Line, str, float] | None:
        """The line, its symptom and its effect."""
        records = self.tracer.records
        if self.spoiled:
            sign = next(sign for sign in ("NaN", "given", "infinity") if sign in records[self.spoiled].signs)
            return self.spoiled, sign, math.inf
        signs = {line: self._symptom(line) for line in records}
        standing = {line: self.effects[line] for line, sign in signs.items() if self._stands_out(line, sign)}
        top = max((effect.share for effect in standing.values()), default=0.0)
        together = self.effects.get(UNGUARDED, Effect())
        if together.share > max(_WITH_SYMPTOM * self.unit, 4 * top):  # guards in a row hide each other
            return max(records, key=lambda line: records[line].lifted), "guard", together.nats
        causes = [line for line in standing if signs[line] not in ("cancellation", "rounding")]
        causes = [line for line in causes if standing[line].share >= min(top, 1) / 4]
        cancelling = [line for line in standing if signs[line] == "cancellation"]
        cancelling = [line for line in cancelling if standing[line].share >= min(top, 1) / 100]
        if causes:
            line = max(causes, key=lambda line: (standing[line].share, -records[line].first))
        elif cancelling:  # the last of them has magnified the rounding of the others
            line = max(cancelling, key=lambda line: records[line].last)
        elif standing:
            line = max(standing, key=lambda line: standing[line].share)
        else:
            return None
        return line, signs[line], standing[line].nats

    def _symptom(self, line: Line) -> str:
        """The gravest. A small effect of a line in few bits is owed to those, even if some value underflows."""
        record = self.tracer.records[line]
        unit = max((torch.finfo(dtype).eps / 2 for dtype in record.dtypes), default=0.0)
        is_narrow = "narrow" in record.signs and unit > self.unit
        if is_narrow and "guard" not in record.signs and self.effects.get(line, Effect()).share < 16 * unit:
            return "narrow"
        found = [sign for sign in ("guard", "overflow", "underflow") if sign in record.signs]
        if "underflow" in found and "cancellation" in record.signs and self.effects.get(line, Effect()).nats < 1:
            return "cancellation"
        if found or is_narrow:
            return found[0] if found else "narrow"
        return "cancellation" if "cancellation" in record.signs else "rounding"

    def _stands_out(self, line: Line, sign: str) -> bool:
        least = self.unit * (_WITHOUT if sign in ("cancellation", "rounding") else _WITH_SYMPTOM)
        share = self.effects.get(line, Effect()).share
        return share > least and (sign == "guard" or self.error.share > least)
