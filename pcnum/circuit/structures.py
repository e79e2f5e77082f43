"""Partition trees, which say which regions merge in which layer: fixed ones, and one that is learned from data."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch

from pcnum.circuit.limits import LARGE, MAX_SEED, MAX_VARIABLES, block_rows, require_memory, whole_number

IMAGE_TREES = ("neighbor", "cross", "halves")
TABLE_TREES = ("balanced", "random")

CHOW_LIU = "chow-liu"
MAX_LINKED = 5000  # variables, of which every pair is compared
_LEVELS = 8  # to which each variable is reduced, for the structure alone
_MOST_WORK, _FEWEST_ROWS = 2**38, 1000  # multiplications for the counts; past that, evenly spaced rows serve
_MOST_CHILDREN = 32  # of one region, so that a product of mantissas stays within float32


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


# The hidden Chow-Liu tree (Liu and Van den Broeck, NeurIPS 2021): a structure that is learned from data.
#
# Each variable gets a hidden state. The states are linked as in the spanning tree that has the most mutual information.


def chow_liu_tree(
    x: np.ndarray, observed: np.ndarray, ordered: list[bool], image_shape: tuple[int, int] | None = None
) -> Tree:
    """From inputs and their mask, both [rows, variables]. A variable is `ordered` if its values are amounts."""
    from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

    variables = x.shape[1]
    if variables > MAX_LINKED:
        raise ValueError(f"a Chow-Liu tree has at most {MAX_LINKED:,} variables, not {variables:,}; take 'balanced'")
    require_memory(40 * variables**2, f"comparing every pair of {variables:,} variables")
    levels = np.stack([_levels(*column) for column in zip(x.T, observed.T, ordered, strict=True)], 1)
    information = mutual_information(levels)
    links = minimum_spanning_tree(np.triu(information.max() + 1 - information, 1))
    end = breadth_first_order(links, 0, directed=False)[0][-1]
    order, parents = breadth_first_order(links, end, directed=False)
    longest = [order[-1]]
    while longest[-1] != end:
        longest.append(parents[longest[-1]])
    order, parents = breadth_first_order(links, longest[len(longest) // 2], directed=False)  # the centre is the root
    return Tree(variables, _layers(order.tolist(), parents.tolist()), image_shape)


def _levels(values: np.ndarray, observed: np.ndarray, ordered: bool) -> np.ndarray:
    """A level for each value, or -1 where it is missing. Amounts are binned by rank, and rare labels share a level."""
    _, codes, counts = np.unique(values[observed], return_inverse=True, return_counts=True)
    if len(counts) > _LEVELS and ordered:
        codes = np.unique((counts.cumsum() - counts) * _LEVELS // counts.sum(), return_inverse=True)[1][codes]
    elif len(counts) > _LEVELS:
        codes = np.argsort(np.argsort(-counts, kind="stable")).clip(max=_LEVELS - 1)[codes]
    levels = np.full(len(values), -1, np.int8)
    levels[observed] = codes
    return levels


def mutual_information(levels: np.ndarray) -> np.ndarray:
    """Between each pair of columns, in nats, on the rows that have both."""
    variables, size = levels.shape[1], max(1, int(levels.max()) + 1)
    rows = min(2**24, max(_FEWEST_ROWS, _MOST_WORK // (variables * size) ** 2))  # float32 counts to 2**24 exactly
    levels = levels[:: -(-len(levels) // rows)]
    require_memory(5 * levels.size * size, "counting the pairs of values")
    hot = torch.from_numpy(levels[..., None] == np.arange(size)).flatten(1).float()
    information = []
    for some in hot.split(size * block_rows(variables * size**2, room=LARGE // 4), 1):
        counts = (some.T @ hot).double().view(-1, size, variables, size)
        total = counts.sum((1, 3), keepdim=True)
        expected = counts.sum(1, keepdim=True) * counts.sum(3, keepdim=True) / total
        information.append((counts * (counts / expected).log() / total).nansum((1, 3)))
    return torch.cat(information).numpy()


def _layers(order: list[int], parents: list[int]) -> tuple[np.ndarray, ...]:
    """A region for each variable, which multiplies its leaf with its children's regions. `order` starts at the root."""
    below = [[variable] for variable in range(len(order))]
    heights, regions = [0] * len(order), []

    def add(children: list[int]) -> int:
        regions.append(children)
        heights.append(1 + max(heights[child] for child in children))
        return len(heights) - 1

    for variable in reversed(order):
        children = below[variable]
        while len(children) > _MOST_CHILDREN:  # some hang from a hidden state that has no variable
            children = [*children[:-_MOST_CHILDREN], add(children[-_MOST_CHILDREN:])]
            children.insert(1, children.pop())
        region = add(children)
        if variable != order[0]:
            below[parents[variable]].append(region)
    numbers = np.argsort(np.argsort(heights, kind="stable"))
    layers: list[list[list[int]]] = [[] for _ in range(heights[-1])]
    for children, height in zip(regions, heights[len(order) :], strict=True):
        layers[height - 1].append(numbers[children].tolist())
    return tuple(np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]) for rows in layers)
