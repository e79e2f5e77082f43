"""How small a circuit's values get, and how rounding error grows with its size."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from pcnum.arithmetic.schemes import EdgeLogSumExp, LogSumExp, NoFlo, PowerOfTwo, Scheme
from pcnum.datasets import Dataset
from pcnum.experiments.images import centre
from pcnum.inference import layer_values
from pcnum.limits import whole_number
from pcnum.model.circuit import Circuit, resolve_device
from pcnum.model.structures import image_tree
from pcnum.probing.probe import examine
from pcnum.training.fit import fit

STABLE = (LogSumExp(), EdgeLogSumExp(), NoFlo(), PowerOfTwo())


def magnitudes(circuit: Circuit, x: Any, *, source: str = "unspecified") -> pd.DataFrame:
    """The smallest and largest log-probability in each layer, true zeros aside, from `EdgeLogSumExp` in float64."""
    layers = (log_p[log_p > -math.inf] for log_p in layer_values(circuit, x, EdgeLogSumExp(), dtype=torch.float64))
    ranges = [tuple(map(float, log_p.aminmax())) if len(log_p) else (-math.inf, -math.inf) for log_p in layers]
    return pd.DataFrame(ranges, columns=["smallest", "largest"]).reset_index(names="layer").assign(source=source)


def error_by_depth(
    data: Dataset, *, sides: Sequence[int] = (2, 4, 8, 16, 32), components: int = 8, **options: Any
) -> pd.DataFrame:
    """The probe's root rows for circuits trained on the images' central squares, padded with black past their edge.

    Doubling the side adds two layers to the `depth`. `options` are `images`, `epochs`, `schemes`, `dtypes`, `device`.
    """
    return pd.concat([_train_and_probe(data, side, components, **options) for side in sides], ignore_index=True)


def error_by_components(
    data: Dataset, *, components: Sequence[int] = (2, 8, 32, 128), side: int = 8, **options: Any
) -> pd.DataFrame:
    """The same as `error_by_depth`, at one side and several numbers of components."""
    return pd.concat([_train_and_probe(data, side, count, **options) for count in components], ignore_index=True)


def _train_and_probe(
    data: Dataset,
    side: int,
    components: int,
    *,
    images: int = 16,
    epochs: int = 2,
    schemes: Sequence[Scheme] = STABLE,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16),
    device: str | torch.device | None = None,
) -> pd.DataFrame:
    images = whole_number("images", images, most=len(data.test.x))
    circuit = Circuit.random(image_tree(side, side), components).to(resolve_device(device, torch.device("cpu")))
    fit(circuit, centre(data.train.x, side), epochs=epochs, progress=False)
    found = examine(circuit, centre(data.test.x[:images], side), schemes, dtypes, gradients=False, source=data.label)
    return found.root.assign(side=side, components=components, depth=len(circuit.layers))
