"""What a dispatch mode must know of torch's operators. Emulation and the trace share it.

It is asked at every operation, so whatever depends on the operator alone is cached.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

_MOVING = frozenset(
    "_unsafe_view as_strided_scatter cat clone constant_pad_nd copy diag_embed flip gather index index_select "
    "masked_fill masked_select repeat roll select_backward slice_backward stack tril triu unsafe_split "
    "unsafe_split_with_sizes where".split()
)
_SEQUENCES = (list, tuple)
_VIEWING = {torch.Tag.inplace_view, torch.Tag.view_copy}
_COMPOSITE, _RECORDING = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.ADInplaceOrView
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


@cache
def operator_name(operator: Any) -> str:
    """The same for an operator and for its twin that works in place."""
    return operator.overloadpacket.__name__.removesuffix("_")


def refusal(operator: Any, reason: str) -> ValueError:
    return ValueError(f"torch's {operator.overloadpacket.__name__} is not emulated {reason}")


def only_moves(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if operator_name(operator) in ("index_put", "_index_put_impl"):
        return not any(arguments[3:4])  # unless it accumulates
    return _always_moves(operator)


@cache
def _always_moves(operator: Any) -> bool:
    return operator.is_view or operator_name(operator) in _MOVING or not _VIEWING.isdisjoint(operator.tags)


@cache
def only_allocates(operator: Any) -> bool:
    """Whether it takes no more from a tensor than its shape, dtype and device."""
    return operator_name(operator).endswith("_like") or operator_name(operator).startswith(("new_", "empty"))


@cache
def is_composite(operator: Any) -> bool:
    """Whether it is only a name for other operators, as `to` and `matmul` are.

    Autograd takes these apart before a mode sees them. Under `inference_mode`, and on the tensors that were made there,
    they arrive whole, so a mode must call `take_apart`. Otherwise `to` would pass for a view.
    """
    name = operator.name()
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and _has_kernel(name, _COMPOSITE) and not _has_kernel(name, torch._C.DispatchKey.CPU)


def take_apart(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    # Inside a mode, torch skips its earlier steps, such as the one that applies a pending conjugate or sign. They are
    # put back, except the one that records a view, if it has run for this operator already.
    is_recorded = _has_kernel(operator.name(), _RECORDING)
    guard = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_RECORDING)) if is_recorded else nullcontext()
    with enable_reentrant_dispatch(), guard:
        return operator._op_dk(_COMPOSITE, *arguments, **options)


def is_plain(tensor: Tensor) -> bool:
    is_ours = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    return is_ours and not (tensor.is_complex() or tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def map_tensors(function: Callable[[Any], Any], given: Any, kinds: Any = Tensor) -> Any:
    """Over an operator's arguments or results. torch's `tree_map_only` takes longer than a small operator itself."""
    if isinstance(given, kinds):
        return function(given)
    if isinstance(given, _SEQUENCES):
        return type(given)([map_tensors(function, part, kinds) for part in given])
    if isinstance(given, dict):
        return {name: map_tensors(function, part, kinds) for name, part in given.items()}
    return given


def tensors_in(given: Any) -> list[Tensor]:
    if isinstance(given, Tensor):
        return [given]
    if isinstance(given, dict):
        given = list(given.values())
    if isinstance(given, _SEQUENCES):
        return [tensor for part in given for tensor in tensors_in(part)]
    return []


def widen(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def widened(given: Any, read: Callable[[Tensor], Tensor]) -> Any:
    """An operator's arguments for a run in float64: each tensor as `read` gives it, and float64 for a float's dtype."""

    def replace(part: Tensor | torch.dtype) -> Any:
        if isinstance(part, Tensor):
            return read(part)
        return torch.float64 if part.is_floating_point else part

    return map_tensors(replace, given, (Tensor, torch.dtype))


def by_name(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_argument_names(operator), arguments, strict=False)) | options


@cache
def _argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_by(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator's schema says it changes."""
    if not operator._schema.is_mutable:
        return []
    given = by_name(operator, arguments, options)
    return tensors_in([given.get(argument.name) for argument in operator._schema.arguments if argument.is_write])


@cache
def outputs_among(operator: Any) -> list[str]:
    """The names of the options that only receive a result, such as `out`."""
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def functional(operator: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The twin that returns what `operator` writes, in place or to `out`, and the options that it takes."""
    return _twin(operator), {name: value for name, value in options.items() if name not in outputs_among(operator)}


@cache
def _twin(operator: Any) -> Any:
    def inputs(one: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in one._schema.arguments if not argument.is_out]

    family = getattr(torch.ops.aten, operator_name(operator), operator.overloadpacket)
    for twin in (getattr(family, overload) for overload in family.overloads()):
        if not twin._schema.is_mutable and inputs(twin) == inputs(operator):
            return twin
    raise refusal(operator, "where it writes into a given tensor")
