"""A user's own torch code in any format: each operator is computed in float64 and rounded, or it is refused."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pcnum.arithmetic import operators
from pcnum.arithmetic.emulation import FormatMode, aten, seeded_generator
from pcnum.arithmetic.formats import Format, outside_blocks
from pcnum.arithmetic.operators import map_tensors, only_moves, operator_name, refusal, tensors_in, widened, written_by
from pcnum.arithmetic.precision import DTYPES, Precision, as_format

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


class RoundedCode(FormatMode):
    """For a user's code. Its tensors keep their dtypes, and an operator's inputs are rounded too."""

    is_open = True  # False while a block inside this one is in force

    @cached_property
    def holders(self) -> list[torch.dtype]:
        return [dtype for dtype in DTYPES if self.precision.fits(dtype)]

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
        own_arguments, own_options = map_tensors(lambda tensor: own[id(tensor)], (arguments, options))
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
        return map_tensors(lambda output: targets.get(id(output), output), results)

    def _check_holds(self, operator: Any, output: Tensor) -> None:
        if not operators.is_plain(output):
            raise refusal(operator, "in a format, since its result is complex, sparse, nested or quantized")
        if output.is_floating_point() and output.dtype not in self.holders:
            raise refusal(
                operator,
                f"here: {output.dtype} cannot hold the numbers of {self.format}; run the code on float64 tensors",
            )

    def _in_float64(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not any(tensor.is_floating_point() for tensor in tensors_in(arguments)):
            arguments = map_tensors(Tensor.double, arguments)  # or torch would divide integers in float32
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


# One for each seed, as long as the process lives: a loop may make its format anew for every block.
_lasting_generator = cache(seeded_generator)


class _Reusable:
    """What `rounding` returns. Unlike a generator's context, it can be entered again and again."""

    def __init__(self, make: Callable[[], RoundedCode]) -> None:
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

    With an accumulator, the sums inside matrix products, convolutions, means, norms, softmax and the common losses run
    in it. Other operators with a sum, such as `cumsum` or a solver, are then refused.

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
    return _Reusable(
        lambda: RoundedCode(precision, precision.values, lambda seed: generator or _lasting_generator(seed))
    )
