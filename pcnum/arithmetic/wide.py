"""torch's operations on numbers beyond float64's range.

Such a number is held as a complex one: the real part, times 2 to the imaginary part. So every operation that only moves
numbers serves as it is, and those that compute are here. The others take numbers that float64 holds.
"""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.operators import map_tensors, only_allocates, refusal
from pcnum.circuit.limits import MEDIUM, block_rows

_SAFE = 1000  # the size of an exponent that float64 holds with room to spare
_ON_ONE_SCALE = ("add", "sub", "rsub", "neg", "abs", "maximum", "eq", "ne", "lt", "le", "gt", "ge", "isnan", "sign")


def pair(values: Any, exponent: Any = 0) -> Tensor:
    """values × 2**exponent, with a mantissa in [1/2, 1). The exponent of 0 is 0."""
    values = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.float64, device="cpu")
    if values.is_complex():
        values, exponent = values.real, values.imag + exponent
    mantissa, power = torch.frexp(values.double())
    return torch.complex(
        mantissa, (power.double() + exponent).masked_fill_(~(mantissa * mantissa > 0) | mantissa.isinf(), 0)
    )


def fits(number: Tensor) -> bool:
    return not number.is_complex() or bool((pair(number).imag.abs() < _SAFE).all())


def plain(number: Tensor, unit: Any = 0) -> Tensor:
    """As float64, over 2**unit."""
    if not number.is_complex():
        return number
    return number.real * (number.imag - unit).clamp_(max=1023).exp2_()


def _sizes(number: Tensor) -> Tensor:
    """Exponents, among which that of 0 is never the largest."""
    return number.imag.masked_fill(number.real == 0, -(2.0**60))


def exactly(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any], *, is_wide: bool) -> Any:
    """Apply an operator to pairs, or to float64 tensors, without any rounding but float64's."""
    return _on_pairs(operator, arguments, options) if is_wide else operator(*arguments, **options)


def _on_pairs(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Apply an operator that does not work in place. Its results are pairs, or plain if they surely fit."""
    name = operator.overloadpacket.__name__
    if not arguments or not isinstance(arguments[0], Tensor | float | int):
        return _in_float64(operator, arguments, options)
    first = pair(arguments[0])
    if name in ("mul", "div") and not options.get("rounding_mode"):
        second = pair(arguments[1])
        if name == "mul":
            return pair(first.real * second.real, first.imag + second.imag)
        return pair(first.real / second.real, first.imag - second.imag)
    if name in _ON_ONE_SCALE:
        numbers = [first, *map(pair, arguments[1:2])]
        unit = reduce(torch.maximum, map(_sizes, numbers))
        operator = getattr(operator.overloadpacket, "Tensor", operator)
        result = operator(*(plain(number, unit) for number in numbers), *arguments[2:], **options)
        return pair(result, unit) if result.is_floating_point() and name != "sign" else result
    if name in ("sum", "amax", "mean"):
        axes = arguments[1] if len(arguments) > 1 and arguments[1] else list(range(first.ndim))
        unit = _sizes(first).amax(axes, keepdim=True)
        result = operator(plain(first, unit), *arguments[1:], **options)
        return pair(result, unit.view(result.shape))
    if name in ("log", "log2"):
        return operator(first.real) + first.imag * (math.log(2) if name == "log" else 1)
    if name in ("exp", "exp2"):
        bits = plain(first) / (math.log(2) if name == "exp" else 1)
        whole = bits.floor().nan_to_num(0, 0, 0).masked_fill(bits.abs() < _SAFE, 0)
        return pair(torch.where(whole == 0, operator(plain(first)), (bits - whole).exp2()), whole)
    if only_allocates(operator):
        return operator(first.real, *arguments[1:], **options)
    if name == "reciprocal":
        return pair(1 / first.real, -first.imag)
    if name == "frexp":
        return first.real.clone(), first.imag.int()
    if name in ("mm", "bmm"):
        return _matrix_product(first, pair(arguments[1]))
    if name == "index_add":
        _, axis, index, source = arguments
        places = index.view([-1 if n == axis % source.ndim else 1 for n in range(source.ndim)]).expand(source.shape)
        unit = _sizes(first).scatter_reduce(axis, places, _sizes(pair(source)), "amax")
        terms = plain(pair(source), unit.index_select(axis, index))
        return pair(operator(plain(first, unit), axis, index, terms, **options), unit)
    return _in_float64(operator, arguments, options)


def _in_float64(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def held(number: Tensor) -> Tensor:
        if not fits(number):
            raise refusal(operator, "on numbers beyond float64's range")
        return plain(number)

    return operator(*map_tensors(held, arguments), **map_tensors(held, options))


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """On one scale for each row and column if no term can then underflow, and otherwise term by term."""
    units = _sizes(left).amax(-1, keepdim=True), _sizes(right).amax(-2, keepdim=True)
    gaps = [
        (unit - side.imag).masked_fill(side.real == 0, 0).max() for side, unit in zip((left, right), units, strict=True)
    ]
    if sum(gaps) < _SAFE:
        return pair(plain(left, units[0]) @ plain(right, units[1]), units[0] + units[1])
    aten, results = torch.ops.aten, []
    for rows in left.split(block_rows(right.numel(), left.device, MEDIUM), -2):
        terms = _on_pairs(aten.mul.Tensor, (rows[..., None], right[..., None, :, :]), {})
        results.append(_on_pairs(aten.sum.dim_IntList, (terms, [-2]), {}))
    return torch.cat(results, -2)
