"""Any torch code in any format: every operation is computed in float64, and its result is rounded, or it is refused.

A scheme is told that its dtype is float32. Each such tensor is an `Emulated` one, which holds its numbers in float64,
or as the pairs of `wide.py`. So the scheme's own float64 tensors, such as what `read` returns, are left alone.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial, reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pcnum.arithmetic import operators, wide
from pcnum.arithmetic.accumulator import Accumulator
from pcnum.arithmetic.formats import Float, Format, outside_blocks
from pcnum.arithmetic.operators import only_moves, operator_name, refusal, tensors_in, widened, written_by
from pcnum.arithmetic.precision import DTYPES, Dtype, Limits, Precision, as_format, limits_of

CARRIER = torch.float32
aten = torch.ops.aten
Item = TypeVar("Item")
_EXACT = frozenset("abs amax amin frexp max maximum min minimum sort topk".split())  # their results need no rounding
_FILLING = frozenset(  # or managing a tensor's memory
    "_pin_memory cauchy exponential fill geometric is_pinned log_normal random record_stream resize resize_as set "
    "uniform zero".split()
)
# These draw with parameters that are tensors. Other operators that may draw, such as fused attention, are refused.
_DRAWING = frozenset(
    "_sample_dirichlet _standard_gamma bernoulli binomial multinomial native_dropout normal poisson "
    "rrelu_with_noise".split()
)
_FUSING = (
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
)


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
        if getattr(format, "overflow", None) == "infinity" or numbers.sum().isfinite():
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


class Block(FormatMode):
    """For a user's code. Its tensors keep their dtypes, and an operator's inputs are rounded too."""

    is_open = True  # False while a block inside this one is in force

    def apply(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not self.is_open or _computes_nothing(operator, arguments, options):
            return operator(*arguments, **options)
        tensors, written = tensors_in((arguments, options)), _changed_by(operator, arguments, options)
        if not all(map(operators.is_plain, tensors)):
            raise refusal(operator, "on complex, sparse, nested, quantized or subclassed tensors")
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        if draws and operator_name(operator) not in _DRAWING:
            raise refusal(operator, "in a format, since it may draw random numbers while it computes")

        # Both runs are on copies, so a refusal changes nothing. A tensor that is given twice is rounded once.
        copies = {id(tensor): tensor for tensor in tensors}
        copies |= {id(tensor): operators.widen(tensor).clone() for tensor in written}
        copies |= {
            key: self.round(tensor.double()) for key, tensor in _floats_read(operator, arguments, options).items()
        }

        # torch's own run settles the results' dtypes and strides, and raises torch's own errors.
        own = {id(tensor): torch.empty_like(tensor).copy_(copies[id(tensor)]) for tensor in tensors}
        own_arguments, own_options = tree_map_only(Tensor, lambda tensor: own[id(tensor)], (arguments, options))
        results = operator(*own_arguments, **own_options)
        outputs = _distinct([results, [own[id(tensor)] for tensor in written]])
        for output in outputs:
            self._check_holds(operator, output)
        if draws or not any(tensor.is_floating_point() for tensor in tensors + outputs):
            exact = list(map(operators.widen, outputs))  # in float64 it would draw other numbers
        else:
            found = self._in_float64(operator, *widened((arguments, options), lambda tensor: copies[id(tensor)]))
            exact = _distinct([found, [copies[id(tensor)] for tensor in written]])
            results = results if outputs else found  # a Python number, as from `item`

        # nan_to_num puts in float64's largest number, which rounds towards zero to the format's.
        how = "zero" if operator_name(operator) == "nan_to_num" else ""
        targets = {id(own[id(tensor)]): tensor for tensor in written}
        for output, numbers in zip(outputs, exact, strict=True):
            target = targets.get(id(output), output)
            if target.shape != numbers.shape:  # torch resizes an `out`
                target.resize_(numbers.shape)
                if output.shape == numbers.shape:
                    target.as_strided_(output.shape, output.stride())
            target.copy_(self.round(numbers, how=how) if numbers.is_floating_point() else numbers)
        return tree_map_only(Tensor, lambda output: targets.get(id(output), output), results)

    def _check_holds(self, operator: Any, output: Tensor) -> None:
        if not operators.is_plain(output):
            raise refusal(operator, "in a format, since its result is complex, sparse, nested or quantized")
        if output.is_floating_point() and not (output.dtype in DTYPES and self.precision.fits(output.dtype)):
            raise refusal(
                operator,
                f"here: {output.dtype} cannot hold the numbers of {self.format}; run the code on float64 tensors",
            )

    def _in_float64(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not any(tensor.is_floating_point() for tensor in tensors_in(arguments)):
            arguments = tree_map_only(Tensor, Tensor.double, arguments)  # or torch would divide integers in float32
        try:
            return self.compute(operator, arguments, options)
        except RuntimeError as error:
            raise refusal(operator, "in a format, since it does not run in float64") from error


def _computes_nothing(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether it only moves, casts or makes numbers, which are then rounded where they are used."""
    if operator_name(operator) == "_to_copy":  # a whole number would never be rounded
        return (options.get("dtype") or arguments[0].dtype).is_floating_point or not arguments[0].is_floating_point()
    if operator_name(operator) in _FILLING or operator in (aten.normal_.default, aten.bernoulli_.float):
        return True
    if all(tensor.is_meta for tensor in tensors_in(arguments)):  # or has none; autograd finds shapes on meta tensors
        return True
    return operators.only_allocates(operator) or only_moves(operator, arguments)


