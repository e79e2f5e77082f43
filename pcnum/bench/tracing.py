"""What a trace costs, for the same circuit in three styles of code."""

from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.bench.report import stamp
from pcnum.bench.workload import CPU, DATASET, SIDE
from pcnum.circuit.limits import whole_number
from pcnum.referee.timing import quartiles, race

_IMAGES = 32
Layers = list[tuple[Tensor, Tensor]]


def _sums(products: Tensor, weights: Tensor) -> Tensor:
    shift = products.amax(-1, keepdim=True)
    return ((products - shift).exp() @ weights.mT).log() + shift


def _by_layer(leaves: Tensor, layers: Layers, x: Tensor) -> Tensor:
    values = leaves[torch.arange(len(leaves))[:, None], :, x.T]
    for children, weights in layers[:-1]:
        padded = torch.cat([values, torch.zeros_like(values[:1])])
        values = torch.cat([values, _sums(padded[children].sum(1), weights)])
    return _sums(values[layers[-1][0]].sum(1), layers[-1][1])


def _by_region(leaves: Tensor, layers: Layers, x: Tensor) -> Tensor:
    values = [table.T[column] for table, column in zip(leaves, x.T, strict=True)]
    for children, weights in layers:
        for row, matrix in zip(children.tolist(), weights, strict=True):
            first, *others = (values[child] for child in row if child >= 0)
            values.append(_sums(sum(others, first), matrix))
    return values[-1]


@torch.no_grad()
def trace_cost(components: int = 64, *, repeats: int = 5) -> pd.DataFrame:
    """Time `trace` beside the plain call, on a 28×28 circuit and 32 images, on the CPU.

    Args:
        components: The components in each region.
        repeats: The number of timed turns.
    Returns:
        A row for each style of code. `value` is the trace's time in ms, and `over_call` is its ratio to the call's.
    Example:
        >>> pcnum.bench.trace_cost(2, repeats=1)["contestant"][0]
        'a layer at a time'
    """
    circuit = pcnum.Circuit.random(pcnum.image_tree(SIDE, SIDE), components)
    x, arrays = pcnum.load_dataset(DATASET).test.x[:_IMAGES].flatten(1).long(), circuit.to_arrays()
    leaves = torch.tensor(arrays[0]).float().log()
    layers = [(torch.tensor(children), torch.tensor(weights).float()) for children, weights in arrays[1]]
    styles: dict[str, Callable[..., Tensor]] = {
        "a layer at a time": partial(_by_layer, leaves, layers),
        "a region at a time": partial(_by_region, leaves, layers),
        "pcnum's plain walk": partial(circuit, scheme=pcnum.LogSumExp(), path="plain"),
    }
    pcnum.trace(torch.exp, leaves[0])  # the first trace imports more of torch
    rows, turns = [], [[x]] * whole_number("repeats", repeats)
    for name, call in styles.items():
        seconds, _ = race(CPU, {"call": call, "trace": partial(pcnum.trace, call)}, turns)
        plain, traced = quartiles(seconds["call"]), quartiles(seconds["trace"])
        row = {"task": "trace", "components": components, "images": _IMAGES, "contestant": name, **traced}
        rows.append(row | {"over_call": traced["value"] / plain["value"]})
    return stamp(pd.DataFrame(rows), CPU)
