"""Each cause's effect on the result, and whether one stands out.

A large local error is often harmless: most underflow in a log-sum-exp loses only terms that do not count. So a cause is
judged by its effect, the largest change in a result of the world in which it alone acts.
"""

import math
from collections import Counter, defaultdict
from itertools import combinations

import torch
from torch import Tensor

from pcnum.referee.tracing.shadows import SHADOW, UNGUARDED, Cause, Ledger, World
from pcnum.referee.tracing.step import ORDINARY
from pcnum.referee.tracing.symptoms import gaps, largest


def _is_table(values: Tensor) -> bool:
    """Whether these are probabilities that sum to 1 over some of their axes."""
    choices = (axes for count in range(values.ndim, 0, -1) for axes in combinations(range(values.ndim), count))
    return bool(values.max() < 1.001) and any(((values.sum(axes) - 1).abs() < 1e-3).all() for axes in choices)


class Blame:
    """`error` is that of the real results. Each world has its effect in `nats`, and in `shares` of the result."""

    def __init__(self, ledger: Ledger, results: list[Tensor], gradients: list[Tensor]) -> None:
        self.ledger, self.error, self.largest_log, self.is_far_off = ledger, 0.0, 0.0, False
        self.nats: dict[World, float] = defaultdict(float)
        self.shares: dict[World, float] = defaultdict(float)  # of the worlds that stand out
        self.shown = {cause: operation for cause, (_, operation) in ledger.causes.items()}
        self.runs = Counter(operation.line for operation in ledger.operations)
        self.unit = max((torch.finfo(result.dtype).eps / 2 for result in results), default=0.0)
        if len({operation.line for operation in ledger.operations if operation.dtype == torch.float32}) >= 3:
            self.unit = max(self.unit, 2.0**-24)  # it is float32 code, whatever it returns
        shadows = [(gradient, ledger.shadow_of(gradient)) for gradient in gradients if gradient.numel()]
        steepest = max((largest(shadow.read(gradient, SHADOW)) for gradient, shadow in shadows if shadow), default=0)
        for result in results:
            self._measure(result)
        for gradient in gradients:  # that of a constant is only noise
            self._measure(gradient, steepest if steepest > 1e-12 else 1)
        self.standing = [cause for cause in self.shown if self.shares[cause]]

    def _measure(self, result: Tensor, steepest: float = 0) -> None:
        """A gradient's error is taken relative to the `steepest` entry of all gradients."""
        shadow = self.ledger.shadow_of(result)
        if shadow is None or not result.numel():
            return
        real, truth, last = result.double(), shadow.read(result, SHADOW).double(), shadow.made_by
        by_ratio, scale, sizes = False, 1.0, 1 + truth.abs().nan_to_num(0, 0)  # rounding grows with the sizes
        if steepest:  # the rounding of a logarithm is a relative error of its gradient
            scale, sizes = steepest, truth.new_tensor(1 + self.largest_log)
        elif last and last.is_log:
            self.largest_log = max(self.largest_log, largest(truth))
        elif (truth < 0).any() or (last and last.was_signed):
            scale = min(1, largest(truth)) or 1
        elif not _is_table(truth.squeeze()):
            by_ratio, sizes = True, 1 - truth.log().nan_to_num(0, 0, 0).clamp(max=0)
        errors = gaps(real, truth, by_ratio) / scale
        self.error = max(self.error, errors.max().item())
        self.is_far_off |= bool((errors > math.sqrt(self.unit) * sizes).any())
        if last and last.spoiled:
            # A result of -inf may be the logarithm of 0, but a gradient must be finite.
            is_lost = [not (values.isfinite() if steepest else values < math.inf).all() for values in (real, truth)]
            if all(is_lost):  # float64 does not cure it
                self.nats[last.spoiled] = self.shares[last.spoiled] = math.inf
        for world in filter(self.ledger.follows, shadow.buffers.keys() - {SHADOW}):
            values, allowed = shadow.read(result, world), self._allowed(world, sizes)
            changes, is_real = gaps(values, truth, by_ratio) / scale, True
            if not isinstance(world, Cause) or world.symptom == "guard":
                changes = changes.masked_fill(values.isnan(), 0)  # where the result is NaN without it, it is needed
            elif not world.is_estimated or world.symptom == "rounding":
                # Errors can offset each other. A line has not lost what the real run has kept.
                changes = changes.where(changes < math.inf, errors)
                is_real = world.is_estimated or bool((errors > allowed).any())
            self.nats[world] = max(self.nats[world], changes.max().item())
            if is_real and (changes > allowed).any():
                self.shares[world] = max(self.shares[world], (changes / sizes).max().item())

    def _only_rounds(self, cause: Cause) -> bool:
        """As all code does. To round to fewer bits than the result has is a fault of its own."""
        is_as_wide = cause.symptom == "narrow" and torch.finfo(self.shown[cause].dtype).eps / 2 <= self.unit
        return is_as_wide or cause.symptom in ("rounding", "cancellation")

    def _allowed(self, world: World, sizes: Tensor) -> Tensor:
        """Rounding stands out once it is magnified to half of the result's digits, and a fault once it is not ordinary.

        Half of a large logarithm's digits are whole nats. There, 0.01 more than the line's runs can gather is enough.
        """
        ordinary = ORDINARY * self.unit * sizes
        if isinstance(world, Cause) and self._only_rounds(world):
            return (math.sqrt(self.unit) * sizes).minimum(0.01 + ordinary * self.runs[world.line])
        return ordinary

    def _rank(self, cause: Cause) -> tuple[int, float, int]:
        """Where effects are alike, the sum that magnifies rounding beats the rounding, and a fault beats both."""
        if self._only_rounds(cause) and cause.symptom != "cancellation":
            grade = 0
        elif self.shares[cause] == math.inf and cause.symptom != "guard":
            grade = 3  # of those that lose a value, the first has caused what follows
        else:
            grade = 1 if cause.symptom == "cancellation" else 2
        return grade, self.shares[cause], -self.shown[cause].index

    def culprit(self) -> tuple[Cause, float] | None:
        """With its effect in nats."""
        top, strengths = max((self.shares[cause] for cause in self.standing), default=0), self.ledger.causes
        if self.shares[UNGUARDED] > 4 * top:  # guards in a row hide each other
            guards = (cause for cause in strengths if cause.symptom == "guard")
            return max(guards, key=lambda cause: strengths[cause][0]), self.nats[UNGUARDED]
        if not top:
            return None
        alike = [cause for cause in self.standing if self.shares[cause] >= min(top, 1) / 4]
        cause = worst = max(alike, key=self._rank)
        for earlier, (count, step) in reversed(strengths.items()):  # as many may have come in below the range
            is_operand = step in self.shown[cause].operands
            if is_operand and earlier.symptom == cause.symptom == "underflow" and count == strengths[cause][0]:
                cause = earlier
        return cause, self.nats[worst]
