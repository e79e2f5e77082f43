"""The hidden Chow-Liu tree (Liu and Van den Broeck, NeurIPS 2021): a structure that is learned from data.

Each variable gets a hidden state. The states are linked as in the spanning tree that has the most mutual information.
"""

import numpy as np
import torch

from pcnum.circuit.limits import LARGE, block_rows, require_memory
from pcnum.circuit.structures import Tree

CHOW_LIU = "chow-liu"
MAX_LINKED = 5000  # variables, of which every pair is compared
_LEVELS = 8  # to which each variable is reduced, for the structure alone
_MOST_WORK, _FEWEST_ROWS = 2**38, 1000  # multiplications for the counts; past that, evenly spaced rows serve
_MOST_CHILDREN = 32  # of one region, so that a product of mantissas stays within float32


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
