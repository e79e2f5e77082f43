"""`NoFlo` with one deliberate mistake each. They are wrong on purpose, and no part of the public API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from pcnum.arithmetic.schemes import LogScaled, NoFlo


@dataclass(frozen=True)
class Slip(NoFlo):
    """A slip's result can depend on the scale γ, so here autograd follows γ too, as it would in a naive program."""

    computes: ClassVar[str]
    """What it does with the children a, b and c, for a figure."""

    def rescale(self, values: Tensor, log_scale: Tensor | float) -> LogScaled:
        largest = values.amax(-1, keepdim=True)
        largest = largest.masked_fill(largest == 0, 1)
        return LogScaled(values / largest, log_scale + largest.log())


@dataclass(frozen=True)
class SumInThreeWay(Slip):
    """a ⊙ (b + c): the `+` that folds in an odd row in log space, carried over to linear vectors.

    It is a scheme like any other, and takes no arguments.

    Example:
        >>> from pcnum.experiments.noflo.slips import SumInThreeWay
        >>> circuit = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 3, [([[0, 1, 2]], [[[1.0]]])])
        >>> round(pcnum.log_likelihood(circuit, [[0, 0, 0]], SumInThreeWay()).exp().item(), 3)  # the truth is 0.125
        0.25
    """

    computes = "a ⊙ (b + c), the suspected slip"

    def product(self, children: Sequence[LogScaled]) -> LogScaled:
        if len(children) == 3:
            a, b, c = children
            children = [a, LogScaled(b.mantissa + c.mantissa, b.log_scale + c.log_scale)]
        return super().product(children)


@dataclass(frozen=True)
class ThirdVectorLeftOut(Slip):
    """A three-way merge takes the third child's β, and not its vector."""

    computes = "the vector of c is left out"

    def product(self, children: Sequence[LogScaled]) -> LogScaled:
        return LogScaled(super().product(children[:2]).mantissa, super().product(children).log_scale)


@dataclass(frozen=True)
class ThirdScaleLeftOut(Slip):
    """A three-way merge takes the third child's vector, and not its β."""

    computes = "the scale of c is left out"

    def product(self, children: Sequence[LogScaled]) -> LogScaled:
        return LogScaled(super().product(children).mantissa, super().product(children[:2]).log_scale)


@dataclass(frozen=True)
class LeftScaleTwice(Slip):
    """Line 11 of Algorithm 2 as printed: the left child's β stands in for the right one's."""

    computes = "a's scale for b's, in each product"

    def product(self, children: Sequence[LogScaled]) -> LogScaled:
        left, right, *rest = children
        return super().product([left, LogScaled(right.mantissa, left.log_scale), *rest])


@dataclass(frozen=True)
class Epsilon(Slip):
    """A small number added to every product, as a guard against log 0."""

    epsilon: str

    @property
    def name(self) -> str:
        return f"Epsilon({self.epsilon})"

    @property
    def computes(self) -> str:  # type: ignore[override]
        return f"{self.epsilon} is added to each product"

    def product(self, children: Sequence[LogScaled]) -> LogScaled:
        mantissa, log_scale = super().product(children)
        return LogScaled(mantissa + float(self.epsilon), log_scale)


SUSPECT = SumInThreeWay()
SLIPS = (SUSPECT, ThirdVectorLeftOut(), ThirdScaleLeftOut(), LeftScaleTwice(), Epsilon("1e-7"), Epsilon("1e-3"))
SLIP_NAMES = [slip.name for slip in SLIPS]
