"""The formats of one kind that suit a scheme on a circuit: one for each width and share of range."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pcnum.arithmetic.formats import Fixed, Float, Format, Logarithmic, Posit
from pcnum.arithmetic.schemes import Scheme

FAMILIES = (Float, Fixed, Posit, Logarithmic)
_MOST_RANGE = 16  # bits of an exponent, beyond what the data is known to need


class Needs(NamedTuple):
    """What a scheme holds on some data.

    Its results are below 2**`top` in size, some of them are `signed`, and those that matter reach down to 2**`bottom`.
    For each value it keeps `own` numbers in the format and `own_bits` of whole numbers. A region shares the others.
    """

    signed: bool
    top: int
    bottom: float
    own: int
    own_bits: int
    shared: int
    shared_bits: int


@dataclass(frozen=True, eq=False)
class Family:
    """The `knob` is the bits that go to range: the exponent of a float or a posit, or a logarithm's integer part."""

    scheme: Scheme
    kind: type
    needs: Needs

    @property
    def first_knob(self) -> int:
        span = max(2, self.needs.top - self.needs.bottom)
        bits = math.ceil(math.log2(span / 8 if self.kind is Posit else span + 2))
        return 0 if self.kind is Fixed else min(max(0, bits), _MOST_RANGE if self.kind is Posit else 30)

    def has(self, knob: int) -> bool:
        return self.kind is not Fixed and (0 if self.kind is Posit else 1) <= knob <= self.first_knob + 3

    def stored_bits(self, width: int) -> tuple[int, int]:
        """Of one value, and of the scale that a region shares."""
        return width * self.needs.own + self.needs.own_bits, width * self.needs.shared + self.needs.shared_bits

    def make(self, width: int, knob: int) -> Format | None:
        """The format whose range ends just above the scheme's largest result, or None if there is no such format."""
        signed, top = self.needs.signed, self.needs.top
        try:
            if self.kind is Float:  # it keeps no codes for NaN, and a rare overflow saturates
                return Float(knob, width - signed - knob, signed, 2**knob - top, specials="none")
            if self.kind is Logarithmic:
                return Logarithmic(knob, width - signed - knob, signed, 2**knob - top)
            if self.kind is Fixed:
                return Fixed(max(0, top), width - signed - max(0, top), signed)
            return Posit(width, knob)
        except ValueError:
            return None
