"""Number formats as data: small floats, fixed point, posits and logarithms. Each knows how to round into itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.limits import CACHED, MAX_SEED, one_of, whole_number

ROUNDINGS = ("nearest", "zero", "stochastic")
MAX_EXPONENT_BITS = 30
_PIECE = CACHED // 4  # values; rounding holds a few copies of them
_EXPONENT_FIELD = 0x7FF << 52  # of a float64


def open_blocks() -> list[Any]:
    """The modes of the `rounding` blocks that are in force."""
    return [mode for mode in _get_current_dispatch_mode_stack() if getattr(mode, "is_open", False)]


@contextmanager
def outside_blocks() -> Iterator[None]:
    """The steps by which a number is rounded must not be rounded themselves, to the format of a block around them."""
    modes = open_blocks()
    for mode in modes:
        mode.is_open = False
    try:
        yield
    finally:
        for mode in modes:
            mode.is_open = True


@dataclass(frozen=True, repr=False)
class Format(ABC):
    """What all formats share. A subclass has `bits`, the width of one number.

    Args:
        rounding: "nearest", with ties to the even code; "zero"; or "stochastic", which takes either neighbour with the
            chance that makes the mean exact.
        seed: Of stochastic rounding.
    """

    _: KW_ONLY
    rounding: str = "nearest"
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("rounding", self.rounding, ROUNDINGS)
        self._whole("seed", 0, MAX_SEED)

    def __repr__(self) -> str:
        """The call that makes it. It is also its name in tables and commands."""
        ordered = sorted(fields(self), key=lambda field: field.name in ("rounding", "seed"))
        given = [
            f for f in ordered if f.default is MISSING or getattr(self, f.name) != self._default(f.name, f.default)
        ]
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in given)})"

    @property
    @abstractmethod
    def span(self) -> tuple[float, float]:
        """Powers of two below its smallest positive number and above its largest, as their exponents."""

    @property
    @abstractmethod
    def spacing(self) -> float:
        """The distance from 1 to the next number."""

    @abstractmethod
    def _round(self, values: Tensor, exponent: Any, how: str, generator: torch.Generator | None) -> Tensor:
        """Round values × 2**exponent, and give the result in the same unit. `how` may also be "away" from zero."""

    @property
    def is_wide(self) -> bool:
        """Whether it has numbers beyond float64's range."""
        return self.span[0] < -1022 or self.span[1] > 1024

    def round(self, values: Any) -> Any:
        """Round to this format. The values and the seed decide the result; for a series of steps, use `rounding`.

        Args:
            values: A tensor, an array or numbers. A negative value becomes NaN in a format without a sign.
        Returns:
            The rounded values in float64: a tensor for a tensor, and else a NumPy array.
        Example:
            >>> pcnum.Float(exponent=5, fraction=2).round([1.1, 1.2, 1e9]).tolist()
            [1.0, 1.25, inf]
        """
        self.refuse_if_wide("round")
        is_tensor = isinstance(values, Tensor)
        given = values.detach() if is_tensor else torch.from_numpy(as_numpy(values, "values").astype(np.float64))
        with outside_blocks():
            rounded = self.rounded(given.double(), generator=torch.Generator("cpu").manual_seed(self.seed))
        return rounded if is_tensor else rounded.numpy()

    def refuse_if_wide(self, name: str) -> None:
        if self.is_wide:
            raise ValueError(
                f"{self} has exponents beyond float64's, so `{name}` cannot hold its numbers. "
                "Give it as a dtype to log_likelihood, probe or most_probable"
            )

    def rounded(self, values: Tensor, generator: torch.Generator | None = None, how: str = "") -> Tensor:
        """Float64 values, or the complex pairs of `wide.py`, a piece at a time so that the work stays in the cache."""
        flat, how = values.reshape(-1), how or self.rounding
        if values.is_cpu and values.numel() > _PIECE:
            rounded = torch.cat([self.rounded(piece, generator, how) for piece in flat.split(_PIECE)])
        elif values.is_complex():  # far outside the span, the exact exponent does not matter
            exponent = flat.imag.clamp(self.span[0] - 70, self.span[1] + 70)
            rounded = torch.complex(self._round(flat.real.contiguous(), exponent, how, generator), exponent)
        else:
            rounded = self._round(flat, 0, how, generator)
        return rounded.view(values.shape)

    def _whole(self, name: str, least: int, most: int) -> None:
        object.__setattr__(self, name, whole_number(name, getattr(self, name), least, most))

    def _default(self, name: str, default: Any) -> Any:
        return default


