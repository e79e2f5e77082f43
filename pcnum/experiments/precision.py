"""Tables of one circuit: its shape, how small its values get, and how rounding error grows with its size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.queries import layer_values
from pcnum.arithmetic.schemes import EdgeLogSumExp, LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.layers import MixtureLayer
from pcnum.circuit.limits import whole_number
from pcnum.circuit.structures import image_tree
from pcnum.datasets import Dataset
from pcnum.experiments.images import centre
from pcnum.referee.probe import examine
from pcnum.training.fit import fit

STABLE = (LogSumExp(), EdgeLogSumExp(), NoFlo(), PowerOfTwo())


def nodes_by_depth(circuit: Circuit) -> pd.DataFrame:
    """Count a graph's nodes at each depth.

    Args:
        circuit: A circuit from `read_circuit` or `Graph`.
    Returns:
        A row for each `depth` and `kind`, which is "leaves", "products" or "sums", with its number of `nodes`.
    Example:
        >>> graph = pcnum.Graph()
        >>> circuit = graph.circuit(graph.sum([graph.indicator(0, 0), graph.indicator(0, 1)]))
        >>> pcnum.experiments.nodes_by_depth(circuit).values.tolist()
        [[0, 'leaves', 2], [1, 'sums', 1]]
    """
    kinds = ["leaves", *("sums" if isinstance(layer, MixtureLayer) else "products" for layer in circuit.layers)]
    table = pd.DataFrame({"depth": circuit.depths(), "kind": kinds, "nodes": np.diff(circuit.starts)})
    return table.groupby(["depth", "kind"], as_index=False).sum()


def magnitudes(circuit: Circuit, x: Any, *, source: str = "unspecified") -> pd.DataFrame:
    """Find the smallest and the largest log-probability in each layer, with `EdgeLogSumExp` in float64.

    Args:
        circuit: The circuit.
        x: Its inputs.
        source: What the table says of where the inputs come from.
    Returns:
        A row for each layer, with `smallest` and `largest`. Values that are exactly 0 are left out.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1.0]]])])
        >>> np.exp(pcnum.experiments.magnitudes(circuit, [[0], [1]])["smallest"]).round(4).tolist()
        [0.25, 0.25]
    """
    ranges = []
    for log_p in layer_values(circuit, x, EdgeLogSumExp(), dtype=torch.float64):
        finite = log_p[log_p > -math.inf]
        if len(finite):
            ranges.append((float(finite.min()), float(finite.max())))
        else:
            ranges.append((-math.inf, -math.inf))
    return pd.DataFrame(ranges, columns=["smallest", "largest"]).reset_index(names="layer").assign(source=source)


def error_by_depth(
    data: Dataset,
    *,
    sides: Sequence[int] = (2, 4, 8, 16, 32),
    components: int = 8,
    images: int = 16,
    epochs: int = 2,
    schemes: Sequence[Scheme] = STABLE,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
    device: str | torch.device | None = None,
) -> pd.DataFrame:
    """Train a circuit on central squares of several sizes, and measure the error of log p in each.

    Args:
        data: A data set of images, from `load_dataset`.
        sides: The squares' sides. Doubling a side adds two layers. Past an image's edge, the pixels are black.
        components: The components in each region.
        images: How many test images are probed.
        epochs: The most epochs for which each circuit is trained.
        schemes: The schemes to probe.
        dtypes: The dtypes to probe.
        device: Where to train and probe. The default is the CPU.
    Returns:
        The probe's rows for the root, with the columns `side`, `components` and `depth` added.
    Example:
        >>> data = pcnum.load_dataset("fashion-mnist-sample")
        >>> table = pcnum.experiments.error_by_depth(data, sides=[2], images=1, epochs=1, dtypes=[torch.float64])
        >>> table["depth"].unique().tolist()
        [2]
    """
    tables = [_train_and_probe(data, side, components, images, epochs, schemes, dtypes, device) for side in sides]
    return pd.concat(tables, ignore_index=True)


def error_by_components(
    data: Dataset,
    *,
    components: Sequence[int] = (2, 8, 32, 128),
    side: int = 8,
    images: int = 16,
    epochs: int = 2,
    schemes: Sequence[Scheme] = STABLE,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
    device: str | torch.device | None = None,
) -> pd.DataFrame:
    """Train circuits of several widths on one central square, and measure the error of log p in each.

    Args:
        data: A data set of images, from `load_dataset`.
        components: The widths, as components in each region.
        side: The square's side.
        images: How many test images are probed.
        epochs: The most epochs for which each circuit is trained.
        schemes: The schemes to probe.
        dtypes: The dtypes to probe.
        device: Where to train and probe. The default is the CPU.
    Returns:
        The same columns as `error_by_depth`.
    Example:
        >>> data = pcnum.load_dataset("fashion-mnist-sample")
        >>> table = pcnum.experiments.error_by_components(data, components=[2], side=2, images=1, epochs=1)
        >>> table["components"].unique().tolist()
        [2]
    """
    tables = [_train_and_probe(data, side, count, images, epochs, schemes, dtypes, device) for count in components]
    return pd.concat(tables, ignore_index=True)


def _train_and_probe(
    data: Dataset,
    side: int,
    components: int,
    images: int,
    epochs: int,
    schemes: Sequence[Scheme],
    dtypes: Sequence[torch.dtype],
    device: str | torch.device | None,
) -> pd.DataFrame:
    images = whole_number("images", images, most=len(data.test.x))
    circuit = Circuit.random(image_tree(side, side), components).to(resolve_device(device, torch.device("cpu")))
    fit(circuit, centre(data.train.x, side), NoFlo(), epochs=epochs, progress=False)
    found = examine(circuit, centre(data.test.x[:images], side), schemes, dtypes, gradients=False, source=data.label)
    return found.root.assign(side=side, components=components, depth=len(circuit.layers))
