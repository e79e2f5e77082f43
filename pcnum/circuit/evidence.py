"""A circuit's inputs as arrays: checked once, then handed out in blocks."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from pcnum.circuit.arrays import as_numpy, values_and_mask
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.limits import MAX_REAL, MEDIUM, block_rows


class Evidence:
    """Inputs `x` with the mask `observed`, known to fit a circuit. It keeps views of both, and copies a block at most.

    Arithmetic sees *codes*: the inputs as [batch, variables] on the CPU, with `missing` in place of each marginalised
    value. A masked entry of `x` is marginalised too.
    """

    def __init__(self, circuit: Circuit, x: Any, observed: Any = None) -> None:
        check_circuit(circuit)
        if isinstance(x, MaskedTensor) and x.requires_grad:
            raise ValueError("x is a masked tensor that requires a gradient; pass its data, and its mask as `observed`")
        self.variables, self.categories = circuit.variables, circuit.categories
        self.missing, self.image_shape = circuit.leaves.missing, circuit.image_shape
        self._read(x, observed, circuit.leaves.sizes, circuit.columns)

    @classmethod
    def without_circuit(cls, x: Any, observed: Any, sizes: np.ndarray) -> Self:
        """Inputs for variables that take so many values each, or any real number where the size is 0."""
        evidence = cls.__new__(cls)
        evidence.variables, evidence.missing, evidence.image_shape = len(sizes), np.nan, None
        evidence._read(x, observed, sizes, None)
        return evidence

    def _read(self, x: Any, observed: Any, sizes: np.ndarray, columns: Any) -> None:
        self.x, self.present = values_and_mask(x, "x")
        self._check_shape()
        self.observed = self.present if observed is None else self.mask(observed, "observed")
        for rows in self.slices(block_rows(self.variables, room=MEDIUM)):
            self._check_values(rows, sizes, columns)

    def __len__(self) -> int:
        return len(self.x)

    def require_inputs(self) -> None:
        if not len(self):
            raise ValueError("x holds no inputs")

    def mask(self, given: Any, name: str) -> np.ndarray:
        """A user's boolean mask, shaped like `x` or like one input, in the shape of `x` and less its masked entries."""
        mask, shape = as_numpy(given, name), self.x.shape
        if mask.dtype != np.bool_:
            raise ValueError(f"{name} must be a boolean mask, not {mask.dtype}")
        if mask.shape in (shape, (len(self), self.variables)):
            mask = mask.reshape(shape)
        elif mask.shape in (shape[1:], (self.variables,), self.image_shape):
            mask = np.broadcast_to(mask.reshape(shape[1:]), shape)
        else:
            raise ValueError(
                f"{name} must be shaped like x, {list(shape)}, or like one sample, {list(shape[1:])}, "
                f"not {list(mask.shape)}"
            )
        return mask if self.present is None else mask & self.present

    def slices(self, size: int) -> Iterator[slice]:
        return (slice(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def codes(self, rows: slice | np.ndarray = slice(None)) -> Tensor:
        x, kind = self.x[rows], np.int32 if isinstance(self.missing, int) else np.float64
        if self.observed is None:
            codes = x.astype(kind, order="C")
        else:
            codes = np.full(x.shape, self.missing, kind)
            np.copyto(codes, x, casting="unsafe", where=self.observed[rows])
        return torch.from_numpy(codes.reshape(len(x), self.variables))

    def _check_shape(self) -> None:
        shape, expected = self.x.shape, f"[batch, {self.variables}]"
        if self.image_shape:
            expected += " or [batch, {}, {}]".format(*self.image_shape)
        size = int(np.prod(shape[1:]))
        if len(shape) < 2 or size != self.variables:
            alone = np.prod(shape) == self.variables
            cause = "for a single sample, pass x[None]" if alone else f"a sample has {size} variables"
            raise ValueError(f"x has the shape {list(shape)}, but this circuit takes {expected}: {cause}")
        sides = [side for side in shape[1:] if side > 1]
        if self.image_shape and len(sides) > 1 and tuple(sides) != self.image_shape:
            raise ValueError(f"x has the shape {list(shape)}, but this circuit takes {expected}")

    def _check_values(self, rows: slice, sizes: np.ndarray, columns: Any) -> None:
        x, sizes = self.x[rows], sizes.reshape(self.x.shape[1:])
        floating = x.dtype.kind == "f"
        if not floating and int(x.min()) >= 0 and int(x.max()) < sizes.min():
            return
        good = (sizes == 0) & (np.abs(x) <= np.float64(MAX_REAL)) if not sizes.all() else np.zeros(x.shape, bool)
        if sizes.any():
            good |= (x >= 0) & (x < sizes) & (x == np.floor(x) if floating else True)
        if self.observed is not None:
            good |= ~self.observed[rows]
        if good.all():
            return
        row, *place = np.argwhere(~good)[0].tolist()
        value, size, hint = x[row, *place], sizes[*place], ""
        rule = f"a category is a whole number from 0 to {size - 1}"
        if not size:
            rule = f"a real number must be within ±{MAX_REAL:g}"
        if np.isnan(value):
            hint = "; to marginalise a missing value (NaN), mark it False in `observed`"
        elif columns and (columns.labels or columns.has_two_readings):
            hint = "; a bare array holds no labels, so to look its values up, pass pcnum.read_data(x, circuit)"
        elif 0 < value < 1:
            hint = "; if the images were scaled to [0, 1], pass the original grey levels"
        raise ValueError(f"x{[rows.start + row, *place]} is {value!s}, but {rule}{hint}")


def check_labels(y: Any, count: int, classes: int) -> Tensor:
    """`count` class indices, as int64."""
    labels = as_numpy(y, "y")
    if labels.shape != (count,):
        raise ValueError(
            f"y must hold one label for each of the {count:,} inputs, and has the shape {list(labels.shape)}"
        )
    bad = ~np.isin(labels, np.arange(classes))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"y[{row}] is {labels[row]}, but a label is a whole number from 0 to {classes - 1}")
    return torch.from_numpy(labels.astype(np.int64))
