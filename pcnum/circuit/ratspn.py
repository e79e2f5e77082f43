"""Random and tensorised sum-product networks (Peharz et al., UAI 2019)."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.hardware import default_device
from pcnum.circuit.limits import MAX_SEED, MAX_VARIABLES, one_of, require_memory, whole_number
from pcnum.circuit.structures import Tree

_SPREAD_OF_MEANS, _FIRST_VARIANCE = 0.3, 0.95  # from wider means or narrower leaves, training stalls


def region_graph(shape: int | Sequence[int], depth: int, repetitions: int, seed: int = 0) -> Tree:
    """For each repetition, shuffle the variables and halve them `depth` times. The root mixes the repetitions.

    `shape` is a number of variables, or of one sample. (height, width) makes it an image circuit.
    """
    sides = [whole_number("shape", side) for side in (shape if isinstance(shape, Sequence) else [shape])]
    variables = whole_number("the number of variables", math.prod(sides), 2, MAX_VARIABLES)
    depth = whole_number(f"with {variables:,} variables, depth", depth, most=variables.bit_length() - 1)
    repetitions = whole_number("repetitions", repetitions, most=10 * MAX_VARIABLES // variables)
    rng, regions = np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED)), 2**depth
    sizes = np.diff(np.arange(regions + 1) * variables // regions)
    scopes = np.full((repetitions, regions, sizes.max()), -1)
    for repetition in scopes:
        repetition[np.arange(sizes.max()) < sizes[:, None]] = rng.permutation(variables)
    layers, first = [], 0
    for level in range(depth, 0, -1):
        layers.append(first + np.arange(repetitions * 2**level).reshape(-1, 2))
        first += layers[-1].size
    return Tree(
        variables,
        (*layers[:-1], layers[-1][None]),
        (sides[0], sides[1]) if len(sides) == 2 else None,
        scopes=scopes.reshape(-1, sizes.max()),
        kinds=("outer",) * (depth - 1) + ("mixture",),
    )


def rat_spn(
    shape: int | Sequence[int],
    classes: int = 10,
    *,
    depth: int = 5,
    repetitions: int = 5,
    sums: int = 20,
    leaves: int = 20,
    variance_range: tuple[float, float] = (0.1, 1.0),
    seed: int = 0,
    init: str = "narrow",
) -> Circuit:
    """Make an untrained float32 RAT-SPN for standardised inputs. The default sizes are the TDI paper's.

    Args:
        shape: The number of variables, or the shape of one input.
        classes: The number of the root's outputs.
        depth: How many times the variables are halved.
        repetitions: How many random ways of halving them the root mixes.
        sums: The number of sums in each inner region.
        leaves: The number of Gaussians in each leaf region.
        variance_range: The variances stay between these two numbers.
        seed: It decides both the structure and the weights.
        init: The start. "narrow" has means near 0, variances near their upper limit and standard normal logits.
            "tdi" is that of the TDI paper's code, from which training is far slower: standard normal means, and all
            else from a normal with the deviation 0.5, truncated at ±1.
    Returns:
        The circuit, on the CPU unless torch's default device is a GPU.
    Example:
        >>> circuit = pcnum.rat_spn(8, classes=3, depth=2, sums=2, leaves=2)
        >>> circuit(torch.zeros(5, 8)).shape
        torch.Size([5, 3])
    """
    one_of("init", init, ("narrow", "tdi"))
    graph = region_graph(shape, depth, repetitions, seed)
    assert graph.scopes is not None
    widths = [whole_number("leaves", leaves), *[whole_number("sums", sums)] * (depth - 1)]
    widths.append(whole_number("classes", classes))
    shapes = [(len(graph.scopes), 2 * graph.scopes.shape[1], widths[0])]
    for children, below, outputs in zip(graph.layers, widths, widths[1:], strict=False):
        shapes.append((len(children), children[0].size // 2 * below**2, outputs))
    parameters = sum(map(math.prod, shapes))
    require_memory(4 * parameters, f"a circuit of {parameters:,} parameters")
    generator = torch.Generator("cpu").manual_seed(seed)
    tables = [torch.randn(size, generator=generator, dtype=torch.float32, device="cpu") for size in shapes]
    means, free = tables[0].chunk(2, 1)
    if init == "narrow":
        means *= _SPREAD_OF_MEANS
        free.fill_(math.log(_FIRST_VARIANCE / (1 - _FIRST_VARIANCE)))
    else:
        for table in (free, *tables[1:]):
            torch.nn.init.trunc_normal_(table, std=0.5, a=-1, b=1, generator=generator)
    return Circuit(graph, [(table.to(default_device()), None) for table in tables], variance_range=variance_range)
