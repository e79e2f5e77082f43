"""Each line's effect on the result, and whether one stands out.

A large local error is often harmless: most underflow in a log-sum-exp loses only terms that do not count. So a line is
judged by its effect, the largest change in a result of the world in which that line alone errs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pcnum.referee.tracing.report import Line
from pcnum.referee.tracing.shadows import SHADOW, UNGUARDED, Ledger, World

# The roundings of the result above which an effect stands out. Correct code rounds and cancels on many lines, so those
# need a far larger effect than a line with a guard, a cast or a value out of range.
_WITH_SYMPTOM, _WITHOUT = 16, 2000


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

    def __init__(self, ledger: Ledger, results: list[Tensor], gradients: list[Tensor]) -> None:
        self.ledger, self.error = ledger, Effect()
        self.effects: dict[World, Effect] = {}
        self.spoiled: Line | None = None
        sizes = [gradient.detach().nan_to_num(0, 0, 0).abs().max().item() for gradient in gradients if gradient.numel()]
        for result in results:
            self._measure(result)
        for gradient in gradients:
            self._measure(gradient, largest=max(sizes, default=0) or 1.0)
        self.unit = max((torch.finfo(result.dtype).eps / 2 for result in results), default=0.0)
        in_float32 = sum(torch.float32 in summary.dtypes for summary in ledger.lines.values())
        if in_float32 >= 3:  # it is float32 code, whatever it returns
            self.unit = max(self.unit, 2.0**-24)

    def _measure(self, result: Tensor, largest: float = 0) -> None:
        """A gradient's error is taken relative to the `largest` entry of all gradients."""
        shadow = self.ledger.shadows.of(result)
        if shadow is None or not result.numel():
            return
        real, truth = result.detach().double(), shadow.read(result, SHADOW)
        truth = real if truth is None else truth
        scale = largest or _scale(truth, shadow.is_log)
        self.error = Effect(*map(max, self.error, _change(real, truth, scale, False)))
        if not (truth < math.inf).all() and not (real < math.inf).all():  # float64 does not cure it
            self.spoiled = self.spoiled or shadow.spoiled
        for world in shadow.buffers:
            if world != SHADOW and (self.ledger.follows_all or world in self.ledger.suspects):
                # Where the result is NaN without a guard, the guard is needed.
                change = _change(shadow.read(result, world), truth, scale, world in self.ledger.guards)  # type: ignore[arg-type]
                self.effects[world] = Effect(*map(max, self.effects.get(world, Effect()), change))

    @property
    def is_far_off(self) -> bool:
        return self.error.share > _WITHOUT * self.unit

    def effect(self, line: Line) -> float:
        """In nats, or NaN if the line was not followed."""
        if line == self.spoiled:
            return math.inf
        is_followed = self.ledger.follows_all or line in self.ledger.suspects
        return self.effects.get(line, Effect()).nats if is_followed else math.nan

    def culprit(self) -> tuple[Line, str, float] | None:
        """The line, its symptom and its effect."""
        lines = self.ledger.lines
        if self.spoiled:
            symptom = next(
                symptom for symptom in ("NaN", "given", "infinity") if symptom in lines[self.spoiled].symptoms
            )
            return self.spoiled, symptom, math.inf
        symptoms = {line: self._symptom(line) for line in lines}
        standing = {line: self.effects[line] for line, symptom in symptoms.items() if self._stands_out(line, symptom)}
        top = max((effect.share for effect in standing.values()), default=0.0)
        together = self.effects.get(UNGUARDED, Effect())
        if together.share > max(_WITH_SYMPTOM * self.unit, 4 * top):  # guards in a row hide each other
            return max(lines, key=lambda line: lines[line].lifted), "guard", together.nats
        # A symptom that names a cause wins, unless another line has a far larger effect.
        causes = [line for line in standing if symptoms[line] not in ("cancellation", "rounding")]
        causes = [line for line in causes if standing[line].share >= min(top, 1) / 4]
        cancelling = [line for line in standing if symptoms[line] == "cancellation"]
        cancelling = [line for line in cancelling if standing[line].share >= min(top, 1) / 100]
        if causes:  # where several lose a result outright, the earliest
            line = max(causes, key=lambda line: (standing[line].share, -lines[line].first))
        elif cancelling:  # the last of them has magnified the rounding of the others
            line = max(cancelling, key=lambda line: lines[line].last)
        elif standing:
            line = max(standing, key=lambda line: standing[line].share)
        else:
            return None
        return line, symptoms[line], standing[line].nats

    def _symptom(self, line: Line) -> str:
        """The gravest. A small effect of a line in few bits is owed to those, even if some value underflows."""
        summary = self.ledger.lines[line]
        unit = max((torch.finfo(dtype).eps / 2 for dtype in summary.dtypes), default=0.0)
        is_narrow = "narrow" in summary.symptoms and unit > self.unit
        if is_narrow and "guard" not in summary.symptoms and self.effects.get(line, Effect()).share < 16 * unit:
            return "narrow"
        found = [symptom for symptom in ("guard", "overflow", "underflow") if symptom in summary.symptoms]
        if "underflow" in found and "cancellation" in summary.symptoms and self.effects.get(line, Effect()).nats < 1:
            return "cancellation"
        if found or is_narrow:
            return found[0] if found else "narrow"
        return "cancellation" if "cancellation" in summary.symptoms else "rounding"

    def _stands_out(self, line: Line, symptom: str) -> bool:
        least = self.unit * (_WITHOUT if symptom in ("cancellation", "rounding") else _WITH_SYMPTOM)
        share = self.effects.get(line, Effect()).share
        return share > least and (symptom == "guard" or self.error.share > least)