def _to_whole(numbers: Tensor, how: str, generator: torch.Generator | None) -> Tensor:
    """In place."""
    if how == "nearest":
        return numbers.round_()
    if how == "zero":
        return numbers.trunc_()
    if how == "away":
        return numbers.abs().ceil_().copysign_(numbers)
    # Drawn on the CPU, so that a seed gives the same result on every device.
    draws = torch.rand(numbers.shape, generator=generator, dtype=numbers.dtype, device="cpu").to(numbers.device)
    below = numbers.floor()
    return below.add_(draws < numbers.sub_(below))


def _power(exponent: Any) -> Any:
    """2 to a power. For the pairs of `wide.py`, whose mantissas are near 1, any far power serves for a farther one."""
    if isinstance(exponent, Tensor):
        return exponent.clamp(-900, 900).exp2()  # which leaves float64 room for a format's 53 bits either way
    return math.ldexp(1, exponent) if exponent < 1024 else math.inf


def _binade(values: Tensor) -> Tensor:
    """The power of two at or below each size."""
    return (values.view(torch.int64) & _EXPONENT_FIELD).view(torch.float64)


def _check_signed(format: Any) -> None:
    if not isinstance(format.signed, bool | np.bool_):
        raise ValueError(f"signed must be True or False, not {format.signed!r}")
    object.__setattr__(format, "signed", bool(format.signed))


def _without_negatives(rounded: Tensor) -> Tensor:
    return rounded if not rounded.numel() or rounded.min() >= 0 else rounded.masked_fill_(rounded < 0, math.nan)


@dataclass(frozen=True, repr=False)
class Float(Format):
    """A binary floating-point format. It follows IEEE 754, unless the options say otherwise.

    Args:
        exponent: The bits of the exponent, from 1 to 30.
        fraction: The stored bits of the significand, from 0 to 52.
        signed: Whether it has a sign bit.
        bias: The code of the exponent 0. By default 2**(exponent - 1) - 1; a larger one moves the range down.
        subnormals: With False, a result below the smallest normal number is flushed to 0.
        specials: The codes that are no numbers. "ieee" gives the top exponent to infinity and NaN, "nan" gives only the
            top code to NaN, and "none" keeps every code.
        overflow: What a result beyond the largest number becomes: "infinity", "nan", or the largest with "saturate". By
            default the first of those that the format has. Rounding towards zero always saturates a finite result.
        rounding, seed: "nearest", "zero", or "stochastic" from the seed.
    Example:
        >>> eight = pcnum.Float(exponent=4, fraction=4, signed=False, bias=13)
        >>> eight.bits, eight.round([0.3, 3.9]).tolist()
        (8, [0.296875, 3.875])
    """

    exponent: int
    fraction: int
    signed: bool = True
    bias: Any = None
    _: KW_ONLY
    subnormals: bool = True
    specials: str = "ieee"
    overflow: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_signed(self)
        self._whole("exponent", 1, MAX_EXPONENT_BITS)
        self._whole("fraction", 0, 52)
        one_of("specials", self.specials, ("ieee", "nan", "none"))
        for name in ("bias", "overflow"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, self._default(name, None))
        self._whole("bias", -(2**MAX_EXPONENT_BITS), 2**MAX_EXPONENT_BITS)
        rules = ("infinity", "nan", "saturate")
        one_of(
            f"with specials={self.specials!r}, overflow",
            self.overflow,
            rules[rules.index(self._default("overflow", None)) :],
        )
        if self._top_code >> self.fraction < 1:
            raise ValueError(f"{self} has no normal numbers; give it a wider exponent, or fewer specials")

    def _default(self, name: str, default: Any) -> Any:
        overflow = {"ieee": "infinity", "nan": "nan", "none": "saturate"}[self.specials]
        return {"bias": 2 ** (self.exponent - 1) - 1, "overflow": overflow}.get(name, default)

    @property
    def bits(self) -> int:
        return self.signed + self.exponent + self.fraction

    @property
    def spacing(self) -> float:
        return 2.0**-self.fraction

    @property
    def span(self) -> tuple[float, float]:
        return 1 - self.bias - self.fraction, (self._top_code >> self.fraction) - self.bias + 1

    @property
    def is_wide(self) -> bool:
        return self.bias > 1023 or self.span[1] > 1024

    @property
    def _top_code(self) -> int:
        """Of the largest number."""
        return 2 ** (self.exponent + self.fraction) - 1 - {"ieee": 2**self.fraction, "nan": 1, "none": 0}[self.specials]

    def largest(self, unit: Any = 0) -> Any:
        """The largest number, over 2**unit."""
        return (1 + self._top_code % 2**self.fraction * self.spacing) * _power(self.span[1] - 1 - unit)

    def _round(self, values: Tensor, exponent: Any, how: str, generator: torch.Generator | None) -> Tensor:
        smallest_normal, largest = _power(1 - self.bias - exponent), self.largest(exponent)
        # The gap between neighbours at each value, which is constant among the subnormals. It is a power of two, so
        # dividing and multiplying by it round nothing, and rounding to a whole number is the only rounding.
        step = _binade(values).clamp_(max=2.0**1023).clamp_min_(smallest_normal).mul_(self.spacing)
        units = values / step
        if self.fraction == 0 and how == "nearest":  # the last bit of a code is then the exponent's
            is_even = (step.log2() + exponent + self.bias) % 2 == 0
            units = torch.where(is_even & (units.abs() == 1.5), units.trunc(), units)
        rounded = _to_whole(units, how, generator).mul_(step)
        if not self.subnormals:
            rounded.masked_fill_(rounded.abs() < smallest_normal, 0)
        if isinstance(largest, Tensor) or (rounded.numel() and not max(map(abs, rounded.aminmax())) <= largest):
            special = {"infinity": math.inf, "nan": math.nan}.get(self.overflow)
            beyond = torch.ones_like(values) * largest
            if special is not None:
                beyond.masked_fill_(values.isinf() | (how != "zero"), special)
            rounded = torch.where(rounded.abs() > largest, beyond.copysign(values), rounded)
        return rounded if self.signed else _without_negatives(rounded)


