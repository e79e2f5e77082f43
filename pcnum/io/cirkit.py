"""A compiled libcirkit circuit as a pcnum circuit. It reads the layers' wiring and weights, and imports nothing."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pcnum.circuit import nodes
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.nodes import Node
from pcnum.circuit.weights import SIGNED, unnormalised

_INPUTS = ("TorchCategoricalLayer", "TorchGaussianLayer", "TorchBinomialLayer", "TorchEmbeddingLayer")
_PRODUCTS = {"TorchHadamardLayer": "elementwise", "TorchKroneckerLayer": "outer"}
_SUMS = {"TorchSumLayer": "elementwise", "TorchCPTLayer": "elementwise", "TorchTuckerLayer": "outer"}


def from_cirkit(compiled: Any, *, image_shape: tuple[int, int] | None = None) -> Circuit:
    """The same distribution as a float64 circuit, with cirkit's parameter graphs evaluated in float64.

    It takes any mix of categorical, Gaussian, Binomial and embedding inputs under `cp`, `cp-t`, `tucker` and mixing
    layers, folded and optimised or not. Weights that are not normalised stay as they are. A negative weight, or any
    other layer, is refused by its name.

    Args:
        compiled: What `cirkit.pipeline.compile` returns.
        image_shape: (height, width), if the variables are pixels.
    Returns:
        The circuit, on the CPU.
    Example:
        >>> from cirkit.pipeline import compile
        >>> from cirkit.templates import data_modalities, utils
        >>> softmax = utils.Parameterization(activation="softmax", initialization="normal")
        >>> symbolic = data_modalities.image_data(
        ...     (1, 2, 2), "quad-tree-2", input_layer="categorical", num_input_units=2,
        ...     sum_product_layer="cp", num_sum_units=2, sum_weight_param=softmax,
        ... )
        >>> pcnum.from_cirkit(compile(symbolic)).variables
        4
    """
    if not hasattr(compiled, "address_book"):
        raise ValueError(
            f"expected a compiled cirkit circuit, not a {type(compiled).__name__}; use cirkit.pipeline.compile"
        )
    return nodes.from_model(_unfold(compiled), image_shape, pack=True)


def _unfold(compiled: Any) -> Node:
    """A node for each fold. The circuit's own address book routes their numbers, as it would route their values."""
    folds: list[Node] = []
    outputs: list[torch.Tensor] = []
    device = next(compiled.buffers()).device
    for place, (layer, given) in enumerate(compiled.address_book.lookup(outputs)):
        if layer is None:
            break
        kind = type(layer).__name__
        name, first = f"{kind} (layer {place})", len(folds)
        if not type(layer).__module__.startswith("cirkit.") or kind not in (*_INPUTS, *_PRODUCTS, *_SUMS):
            raise ValueError(
                f"cannot convert {name}; pcnum knows {', '.join((*_INPUTS, *_PRODUCTS, *_SUMS))}. "
                f"If this is a squared circuit: {SIGNED}"
            )
        if kind in _INPUTS:
            folds += _inputs(layer, name)
        else:
            weights = _checked(_evaluate(layer.weight), name) if kind in _SUMS else [None] * layer.num_folds
            ours = "mixture" if kind == "TorchSumLayer" and layer.arity > 1 else (_PRODUCTS | _SUMS)[kind]
            for row, table in zip(given[0].flatten(1).tolist(), weights, strict=True):
                folds.append(Node(name, layer.num_output_units, ours, [folds[number] for number in row], table))
        outputs.append(torch.arange(first, len(folds), device=device).view(-1, 1, 1))
    roots = [folds[number] for number in given[0].flatten().tolist()]
    if len(roots) > 1:
        raise ValueError(f"cannot convert {roots[1].name}: it is a second output layer, and a circuit has one root")
    return roots[0]


def _exp(parameter: Any, name: str) -> np.ndarray:
    return nodes.from_logs(name, torch.from_numpy(_evaluate(parameter)), torch.exp)


def _evaluate(parameter: Any) -> np.ndarray:
    with torch.no_grad():
        values = copy.deepcopy(parameter).cpu().double()()
    return values.detach().numpy()


def _inputs(layer: Any, name: str) -> Iterator[Node]:
    kind, variables = type(layer).__name__, layer.scope_idx[:, 0].tolist()
    if kind == "TorchGaussianLayer":
        means, variances = _evaluate(layer.mean), _evaluate(layer.stddev) ** 2
        masses = None if layer.log_partition is None else _exp(layer.log_partition, name)
        for fold, variable in enumerate(variables):
            node = nodes.gaussian_node(name, variable, means[fold], variances[fold])
            yield node if masses is None else nodes.weighted(name, node, np.diag(masses[fold]))
    elif kind == "TorchBinomialLayer":
        if layer.logits is None:
            p = _checked(_evaluate(layer.probs), name)
            q = 1 - p
        else:
            logits = torch.from_numpy(_evaluate(layer.logits))
            p, q = (nodes.from_logs(name, sign * logits, torch.sigmoid) for sign in (1, -1))
        for fold, variable in enumerate(variables):
            yield nodes.binomial_node(name, variable, layer.total_count, p[fold], q[fold])
    else:
        if kind == "TorchEmbeddingLayer":
            tables = _evaluate(layer.weight)
        else:
            tables = _evaluate(layer.probs) if layer.logits is None else _exp(layer.logits, name)
        for variable, table in zip(variables, _checked(tables, name), strict=True):
            yield nodes.categorical_node(name, variable, table)


def _checked(weights: np.ndarray, name: str) -> np.ndarray:
    if weights.dtype.kind == "c" or (weights < 0).any():
        raise ValueError(
            f"cannot convert {name}: some of its weights are negative or complex. {SIGNED}. A circuit whose weights "
            "pass through a softmax, an exponential or a clamp at 0 converts, but it is another model"
        )
    if not np.isfinite(weights).all():
        raise ValueError(f"cannot convert {name}: some of its weights are not finite")
    if weights.ndim < 3 or unnormalised(weights).any():
        return weights
    return weights / weights.sum(2, keepdims=True)  # which mends a sum that is 1 only to float32's accuracy
