"""What makes arrays a circuit. Every message names the region at fault."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pcnum.limits import MAX_VARIABLES


def as_numpy(array: Any, name: str) -> np.ndarray:
    """View a tensor, array or nested list of real numbers as a NumPy array."""
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu()
        try:
            array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
        except TypeError as error:
            raise ValueError(f"{name} is a tensor that NumPy cannot hold: {error}") from error
    if np.ma.is_masked(array):
        raise ValueError(f"{name} is a masked array; pass plain values, and mark missing ones with `observed`")
    try:
        result = np.asarray(array)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array") from error
    if result.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {result.dtype}")
    return result


def check_structure(shapes: Sequence[tuple[int, ...]], children: Sequence[np.ndarray]) -> None:
    """Check that the layers form one tree over all the variables.

    `shapes` are [variables, components, categories] for the leaves, then [regions, outputs, inputs] for each layer.
    Scopes are disjoint and complete exactly when each region but the root is a child once.
    """
    if len(shapes[0]) != 3 or 0 in shapes[0]:
        raise ValueError(f"leaves must be [variables, components, categories], none of them 0, not {list(shapes[0])}")
    variables = shapes[0][0]
    if variables > MAX_VARIABLES:
        raise ValueError(f"a circuit has at most {MAX_VARIABLES:,} variables, not {variables:,}")
    if not children:
        raise ValueError("a circuit needs at least one layer above its leaves, the root")
    widths = [shapes[0][1]] * variables
    parents: dict[int, int] = {}
    for layer, (rows, shape) in enumerate(zip(children, shapes[1:], strict=True), start=1):
        first = len(widths)
        where = f"layer {layer}, which starts at region {first}"
        if rows.ndim != 2 or rows.size == 0 or rows.dtype.kind not in "iu":
            raise ValueError(
                f"{where}: children must be integers [regions, arity], not {rows.dtype} {list(rows.shape)}"
            )
        if len(shape) != 3 or 0 in shape or shape[0] != len(rows):
            raise ValueError(f"{where}: weights must be [{len(rows)} regions, outputs, inputs], not {list(shape)}")
        for region, row in enumerate(rows.tolist(), start=first):
            where = f"region {region} (layer {layer})"
            if all(child == -1 for child in row):
                raise ValueError(f"{where} has no children")
            for child in (child for child in row if child != -1):
                if not 0 <= child < first:
                    raise ValueError(f"{where} has the child {child}, but earlier layers hold regions 0 to {first - 1}")
                if widths[child] != shape[2]:
                    raise ValueError(f"{where} takes {shape[2]} inputs, but its child {child} has {widths[child]}")
                if child in parents:
                    raise ValueError(
                        f"{where} has the child {child}, which is already a child of region {parents[child]}: "
                        "scopes overlap, so the circuit is not decomposable"
                    )
                parents[child] = region
        widths += [shape[1]] * len(rows)
    root = len(widths) - 1
    if len(children[-1]) != 1:
        raise ValueError(
            f"the last layer must hold the root alone, not regions {root + 1 - len(children[-1])} to {root}"
        )
    for region in range(root):
        if region not in parents:
            what = f"variable {region}" if region < variables else "its variables"
            raise ValueError(
                f"region {region} is nobody's child, so the scope of the root, region {root}, lacks {what}"
            )


def check_distributions(table: np.ndarray, first_region: int, layer: int) -> None:
    """Check that each row of [regions, rows, n] is a distribution, up to what float32 rounding leaves in a sum of n."""

    def where(region: int, row: int) -> str:
        place = f"layer {layer}" if layer else f"the leaf of variable {region}"
        return f"region {first_region + region} ({place}), row {row}"

    bad = ~(np.isfinite(table) & (table >= 0))
    if bad.any():
        region, row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"{where(region, row)}: the weight {table[region, row, column]} in column {column} "
            "is negative or not finite"
        )
    totals = table.sum(-1)
    off = np.abs(totals - 1) > (table.shape[-1] + 4) * 2.0**-24
    if off.any():
        region, row = np.argwhere(off)[0]
        raise ValueError(f"{where(region, row)}: weights must be normalised, but sum to {totals[region, row]}, not 1")
