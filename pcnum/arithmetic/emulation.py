"""A scheme in any format: every operation is computed in float64, and its result is rounded, or it is refused.

A scheme is told that its dtype is float32. Each such tensor is an `Emulated` one, which holds its numbers in float64,
or as the pairs of `wide.py`. So the scheme's own float64 tensors, such as what `read` returns, are left alone.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial, reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from pcnum.arithmetic import operators, wide
from pcnum.arithmetic.accumulator import Accumulator
from pcnum.arithmetic.formats import Float, Format
from pcnum.arithmetic.operators import map_tensors, only_moves, operator_name, refusal, tensors_in, widened, written_by
from pcnum.arithmetic.plain import PlainEvaluator, leaf_values, read_root
from pcnum.arithmetic.precision import Dtype, Limits, Precision, limits_of
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.walk import Value, apply_layer, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves.categorical import look_up
from pcnum.circuit.limits import require_memory

# A scheme may branch on its dtype, and widens to float64 when it reads. So the dtype that stands for a format must be
# one that it treats as ordinary, and must not be float64.
CARRIER = torch.float32
aten = torch.ops.aten
Item = TypeVar("Item")
_EXACT = frozenset("abs amax amin frexp max maximum min minimum sort topk".split())  # their results need no rounding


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
        if operators.is_composite(operator):
            return operators.take_apart(operator, args, kwargs or {})
        is_wide = any(isinstance(t, Emulated) and t.numbers.is_complex() for t in tensors_in((args, kwargs)))
        return _UNROUNDED[is_wide].apply(operator, args, kwargs or {})


class FormatMode(TorchDispatchMode):
    """Computes each operator in float64, and rounds its floating results to `format`, or leaves them if that is None.

    `generator` gives the source of stochastic rounding's draws for a format's seed.
    """

    supports_higher_order_operators = True  # so that they come here to be refused

    def __init__(
        self, precision: Precision, format: Format | None, generator: Callable[[int], torch.Generator]
    ) -> None:
        super().__init__()
        self.precision, self.format, self.generator = precision, format, generator
        self.is_wide = precision.is_wide

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(operator, torch._ops.HigherOrderOperator):
            raise ValueError(f"torch's {operator.name()} is not emulated in a format; write its control flow in Python")
        if operators.is_composite(operator):
            with self:
                return operators.take_apart(operator, args, kwargs or {})
        return self.apply(operator, args, kwargs or {})

    def apply(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def round(self, numbers: Tensor, format: Format | None = None, how: str = "") -> Tensor:
        """An infinity that an operation itself gives stays, so that the logarithm of 0 is -inf in every format."""
        format = format or self.format
        if format is None:
            return numbers
        numbers = wide.pair(numbers) if self.is_wide else numbers
        rounded = format.rounded(numbers, self.generator(format.seed) if format.rounding == "stochastic" else None, how)
        if getattr(format, "overflow", None) == "infinity" or numbers.sum().isfinite():  # the quickest test for none
            return rounded
        return torch.where(numbers.isinf(), numbers, rounded)

    def compute(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """On float64 tensors or pairs. Only the totals of a sum are rounded here, if the accumulator is a format."""
        if operator_name(operator) == "nextafter":
            raise refusal(operator, "in a format, since it would give the next number of float64")
        if operator_name(operator) in ("_cdist_backward", "_pdist_backward") and arguments[-2] == math.inf:
            raise refusal(operator, "for p=inf, since it looks for a rounded distance among exact differences")
        if self.format and self.precision.accumulator:
            round_total = partial(self.round, format=self.precision.accumulator)
            return Accumulator(round_total, self.precision.order, self.is_wide).compute(operator, arguments, options)
        return wide.exactly(operator, arguments, options, is_wide=self.is_wide)


class Emulation(FormatMode):
    """For a scheme, in which only float32 stands for the format, and is held as `Emulated` tensors.

    `stream` tells the draws of stochastic rounding from those of other parts of the same computation.
    """

    def __init__(self, precision: Precision, format: Format | None, stream: tuple[int, ...] = ()) -> None:
        super().__init__(precision, format, cache(lambda seed: seeded_generator(seed, *stream)))
        self.limits = limits_of(precision)

    def apply(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, given = operator_name(operator), options.get("dtype")
        tensors = [tensor for tensor in tensors_in((arguments, options)) if tensor.is_floating_point()]
        ours = [tensor for tensor in tensors if isinstance(tensor, Emulated)]
        dtype: Any = given or (_result_dtype(tensors) if tensors else None)
        # Numbers enter the format by a cast to the carrier. In a wide one, so does an exponential, which may leave
        # float64's range before it is cast.
        if not ours and not (given == CARRIER or (self.is_wide and name in ("exp", "exp2") and tensors)):
            return operator(*arguments, **options)
        if operator is aten.view.dtype:
            raise ValueError("an emulated number has no bits to view; take it apart with torch.frexp")
        limits = self.limits if self.format or not ours else ours[0].limits
        targets = written_by(operator, arguments, options)

        def read(tensor: Tensor) -> Tensor:
            """A float32 tensor that the scheme made without naming the dtype is rounded where it meets a value."""
            is_stray = ours and dtype == tensor.dtype == CARRIER and not isinstance(tensor, Emulated)
            return self.round(self._numbers(tensor)) if is_stray else self._numbers(tensor)

        numbers, others = widened((arguments, options), read)
        if only_moves(operator, arguments) and all(isinstance(target, Emulated) for target in targets):
            moved = operator(*numbers, **{key: value for key, value in others.items() if key != "dtype"})
            if not targets:
                # torch requires a view to be an inference tensor just if its base is one.
                with torch.inference_mode(ours[0].is_inference()) if operator.is_view else nullcontext():
                    return map_tensors(lambda part: Emulated(part, dtype, ours[0].limits), moved)
            if targets[0].shape != moved.shape or targets[0].stride() != moved.stride():  # as after squeeze_
                with no_dispatch():
                    targets[0].as_strided_(moved.shape, moved.stride(), moved.storage_offset())
            return targets[0]
        is_exact = name in _EXACT
        if name == "_to_copy" and dtype.is_floating_point:
            results = numbers[0].to(others["device"], copy=True) if others.get("device") else numbers[0].clone()
            # A copy stays as it is, even if it holds weights or another layer's values, whose format is another.
            is_exact = bool(ours) and ours[0].dtype == dtype
        elif name == "copy":
            results = numbers[1]
        else:
            twin, others = operators.functional(operator, others) if targets else (operator, others)
            results = self.compute(twin, numbers, others)

        def hold(result: Tensor) -> Tensor:
            if not (result.is_floating_point() or result.is_complex()):
                return result
            if dtype != CARRIER and wide.fits(result):
                return wide.plain(result).to(dtype)
            result = result if dtype != CARRIER or is_exact else self.round(result)
            return Emulated(wide.pair(result) if self.is_wide else result, dtype, limits)

        results = map_tensors(hold, results)
        if not targets:
            return results
        for target, held in zip(targets, map(self._numbers, tensors_in(results)), strict=True):
            if name != "copy" and target.shape != held.shape:
                raise refusal(operator, f"where it writes a result of {list(held.shape)} into {list(target.shape)}")
            if isinstance(target, Emulated):
                target.numbers.copy_(held)
            else:
                target.copy_(wide.plain(held))
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _numbers(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Emulated):
            return tensor.numbers
        if not tensor.is_floating_point():
            return tensor
        return wide.pair(tensor) if self.is_wide else tensor.double()


def _result_dtype(tensors: list[Tensor]) -> torch.dtype:
    """By torch's rule, in which a tensor without axes counts only among its like."""
    return reduce(torch.promote_types, [t.dtype for t in tensors if t.ndim] or [t.dtype for t in tensors])


