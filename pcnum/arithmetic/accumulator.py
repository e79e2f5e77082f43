"""The sums inside torch's operators, term by term, with a running total that is rounded."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pcnum.arithmetic import operators, wide
from pcnum.arithmetic.operators import operator_name, refusal, tensors_in

aten = torch.ops.aten
_PRODUCTS = ("mm", "bmm", "mv", "dot", "vdot")
_PRODUCTS_WITH_A_START = ("addmm", "baddbmm", "addmv")
# torch writes these in terms of `sum` and `var`. Some of its other decompositions add in a loop, which would go unseen.
_DECOMPOSED = frozenset(
    "_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data binary_cross_entropy "
    "binary_cross_entropy_with_logits dist huber_loss linalg_vector_norm logsumexp mean mse_loss nansum "
    "native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm "
    "native_layer_norm_backward nll_loss2d_forward nll_loss_forward norm smooth_l1_loss soft_margin_loss std "
    "std_mean trace var var_mean".split()
)
_SUMMING = _DECOMPOSED | {*_PRODUCTS, *_PRODUCTS_WITH_A_START, "sum", "convolution"}
# Operators without a sum, which torch does not tag as pointwise. One that is in neither list is refused.
_WITHOUT_SUMS = frozenset(
    "_prelu_kernel _prelu_kernel_backward _to_copy _unique2 _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d adaptive_max_pool2d adaptive_max_pool3d addr amax amin aminmax "
    "binary_cross_entropy_backward block_diag channel_shuffle cummax cummin cumprod diagonal_backward "
    "diagonal_scatter elu_backward embedding fill floor_divide glu glu_backward hardshrink_backward "
    "hardsigmoid_backward hardswish hardswish_backward hardtanh_backward huber_loss_backward im2col index_copy "
    "index_fill kthvalue leaky_relu_backward log_sigmoid_backward log_sigmoid_forward masked_scatter "
    "masked_scatter_backward max max_pool2d_with_indices max_pool3d_with_indices max_unpool2d max_unpool3d median "
    "min mish_backward mode mse_loss_backward nanmedian nll_loss2d_backward nll_loss_backward pixel_shuffle "
    "pixel_unshuffle prod reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d rot90 rsub select_scatter slice_scatter smooth_l1_loss_backward soft_margin_loss_backward "
    "softplus_backward softshrink_backward sort take topk unique_consecutive upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d zero".split()
)


def _has_no_sum(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if not tensors_in(arguments) or operators.only_allocates(operator) or operators.only_moves(operator, arguments):
        return True
    name = operator_name(operator).removeprefix("_foreach_")  # which an optimizer takes on a GPU
    if name == "scatter":
        return "reduce" not in operator._overloadname
    family = getattr(aten, name, operator.overloadpacket)
    return name in _WITHOUT_SUMS or any(torch.Tag.pointwise in getattr(family, one).tags for one in family.overloads())


class Accumulator(TorchDispatchMode):
    """Takes float64 tensors, or pairs if it `is_wide`. Only the running totals are rounded, and not the results.

    As a mode, it finds the sums among the parts of an operator such as a softmax.
    """

    def __init__(self, round: Callable[[Tensor], Tensor], order: str, is_wide: bool) -> None:
        super().__init__()
        self.round, self.order, self.is_wide = round, order, is_wide
        self.exactly = partial(wide.exactly, is_wide=is_wide)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.is_composite(operator):
            with self:
                return operators.take_apart(operator, args, kwargs or {})
        is_primitive = operator.namespace == "prims" and operator_name(operator) not in _SUMMING
        if is_primitive or not any(tensor.is_floating_point() for tensor in tensors_in(args)):
            return operator(*args, **(kwargs or {}))
        return self.compute(operator, args, kwargs or {})

    def compute(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name, written = operator_name(operator), operators.written_by(operator, arguments, options)
        if name not in _SUMMING:
            results = self.exactly(operator, arguments, options)
            floats = [part for part in written + tensors_in(results) if part.is_floating_point() or part.is_complex()]
            if floats and not _has_no_sum(operator, arguments):
                raise refusal(operator, "with an accumulator; leave that out, or write the operator with sum or matmul")
            return results
        if written:
            twin, options = operators.functional(operator, options)
            for target, result in zip(written, tensors_in(self.compute(twin, arguments, options)), strict=True):
                target.resize_(result.shape).copy_(result)
            return written
        if not all(tensor.numel() for tensor in tensors_in(arguments)):  # there are no terms, or no sums
            return self.exactly(operator, arguments, options)
        if name in _PRODUCTS:
            return self._matrix_product(*arguments)
        if name in _PRODUCTS_WITH_A_START:
            products = self.exactly(
                aten.mul.Tensor, (self._matrix_product(*arguments[1:]), options.get("alpha", 1)), {}
            )
            beta = options.get("beta", 1)  # at 0, torch ignores even a NaN in the start
            return self.exactly(aten.add.Tensor, (products, arguments[0]), {"alpha": beta}) if beta else products
        if name == "sum":
            return self._sum(*arguments)
        if self.is_wide:
            raise refusal(operator, "with an accumulator in a format beyond float64's range")
        if name == "convolution":
            return self._convolution(operator, *arguments)
        if name == "var" and operator.namespace == "prims":  # where the decompositions of variances end
            return self._variance(*arguments, **options)
        from torch._decomp import decomposition_table  # which takes half a second

        with self:
            return decomposition_table[operator](*arguments, **options)

    def _matrix_product(self, left: Tensor, right: Tensor) -> Tensor:
        def term(k: int) -> Tensor:
            factors = (left[..., k], right[k]) if right.ndim == 1 else (left[..., k, None], right[..., None, k, :])
            return self.exactly(aten.mul.Tensor, factors, {})

        return self._accumulate(term, range(left.shape[-1]))

    def _sum(self, terms: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
        if not terms.ndim:
            return self.round(terms)
        axes = sorted(axis % terms.ndim for axis in axes or range(terms.ndim))
        flat = terms.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
        total = self._accumulate(flat.__getitem__, range(len(flat)))
        return total.view([1 if axis in axes else size for axis, size in enumerate(terms.shape)]) if keepdim else total

    def _variance(self, values: Tensor, axes: list[int], correction: float = 1) -> Tensor:
        count = math.prod(values.shape[axis] for axis in axes)
        deviations = values - self._sum(values, axes, keepdim=True) / count
        return self._sum(deviations.square(), axes) / max(0, count - correction)

    def _convolution(self, operator: Any, x: Tensor, weights: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        """As a matrix product with each window, whose terms go channel by channel and then row by row."""
        *steps, is_transposed, _, groups = settings
        if is_transposed:
            raise refusal(operator, "with an accumulator where it is transposed")
        axes = weights.ndim - 2
        strides, paddings, dilations = (step * axes if len(step) == 1 else step for step in steps)
        windows = torch.constant_pad_nd(x, [size for size in reversed(paddings) for _ in ("before", "after")])
        for axis, (size, stride, dilation) in enumerate(zip(weights.shape[2:], strides, dilations, strict=True)):
            windows = windows.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        places = windows.shape[2 : 2 + axes]
        columns = windows.flatten(2, 1 + axes).movedim(2, -1).reshape(len(x), groups, -1, places.numel())
        sums = self._matrix_product(weights.reshape(groups, len(weights) // groups, -1), columns).flatten(1, 2)
        return (sums if bias is None else sums + bias[:, None]).unflatten(2, places)

    def _accumulate(self, term: Callable[[int], Tensor], places: range) -> Tensor:
        def add(total: Tensor, other: Tensor) -> Tensor:
            return self.round(self.exactly(aten.add.Tensor, (total, other), {}))

        if self.order == "sequential" or len(places) == 1:
            return reduce(add, map(term, places[1:]), self.round(term(places[0])))
        half = (len(places) + 1) // 2
        return add(self._accumulate(term, places[:half]), self._accumulate(term, places[half:]))
