"""Any torch code in any format: every operation is computed in float64, and its result is rounded.

A scheme is told that its dtype is float32. Each such tensor is an `Emulated` one, which holds its numbers in float64,
or as the pairs of `wide.py`. So the scheme's own float64 tensors, such as what `read` returns, are left alone.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pcnum.arithmetic import wide
from pcnum.arithmetic.formats import Float, Format
from pcnum.arithmetic.precision import Dtype, Limits, Precision, as_format, limits_of

CARRIER = torch.float32
aten = torch.ops.aten
Item = TypeVar("Item")
MOVING = frozenset(
    "_unsafe_view cat clone constant_pad_nd copy diag_embed flip gather index index_select masked_fill masked_select "
    "repeat roll select_backward slice_backward stack where tril triu".split()
)
"""Operators that only move numbers. So do views, and `index_put` unless it accumulates."""
_EXACT = frozenset("abs amax amin frexp max maximum min minimum sort topk".split())  # their results need no rounding


def operator_name(operator: Any) -> str:
    """The same for an operator and for its twin that works in place."""
    return operator.overloadpacket.__name__.removesuffix("_")


def only_moves(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if operator_name(operator) == "index_put":
        return not any(arguments[3:4])
    return operator.is_view or operator_name(operator) in MOVING or torch.Tag.inplace_view in operator.tags


def map_tensors(function: Callable[[Tensor], Any], given: Any) -> Any:
    """Over an operator's arguments or results."""
    if isinstance(given, Tensor):
        return function(given)
    if isinstance(given, list | tuple):
        return type(given)([map_tensors(function, item) for item in given])
    if isinstance(given, dict):
        return {name: map_tensors(function, item) for name, item in given.items()}
    return given


def tensors_in(given: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, given)
    return found