def _floats_read(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[int, Tensor]:
    """By id. What is left in an empty `out`, or in RReLU's `noise`, must not decide the next stochastic draws."""
    unread = [*operators.outputs_among(operator), *(["noise"] if operator._schema.is_mutable else [])]
    read = [value for name, value in operators.by_name(operator, arguments, options).items() if name not in unread]
    return {id(tensor): tensor for tensor in tensors_in(read) if tensor.is_floating_point()}


def _distinct(given: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(given)}.values())


def _changed_by(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
    """Batch norm changes its running statistics too, although its schema does not say so."""
    written, given = written_by(operator, arguments, options), operators.by_name(operator, arguments, options)
    if operator_name(operator) in ("native_batch_norm", "batch_norm_update_stats") and given.get("training", True):
        written += tensors_in([given["running_mean"], given["running_var"]])
    return written


class Emulation(FormatMode):
    """For a scheme, in which only float32 stands for the format, and is held as `Emulated` tensors.

    `stream` tells the draws of stochastic rounding from those of other parts of the same computation.
    """

    def __init__(self, precision: Precision, format: Format | None, stream: tuple[int, ...] = ()) -> None:
        super().__init__(precision, format, cache(lambda seed: _generator(seed, *stream)))

    def apply(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, given, moves = operator_name(operator), options.get("dtype"), only_moves(operator, arguments)
        tensors = [tensor for tensor in tensors_in((arguments, options)) if tensor.is_floating_point()]
        ours = [tensor for tensor in tensors if isinstance(tensor, Emulated)]
        dtype: Any = given or (_result_dtype(tensors) if tensors else None)
        if not ours and not (given == CARRIER or (self.is_wide and name in ("exp", "exp2") and tensors)):
            return operator(*arguments, **options)
        if operator is aten.view.dtype:
            raise ValueError("an emulated number has no bits to view; take it apart with torch.frexp")
        limits = limits_of(self.precision) if self.format or not ours else ours[0].limits
        targets = written_by(operator, arguments, options)

        def read(tensor: Tensor) -> Tensor:
            """A float32 tensor that the scheme made without naming the dtype is rounded where it meets a value."""
            is_stray = ours and dtype == tensor.dtype == CARRIER and not isinstance(tensor, Emulated)
            return self.round(self._numbers(tensor)) if is_stray else self._numbers(tensor)

        numbers, others = widened((arguments, options), read)
        if moves and all(isinstance(target, Emulated) for target in targets):
            moved = operator(*numbers, **{key: value for key, value in others.items() if key != "dtype"})
            if not targets:
                # torch requires a view to be an inference tensor just if its base is one.
                with torch.inference_mode(ours[0].is_inference()) if operator.is_view else nullcontext():
                    return tree_map_only(Tensor, lambda part: Emulated(part, dtype, ours[0].limits), moved)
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

        results = tree_map_only(Tensor, hold, results)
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


def _generator(seed: int, *stream: int) -> torch.Generator:
    mixed = np.random.SeedSequence([seed, *stream]).generate_state(1, np.uint64)[0]
    return torch.Generator("cpu").manual_seed(int(mixed))


# One for each seed, as long as the process lives: a loop may make its format anew for every block.
_lasting_generator = cache(_generator)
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


class _Entry:
    """What `rounding` returns. Unlike a generator's context, it can be entered again and again."""

    def __init__(self, make: Callable[[], Block]) -> None:
        self.make = make
        self.stacks: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(outside_blocks())
            # Fused attention and recurrent layers are single operators, and torch takes some only without gradients.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            for is_on, switch in _FUSING:
                stack.callback(switch, is_on())
                switch(False)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.make())
            self.stacks.append(stack.pop_all())

    def __exit__(self, *error: Any) -> None:
        self.stacks.pop().close()


def rounding(
    format: Format | Precision | torch.dtype | str, *, generator: torch.Generator | None = None
) -> AbstractContextManager[Any]:
    """Run any torch code in another format: inside this context, every operation's inputs and results are rounded.

    Tensors keep their dtypes, which must be able to hold the format; float64 always can. An operator of torch, such as
    a softmax, is computed in float64 and rounded once. Casts, copies and random draws are rounded where they are used.
    An operator that cannot be rounded so, such as one on complex numbers, raises a ValueError that names it.

    Args:
        format: A format, or a `Precision` of one format and an accumulator.
        generator: A CPU generator for stochastic rounding to draw from. By default, all blocks with the same seed draw
            from one that starts with the process, so that a program repeats, and none of its blocks repeats another.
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
    if generator is not None and not (isinstance(generator, torch.Generator) and generator.device.type == "cpu"):
        raise ValueError(f"generator must be a torch.Generator on the CPU, not {generator!r}")
    return _Entry(lambda: Block(precision, precision.values, lambda seed: generator or _lasting_generator(seed)))
