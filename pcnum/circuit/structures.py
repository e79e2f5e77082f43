"""Partition trees: which regions merge in which layer."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from pcnum.circuit.limits import MAX_SEED, MAX_VARIABLES, whole_number

IMAGE_TREES = ("neighbor", "cross", "halves")
TABLE_TREES = ("balanced", "random")


@dataclass(frozen=True, eq=False)
class Tree:
    """The structure of a circuit. Regions are numbered leaves first (pixels row by row), then layer by layer.

    Args:
        variables: The number of variables.
        layers: For each layer above the leaves, its regions' children: [regions, arity], padded with -1.
        image_shape: (height, width), if the variables are pixels.
        scopes: For Gaussian leaves, the variables that each holds: [regions, width], padded with -1.
        kinds: The kind of each layer, unless all are elementwise.
    Example:
        >>> tree = pcnum.Tree(3, (np.array([[0, 1]]), np.array([[2, 3]])))
        >>> pcnum.Circuit.random(tree, 2, 2).scopes()[3:]
        [[0, 1], [0, 1, 2]]
    """

    variables: int
    layers: tuple[np.ndarray, ...]
    image_shape: tuple[int, int] | None = None
    _: KW_ONLY
    scopes: np.ndarray | None = None
    kinds: tuple[str, ...] = ()

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        return self.kinds or ("elementwise",) * len(self.layers)


def image_tree(height: int, width: int, kind: str = "neighbor") -> Tree:
    """Merge rows and columns in turn, rows first. An odd one out joins the last pair in a three-way merge.

    Of n rows, `neighbor` pairs i with i + 1, `cross` pairs i with i + 2, and `halves` pairs i with i + n // 2.

    Args:
        height, width: The image's size in pixels.
        kind: "neighbor", "cross" or "halves".
    Returns:
        A tree for `Circuit.random`.
    Example:
        >>> [layer.tolist() for layer in pcnum.image_tree(2, 2).layers]
        [[[0, 2], [1, 3]], [[4, 5]]]
    """
    if kind not in IMAGE_TREES:
        raise ValueError(f"unknown image tree {kind!r}; choose from {', '.join(IMAGE_TREES)}")
    height, width = whole_number("height", height), whole_number("width", width)
    variables = whole_number("the number of pixels", height * width, most=MAX_VARIABLES)
    return Tree(variables, _merge(np.arange(variables).reshape(height, width), kind), (height, width))


def table_tree(variables: int, kind: str = "balanced", *, seed: int = 0) -> Tree:
    """Merge a table's columns in pairs, until one region holds them all.

    Args:
        variables: The number of columns.
        kind: "balanced" takes the columns in their own order, and "random" shuffles them.
        seed: For the shuffle.
    Returns:
        A tree for `Circuit.random`.
    Example:
        >>> [layer.tolist() for layer in pcnum.table_tree(4).layers]
        [[[0, 1], [2, 3]], [[4, 5]]]
    """
    if kind not in TABLE_TREES:
        raise ValueError(f"unknown table tree {kind!r}; choose from {', '.join(TABLE_TREES)}")
    variables = whole_number("variables", variables, most=MAX_VARIABLES)
    order = np.arange(variables)
    if kind == "random":
        np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED)).shuffle(order)
    return Tree(variables, _merge(order[:, None], "neighbor"))


def _groups(count: int, kind: str) -> np.ndarray:
    """Split range(count) into pairs, the last of which takes in an odd one out."""
    even = np.arange(count - count % 2)
    if kind == "cross":
        fours = count - count % 4  # a pair left over after the groups of four can only merge with itself
        even[:fours] = even[:fours].reshape(-1, 2, 2).swapaxes(1, 2).ravel()
    pairs = even.reshape(2, -1).T if kind == "halves" else even.reshape(-1, 2)
    if count % 2:
        pairs = np.pad(pairs, ((0, 0), (0, 1)), constant_values=-1)
        pairs[-1, -1] = count - 1
    return pairs


def _merge(grid: np.ndarray, kind: str) -> tuple[np.ndarray, ...]:
    if grid.size == 1:
        return (grid,)
    layers, next_region, axis = [], grid.size, 0
    while grid.size > 1:
        if grid.shape[axis] > 1:
            groups = _groups(grid.shape[axis], kind)
            padded = np.pad(grid, (0, 1), constant_values=-1)  # so that index -1 reads -1
            children = padded[groups, :-1].swapaxes(1, 2) if axis == 0 else padded[:-1, groups]
            rows, columns, arity = children.shape
            layers.append(children.reshape(-1, arity))
            grid = next_region + np.arange(rows * columns).reshape(rows, columns)
            next_region += grid.size
        axis = 1 - axis
    return tuple(layers)