class Emulated(Tensor):
    """A tensor whose `numbers` are wider than its dtype says. Its `limits` are those of the format that made it."""

    numbers: Tensor
    limits: Limits
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, numbers: Tensor, dtype: torch.dtype, limits: Limits) -> "Emulated":  # noqa: ANN001
        layout: dict[str, Any] = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, numbers.shape, dtype=dtype, device=numbers.device, **layout)
        tensor.numbers, tensor.limits = numbers, limits
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Emulated({self.numbers})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside any `Emulation`, as when a value is read, nothing is rounded."""
        is_wide = any(isinstance(t, Emulated) and t.numbers.is_complex() for t in tensors_in((args, kwargs)))
        return _UNROUNDED[is_wide].apply(operator, args, kwargs or {})


class Rounding(TorchDispatchMode):
    """Computes each operator in float64, and rounds its floating results to `format`, or leaves them if that is None.

    `stream` tells the draws of stochastic rounding from those of other parts of the same computation.
    """

    def __init__(self, precision: Precision, format: Format | None, stream: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.precision, self.format, self.stream = precision, format, stream
        self.generators: dict[int, torch.Generator] = {}
        self.is_wide = precision.is_wide

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(operator, args, kwargs or {})

    def apply(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """For a user's code. Its tensors keep their dtypes, and an operator's inputs are rounded too."""
        tensors = [tensor for tensor in tensors_in((arguments, options)) if tensor.is_floating_point()]
        if only_moves(operator, arguments) or not tensors or operator_name(operator) == "_to_copy":
            return operator(*arguments, **options)
        if torch.Tag.nondeterministic_seeded in operator.tags:  # in float64 it would draw other numbers
            return operator(*arguments, **options)
        dtype = options.get("dtype") or _result_dtype(tensors)
        if dtype.is_floating_point and not self.precision.fits(dtype):
            raise ValueError(f"{dtype} cannot hold the numbers of {self.format}; run the code on float64 tensors")
        widened = map_tensors(lambda t: self.round(t.double()) if t.is_floating_point() else t, (arguments, options))
        results = self.compute(operator, *widened)
        for given, changed in zip(
            written_by(operator, arguments, options), written_by(operator, *widened), strict=True
        ):
            if given.shape != changed.shape:
                given.resize_(changed.shape)
            given.copy_(self.round(changed) if changed.is_floating_point() else changed)
        originals = {id(new): old for old, new in zip(*map(tensors_in, ((arguments, options), widened)), strict=True)}

        def hold(result: Tensor) -> Tensor:
            if id(result) in originals:
                return originals[id(result)]
            return self.round(result).to(dtype) if result.is_floating_point() else result

        return map_tensors(hold, results)

    def round(self, numbers: Tensor, format: Format | None = None) -> Tensor:
        """An infinity that an operation itself gives stays, so that the logarithm of 0 is -inf in every format."""
        format = format or self.format
        if format is None:
            return numbers
        if format.rounding == "stochastic" and format.seed not in self.generators:
            seed = int(np.random.SeedSequence([format.seed, *self.stream]).generate_state(1, np.uint64)[0])
            self.generators[format.seed] = torch.Generator("cpu").manual_seed(seed)
        numbers = wide.pair(numbers) if self.is_wide else numbers
        rounded = format.rounded(numbers, self.generators.get(format.seed))
        if getattr(format, "overflow", None) == "infinity" or numbers.sum().isfinite():
            return rounded
        return torch.where(numbers.isinf(), numbers, rounded)

    def compute(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """On float64 tensors or pairs. Only the terms of a sum are rounded here, if the accumulator is a format."""
        if getattr(options.get("dtype"), "is_floating_point", False):
            options = options | {"dtype": torch.float64}
        if self.format and self.precision.accumulator and arguments and arguments[0].numel():
            name = operator.overloadpacket.__name__
            if name in ("mm", "bmm", "mv", "dot"):
                return self._matrix_product(*arguments)
            if name in ("addmm", "baddbmm", "addmv"):
                start, products = arguments[0] * options.get("beta", 1), self._matrix_product(*arguments[1:])
                return start + products * options.get("alpha", 1)
            if name == "sum":
                return self._sum(*arguments)
        return self._exactly(operator, arguments, options)

    def _exactly(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return wide.compute(operator, arguments, options) if self.is_wide else operator(*arguments, **options)

    def _matrix_product(self, left: Tensor, right: Tensor) -> Tensor:
        def term(k: int) -> Tensor:
            factors = (left[..., k], right[k]) if right.ndim == 1 else (left[..., k, None], right[..., None, k, :])
            return self._exactly(aten.mul.Tensor, factors, {})

        return self._accumulate(term, range(left.shape[-1]))

    def _sum(self, terms: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
        axes = sorted(axis % terms.ndim for axis in axes or range(terms.ndim))
        flat = terms.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
        total = self._accumulate(flat.__getitem__, range(len(flat)))
        return total.view([1 if axis in axes else size for axis, size in enumerate(terms.shape)]) if keepdim else total

    def _accumulate(self, term: Callable[[int], Tensor], places: range) -> Tensor:
        def add(total: Tensor, other: Tensor) -> Tensor:
            return self.round(self._exactly(aten.add.Tensor, (total, other), {}), self.precision.accumulator)

        if self.precision.order == "sequential" or len(places) == 1:
            return reduce(add, map(term, places[1:]), self.round(term(places[0]), self.precision.accumulator))
        half = (len(places) + 1) // 2
        return add(self._accumulate(term, places[:half]), self._accumulate(term, places[half:]))


class Emulation(Rounding):
    """The same for a scheme, in which only float32 stands for the format, and is held as `Emulated` tensors."""

    def apply(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, given = operator_name(operator), options.get("dtype")
        tensors = [tensor for tensor in tensors_in((arguments, options)) if tensor.is_floating_point()]
        ours = [tensor for tensor in tensors if isinstance(tensor, Emulated)]
        dtype: Any = given or (_result_dtype(tensors) if tensors else None)
        if not ours and not (given == CARRIER or (self.is_wide and name in ("exp", "exp2"))):
            return operator(*arguments, **options)
        if operator is aten.view.dtype:
            raise ValueError("an emulated number has no bits to view; take it apart with torch.frexp")
        limits = limits_of(self.precision) if self.format or not ours else ours[0].limits
        numbers, others = map_tensors(self._numbers, (arguments, options))
        target = arguments[0] if operator._schema.is_mutable else None
        if only_moves(operator, arguments) and (target is None or isinstance(target, Emulated)):
            moved = operator(*numbers, **{key: value for key, value in others.items() if key != "dtype"})
            return target if target is not None else map_tensors(lambda t: Emulated(t, dtype, ours[0].limits), moved)
        if name == "_to_copy" and dtype.is_floating_point:
            results = numbers[0].to(others["device"], copy=True) if others.get("device") else numbers[0].clone()
            name = "abs" if ours and ours[0].dtype == dtype else name
        elif target is None or name == "copy":
            results = numbers[1] if name == "copy" else self.compute(operator, numbers, others)
        else:
            twin = getattr(getattr(aten, name), operator._overloadname)
            results = self.compute(twin, numbers, {key: value for key, value in others.items() if key != "out"})

        def hold(result: Tensor) -> Tensor:
            if not (result.is_floating_point() or result.is_complex()):
                return result
            if dtype != CARRIER and wide.fits(result):
                return wide.plain(result).to(dtype)
            result = result if dtype != CARRIER or name in _EXACT else self.round(result)
            return Emulated(wide.pair(result) if self.is_wide else result, dtype, limits)

        if target is None:
            return map_tensors(hold, results)
        held = self._numbers(hold(results))
        (target.numbers if isinstance(target, Emulated) else target).copy_(
            held if isinstance(target, Emulated) else wide.plain(held)
        )
        return target

    def _numbers(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Emulated):
            return tensor.numbers
        if not tensor.is_floating_point():
            return tensor
        return wide.pair(tensor) if self.is_wide else tensor.double()


def _result_dtype(tensors: list[Tensor]) -> torch.dtype:
    """By torch's rule, in which a tensor without axes counts only among its like."""
    return reduce(torch.promote_types, [t.dtype for t in tensors if t.ndim] or [t.dtype for t in tensors])