def seeded_generator(seed: int, *stream: int) -> torch.Generator:
    """On the CPU, so that a seed gives the same draws on every device."""
    mixed = np.random.SeedSequence([seed, *stream]).generate_state(1, np.uint64)[0]
    return torch.Generator("cpu").manual_seed(int(mixed))


# For plain numbers and for pairs. Their formats round nothing, and only say whether numbers are wide.
_UNROUNDED = [Emulation(Precision(Float(exponent, 52)), None) for exponent in (11, 30)]


def carrier(dtype: Dtype) -> torch.dtype:
    """The dtype that a scheme is given."""
    return CARRIER if isinstance(dtype, Precision) else dtype


def in_format(dtype: Dtype, layer: int, *, weights: bool = False, salt: int = 0) -> AbstractContextManager[Any]:
    """The context in which a scheme computes a layer's values, or stores its `weights`. A dtype of torch needs none.

    Each `salt` gives stochastic rounding other draws.
    """
    if not isinstance(dtype, Precision):
        return nullcontext()
    own = dtype.of_layer(layer)
    emulation = Emulation(own, own.weights if weights else own.values, (layer, weights, salt))
    emulation.is_wide = dtype.is_wide
    return emulation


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


class EmulatedEvaluator(PlainEvaluator):
    """An `Evaluator` for a `Precision`. `tables` are the circuit's float64 weights, if the caller has them already.

    Stochastic draws depend on the seed, the block of inputs and training's `step` alone. So a gradient sees the draws
    that its value saw, and a run repeats. With the same draws in every step, a weight's error would never average out.
    """

    path = "emulated"

    def __init__(
        self,
        circuit: Circuit,
        scheme: Scheme,
        precision: Precision,
        tables: list[Tensor] | None = None,
        *,
        step: int = 0,
    ) -> None:
        super().__init__(circuit, scheme, CARRIER)
        check_precision(precision, circuit, scheme)
        self.precision, self.tables, self.step = precision, tables, step
        self.block = max(1, self.block // 4)  # numbers are float64 or pairs, and rounding them takes further copies

    @cached_property
    def stored(self) -> list[Any]:
        size = 32 * sum(self.sizes) + 48 * max(self.sizes)
        require_memory(size, "evaluating this circuit in an emulated format", self.circuit.device)
        with torch.no_grad():
            if self.tables is None:
                self.circuit.check_parameters()
            return self._store(self.tables or [table.weights() for table in self.circuit.tables])

    def _store(self, tables: Sequence[Tensor]) -> list[Any]:
        """The leaves stay in float64, since a few inputs use little of them."""
        leaves = prepared(tables[0], self.precision, 0) if self.circuit.leaves.tabulated else tables[0]
        layers = enumerate(tables[1:], start=1)
        return [leaves, *(stored(self.scheme, table, self.precision, number, self.step) for number, table in layers)]

    def _walk(self, weights: Sequence[Any], codes: Tensor) -> Iterator[Value]:
        salt = zlib.crc32(codes.detach().cpu().contiguous().numpy().data, self.step)
        leaves = emulated_leaves(self.circuit, self.scheme, self.precision, weights[0], codes, salt)
        return layer_by_layer(self.precision, walk(self.circuit, self.scheme, leaves, weights[1:]), salt)

    def values(self, codes: Tensor) -> Iterator[Value]:
        return self._walk(self.stored, codes)

    def layer(self, number: int, earlier: Sequence[Value]) -> Value:
        weights = self.stored[number]
        with in_format(self.precision, number):
            return apply_layer(self.scheme, self.circuit.layer(number), weights, earlier)

    def traced_root(self, weights: Sequence[Tensor], codes: Tensor) -> Tensor:
        return read_root(self.scheme, self._walk(self._store(weights), codes))

    def backward(self, root: Tensor, upstream: Tensor, inputs: Iterable[Tensor]) -> None:
        with Emulation(self.precision, None):  # exact, at the rounded values of the forward pass
            super().backward(root, upstream, inputs)

    def flows(self, blocks: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """The gradient in a weight of 0 can be beyond float64's range, but its flow is not."""
        return [wide.plain(flow.numbers) if isinstance(flow, Emulated) else flow for flow in super().flows(blocks)]


def check_precision(dtype: Dtype, circuit: Circuit, scheme: Scheme) -> None:
    if not isinstance(dtype, Precision):
        return
    layers = dict(dtype.layers)
    if max(layers, default=0) > len(circuit.inner):
        raise ValueError(f"the precision names layer {max(layers)}, and this circuit's are 0 to {len(circuit.inner)}")
    if type(scheme).store is not Scheme.store and any(part.keep_mass for part in (dtype, *layers.values())):
        raise ValueError(
            f"keep_mass needs a scheme that stores weights as they are, such as PowerOfTwo, not {scheme.name}"
        )


def emulated_leaves(circuit: Circuit, scheme: Scheme, dtype: Dtype, weights: Tensor, codes: Tensor, salt: int) -> Value:
    """`leaf_values` in any format. A table's probabilities are weights, and a computed leaf is a value."""
    if not circuit.leaves.tabulated:
        with in_format(dtype, 0, salt=salt):
            return leaf_values(circuit, scheme, carrier(dtype), weights, codes)
    picked = look_up(weights, codes.to(circuit.device), scheme.marginal(circuit.leaves, weights))
    with in_format(dtype, 0, weights=True, salt=salt):
        kept = scheme.store(picked, carrier(dtype))
    with in_format(dtype, 0, salt=salt):
        return scheme.leaf(kept)


def stored(scheme: Scheme, weights: Tensor, dtype: Dtype, layer: int, salt: int = 0) -> Value:
    """A layer's float64 weights as the scheme keeps them, in any format."""
    weights = prepared(weights, dtype, layer)
    with in_format(dtype, layer, weights=True, salt=salt):
        return scheme.store(weights, carrier(dtype))


def prepared(weights: Tensor, dtype: Dtype, layer: int) -> Tensor:
    """The weights, rounded already if the layer's precision keeps their mass. A gradient passes through unchanged."""
    if not isinstance(dtype, Precision) or not dtype.of_layer(layer).keep_mass:
        return weights
    return keeping_mass(weights.detach(), dtype.of_layer(layer).weights) + (weights - weights.detach())


def keeping_mass(weights: Tensor, format: Format) -> Tensor:
    """From a row's largest weight down, each goes to the neighbour that leaves the sum so far nearer the truth."""
    ordered, places = weights.movedim(1, 0).contiguous().sort(0, descending=True)
    numbers = wide.pair(ordered) if format.is_wide else ordered
    below, above = (wide.plain(format.rounded(numbers, how=how)) for how in ("zero", "away"))
    owed = torch.zeros_like(ordered[0])
    for exact, low, high in zip(ordered, below, above, strict=True):
        owed += exact
        low.copy_(torch.where(2 * owed > low + high, high, low))
        owed -= low
    return torch.empty_like(below).scatter_(0, places, below).movedim(0, 1).contiguous()