@dataclass(frozen=True, repr=False)
class Fixed(Format):
    """Fixed point: the whole multiples of 2**-fraction below 2**integer, in two's complement if it has a sign.

    Args:
        integer: The bits before the point, apart from the sign.
        fraction: The bits after it. Both together are at most 53.
        signed: Whether it has a sign bit.
        overflow: "saturate" gives the nearest end, and "wrap" keeps the low bits.
        rounding, seed: "nearest", "zero", or "stochastic" from the seed.
    Example:
        >>> pcnum.Fixed(integer=2, fraction=5).round([0.3, 9.0, -9.0]).tolist()
        [0.3125, 3.96875, -4.0]
    """

    integer: int
    fraction: int
    signed: bool = True
    _: KW_ONLY
    overflow: str = "saturate"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_signed(self)
        self._whole("integer", 0, 53)
        self._whole("fraction", int(not self.integer), 53 - self.integer)
        one_of("overflow", self.overflow, ("saturate", "wrap"))

    @property
    def bits(self) -> int:
        return self.signed + self.integer + self.fraction

    @property
    def spacing(self) -> float:
        return 2.0**-self.fraction

    @property
    def span(self) -> tuple[float, float]:
        return -self.fraction, self.integer

    def _round(self, values: Tensor, exponent: Any, how: str, generator: torch.Generator | None) -> Tensor:
        scale, count = _power(self.fraction + exponent), 2.0 ** (self.integer + self.fraction)
        codes, least = _to_whole(values * scale, how, generator), -count if self.signed else 0
        if self.overflow == "wrap":
            return codes.sub_((codes - least).div_(count - least).floor_().mul_(count - least)).div_(scale)
        return (
            codes.clamp_(least, count - 1) if self.signed else _without_negatives(codes).clamp_(max=count - 1)
        ).div_(scale)


