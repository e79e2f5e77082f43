"""What makes arrays a circuit. Every message names the region at fault."""

from collections.abc import Sequence

import numpy as np

from pcnum.circuit.layers import LAYERS
from pcnum.circuit.limits import MAX_COMPONENTS, MAX_VARIABLES, whole_number
from pcnum.circuit.scopes import OVERLAP, check_scopes
from pcnum.circuit.structures import Tree

_MOST_FACTORS = 16


def check_structure(shapes: Sequence[tuple[int, ...]], tree: Tree) -> None:
    """Check that the layers form one graph of regions, which is smooth and decomposable.

    `shapes` are [regions, components, parameters] for the leaves, then [regions, outputs, inputs].
    Without `tree.scopes`, leaf v holds variable v.
    """
    if len(shapes[0]) != 3 or 0 in shapes[0]:
        raise ValueError(f"leaves must be [variables, components, categories], none of them 0, not {list(shapes[0])}")
    leaves = shapes[0][0]
    whole_number("the number of components", max(shape[1] for shape in shapes if len(shape) == 3), 0, MAX_COMPONENTS)
    if tree.scopes is None and leaves > MAX_VARIABLES:
        raise ValueError(f"a circuit has at most {MAX_VARIABLES:,} variables, not {leaves:,}")
    if not tree.layers:
        raise ValueError("a circuit needs at least one layer above its leaves, the root")
    widths = [shapes[0][1]] * leaves
    parents: dict[int, int] = {}
    may_share = "mixture" in tree.kinds  # a mixture's partitions may share regions
    for layer, (rows, kind, shape) in enumerate(zip(tree.layers, tree.layer_kinds, shapes[1:], strict=True), start=1):
        first = len(widths)
        _check_layer(rows, kind, shape, f"layer {layer}, which starts at region {first}")
        for region, row in enumerate(rows.reshape(len(rows), -1).tolist(), start=first):
            where = f"region {region} (layer {layer})"
            if all(child == -1 for child in row):
                raise ValueError(f"{where} has no children")
            for child in (child for child in row if child != -1):
                if not 0 <= child < first:
                    raise ValueError(f"{where} has the child {child}, but earlier layers hold regions 0 to {first - 1}")
                inputs = widths[child]
                if kind != "elementwise":
                    inputs = inputs ** rows.shape[-1] * (len(row) // rows.shape[-1])
                if inputs != shape[2]:
                    products = "" if kind == "elementwise" else f" components, which make {inputs} products"
                    raise ValueError(
                        f"{where} takes {shape[2]} inputs, but its child {child} has {widths[child]}{products}"
                    )
                if child in parents and not may_share:
                    raise ValueError(
                        f"{where} has the child {child}, which is already a child of region {parents[child]}: "
                        + OVERLAP
                    )
                parents[child] = region
        widths += [shape[1]] * len(rows)
    root = len(widths) - 1
    if len(tree.layers[-1]) != 1:
        raise ValueError(
            f"the last layer must hold the root alone, not regions {root + 1 - len(tree.layers[-1])} to {root}"
        )
    for region in range(root):
        if region not in parents:
            what = f"variable {region}" if region < leaves and tree.scopes is None else "its variables"
            raise ValueError(
                f"region {region} is nobody's child, so the scope of the root, region {root}, lacks {what}"
            )
    if tree.scopes is not None or may_share:  # otherwise one parent each is proof enough
        check_scopes(tree, np.arange(leaves)[:, None] if tree.scopes is None else tree.scopes)


def _check_layer(rows: np.ndarray, kind: str, shape: tuple[int, ...], where: str) -> None:
    if not isinstance(kind, str) or kind not in LAYERS:
        raise ValueError(f"{where}: unknown kind {kind!r}; choose from {', '.join(LAYERS)}")
    axes = ["regions", "partitions", "arity"] if kind == "mixture" else ["regions", "arity"]
    if rows.ndim != len(axes) or rows.size == 0 or rows.dtype.kind not in "iu":
        raise ValueError(f"{where}: children must be integers [{', '.join(axes)}], not {rows.dtype} {list(rows.shape)}")
    if len(shape) != 3 or 0 in shape or shape[0] != len(rows):
        raise ValueError(f"{where}: weights must be [{len(rows)} regions, outputs, inputs], not {list(shape)}")
    if kind != "elementwise" and ((rows < 0).any() or rows.shape[-1] > _MOST_FACTORS):
        raise ValueError(f"{where}: an outer product takes 1 to {_MOST_FACTORS} children, and no padding")
