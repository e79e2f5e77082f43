"""Users' tensors, arrays and nested lists as NumPy arrays. A value under a mask is never read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor


@dataclass(frozen=True)
class TableValues:
    """What the core sees of a table that has been read."""

    values: np.ndarray
    present: np.ndarray | None  # False at its missing cells
    columns: Any = None  # in training, the `Columns` that the circuit is to remember
    names: tuple[Any, ...] = ()  # and a data frame's own names, for warnings


def as_numpy(array: Any, name: str) -> np.ndarray:
    """View a tensor, array or nested list of real numbers as a NumPy array. A masked entry is an error."""
    values, present = values_and_mask(array, name)
    if present is not None:
        raise ValueError(
            f"{name} is a masked array with {np.count_nonzero(~present):,} of its {present.size:,} entries masked, "
            "but each needs a value; only x may have masked entries"
        )
    return values


def values_and_mask(array: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The real numbers in `array`, and a mask that is False where it is masked, or None if it is nowhere.

    A masked entry's value is given as 0.
    """
    if isinstance(array, TableValues):
        return array.values, array.present
    result = to_array(array, name)
    if result.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {result.dtype}")
    if np.ma.is_masked(result):
        return np.asarray(np.ma.filled(result, 0)), ~np.ma.getmaskarray(result)
    return np.asarray(result), None


def to_array(array: Any, name: str) -> np.ndarray:
    """A NumPy array of any dtype, which is a masked array if `array` or one of its rows is masked."""
    if isinstance(array, MaskedTensor):
        present = _tensor_values(array.get_mask().to_dense(), name)
        return np.ma.MaskedArray(_tensor_values(array.get_data().to_dense(), name), ~present)
    if isinstance(array, Tensor):
        return _tensor_values(array, name)
    if isinstance(array, np.ma.MaskedArray):
        return array
    rows = []
    if isinstance(array, list | tuple) and _may_hold_masks(array):
        rows = [to_array(row, name) for row in array]  # numpy.asarray would drop their masks
    try:
        if any(isinstance(row, np.ma.MaskedArray) for row in rows):
            # The constant numpy.ma.masked is a float, and would turn booleans into floats.
            return np.ma.stack([np.ma.MaskedArray(False, True) if row is np.ma.masked else row for row in rows])
        return np.asarray(rows or array)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array") from error


def _may_hold_masks(items: list | tuple) -> bool:
    return any(issubclass(kind, list | tuple | Tensor | np.ma.MaskedArray) for kind in set(map(type, items)))


def _tensor_values(tensor: Tensor, name: str) -> np.ndarray:
    """torch.func wraps a tensor once for each transform, and only the innermost tensor holds values."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            raise ValueError(
                f"torch.func.vmap cannot map over {name}, because pcnum checks its values; "
                "pass the whole batch in one call"
            )
        if functorch.is_functionaltensor(tensor):
            torch._sync(tensor)
        tensor = functorch.get_unwrapped(tensor)
    with torch._C._DisableFuncTorch():  # or else each operation would wrap its result again
        tensor = tensor.detach().cpu()
        try:
            return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        except TypeError as error:
            raise ValueError(f"{name} is a tensor that NumPy cannot hold: {error}") from error