@dataclass(frozen=True, repr=False)
class Posit(Format):
    """A posit, which is most precise near 1. As its standard says, nothing but 0 rounds to 0, and nothing overflows.

    Infinities and NaN become NaN, which stands for its one code that is not a real number.

    Args:
        bits: The width, from 3 to 54.
        exponent: The bits of the exponent after the regime, from 0 to 16. The standard of 2022 has 2.
        rounding, seed: "nearest" on the pattern of bits, "zero", or "stochastic" from the seed.
    Example:
        >>> pcnum.Posit(bits=8, exponent=0).round([1.01, 20.5, 1e-9]).tolist()
        [1.0, 24.0, 0.015625]
    """

    bits: int
    exponent: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("bits", 3, 54)
        self._whole("exponent", 0, 16)
        if self.exponent > 9 and self.bits < self.exponent + 3:
            raise ValueError(f"a posit of {self.bits} bits has no room for an exponent of {self.exponent}")

    def _default(self, name: str, default: Any) -> Any:
        return None if name == "exponent" else default

    @property
    def spacing(self) -> float:
        return 2.0 ** (3 + self.exponent - self.bits)

    @property
    def span(self) -> tuple[float, float]:
        return -((self.bits - 2) << self.exponent), (self.bits - 2) << self.exponent

    @property
    def is_wide(self) -> bool:
        return self.span[1] > 1022

    def _round(self, values: Tensor, exponent: Any, how: str, generator: torch.Generator | None) -> Tensor:
        sizes = values.abs().clamp_(_power(self.span[0] - exponent), _power(self.span[1] - exponent))
        scale = (sizes.view(torch.int64) >> 52).double().add_(exponent - 1023)
        regime = (scale * 2.0**-self.exponent).floor_()
        left = (regime + 0.5).abs_().neg_().add_(self.bits - 2.5)  # the bits after the sign and the regime
        step = _binade(sizes).mul_((self.exponent - left).exp2_())
        rounded = _to_whole(sizes / step, how, generator).mul_(step)
        coarse = ((left <= self.exponent) & (values != 0)).nonzero()[:, 0]
        if len(coarse):
            unit = exponent[coarse] if isinstance(exponent, Tensor) else exponent
            rounded[coarse] = self._coarse(sizes[coarse], unit, scale[coarse], left[coarse], how, generator)
        return rounded.mul_(values.sign()).add_(values * 0)  # which is NaN for an infinity

    def _coarse(
        self, sizes: Tensor, unit: Any, scale: Tensor, left: Tensor, how: str, generator: torch.Generator | None
    ) -> Tensor:
        """Where no bit is left for a fraction, so that the neighbours are powers of two."""
        gap = (self.exponent - left.clamp_min(0)).exp2()
        lower = (scale / gap).floor() * gap
        below, above = _power(lower - unit), _power(lower + gap - unit)
        if how != "nearest":
            return torch.where(_to_whole((sizes - below) / (above - below), how, generator) > 0, above, below)
        tie = torch.where(gap > 1, _power(lower + gap / 2 - unit), 1.5 * below)
        is_odd = torch.where(left > 0, lower / gap % 2 == 1, scale < 0)
        return torch.where((sizes > tie) | ((sizes == tie) & is_odd), above, below)


@dataclass(frozen=True, repr=False)
class Logarithmic(Format):
    """A logarithmic number system: code c stands for 2**(c / 2**fraction - bias), and code 0 for zero.

    Products are exact. Rounding to nearest is nearest in the logarithm, and a result beyond the largest saturates.

    Args:
        integer: The bits before the logarithm's point, from 1 to 30.
        fraction: The bits after it. Both together are at most 44.
        signed: Whether the number has a sign bit.
        bias: By default 2**(integer - 1), which puts 1 in the middle. A larger one moves the range down.
        rounding, seed: "nearest", "zero", or "stochastic" from the seed.
    Example:
        >>> pcnum.Logarithmic(integer=3, fraction=1).round([0.26, 1.4, 0.001]).round(4).tolist()
        [0.25, 1.4142, 0.0]
    """

    integer: int
    fraction: int
    signed: bool = True
    bias: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_signed(self)
        self._whole("integer", 1, MAX_EXPONENT_BITS)
        self._whole("fraction", 0, 44 - self.integer)
        if self.bias is None:
            object.__setattr__(self, "bias", self._default("bias", None))
        self._whole("bias", -(2**MAX_EXPONENT_BITS), 2**MAX_EXPONENT_BITS)

    def _default(self, name: str, default: Any) -> Any:
        return 2 ** (self.integer - 1) if name == "bias" else default

    @property
    def bits(self) -> int:
        return self.signed + self.integer + self.fraction

    @property
    def spacing(self) -> float:
        return math.expm1(math.log(2) / 2**self.fraction)

    @property
    def span(self) -> tuple[float, float]:
        return -self.bias, 2**self.integer - self.bias

    def _round(self, values: Tensor, exponent: Any, how: str, generator: torch.Generator | None) -> Tensor:
        per_octave, top = 2.0**self.fraction, 2.0 ** (self.integer + self.fraction) - 1
        places = values.abs().log2_().add_(exponent + self.bias).mul_(per_octave)
        codes = places.round()
        if how != "nearest":
            # A number of the format is held to float64's accuracy only, and must still round to itself.
            places = torch.where(
                (places - codes).abs() <= 2.0**-50 * (top + abs(self.bias) * per_octave), codes, places
            )
            below = places.floor().clamp_min(0)
            shares = torch.expm1((places - below) * (math.log(2) / per_octave)) / self.spacing
            shares = torch.where(below > 0, shares, ((places - 1) / per_octave).exp2())
            codes = below + _to_whole(shares.nan_to_num(0), how, generator)
        sizes = codes.clamp(0, top).div_(per_octave).sub_(exponent + self.bias).exp2_().masked_fill_(codes < 1, 0)
        return sizes.copysign_(values) if self.signed else _without_negatives(sizes.copysign_(values))


E4M3 = Float(4, 3, specials="nan")
"""The OCP 8-bit float with no infinity. It overflows to NaN; for the saturating mode, give overflow="saturate"."""
E5M2 = Float(5, 2)
"""The OCP 8-bit float with infinities, which has more range than `E4M3` and one bit less precision."""