def written_by(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator changes in place."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), arguments, strict=False)) | options
    names = [
        argument.name for argument in operator._schema.arguments if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in([given.get(name) for name in names])


_UNROUNDED = [Emulation(Precision(Float(exponent, 52)), None) for exponent in (11, 30)]


def carrier(dtype: Dtype) -> torch.dtype:
    """The dtype that a scheme is given."""
    return CARRIER if isinstance(dtype, Precision) else dtype


def in_format(dtype: Dtype, layer: int, *, weights: bool = False, salt: int = 0) -> AbstractContextManager[Any]:
    """The context in which a scheme computes a layer's values, or stores its `weights`. A dtype of torch needs none."""
    if not isinstance(dtype, Precision):
        return nullcontext()
    own = dtype.of_layer(layer)
    emulation = Emulation(own, own.weights if weights else own.values, (layer, weights, salt))
    emulation.is_wide = dtype.is_wide
    return emulation


def unrounded(dtype: Precision) -> Emulation:
    """The context of a backward pass, which is exact at the rounded values of the forward one."""
    return Emulation(dtype, None)


def layer_by_layer(dtype: Dtype, values: Iterator[Item], salt: int = 0) -> Iterator[Item]:
    """A walk's values, each computed in its layer's format."""
    number = 0
    while True:
        with in_format(dtype, number, salt=salt):
            value = next(values, None)
        if value is None:
            return
        yield value
        number += 1


def rounding(format: Format | Precision | torch.dtype | str) -> AbstractContextManager[Any]:
    """Run any torch code in another format: inside this context, every operation's inputs and results are rounded.

    Tensors keep their dtypes, which must be able to hold the format; float64 always can. An operator of torch, such as
    a softmax, is computed in float64 and rounded once. Casts, copies and random draws are rounded where they are used.

    Args:
        format: A format, or a `Precision` of one format and an accumulator.
    Returns:
        A context manager.
    Example:
        >>> with pcnum.rounding(pcnum.E5M2):
        ...     total = torch.tensor([1.0]) + 0.1
        >>> total.item()
        1.0
    """
    given = as_format(format)
    precision = given if isinstance(given, Precision) else Precision(given)
    for part in precision.formats(accumulators=True):
        part.refuse_if_wide("rounding")
    if precision.layers or precision.weights != precision.values or precision.keep_mass:
        raise ValueError("`rounding` cannot tell your code's weights or layers, so give one format and an accumulator")
    return Rounding(precision, precision.values)
