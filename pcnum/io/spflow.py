"""A model of SPFlow 1.1 as a pcnum circuit. It reads the modules' wiring and weights, and imports nothing.

A module's output is [batch, features, channels, repetitions]. Here it is an array [features, repetitions] of nodes,
whose components are the channels.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pcnum.circuit import nodes
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.nodes import Node, weighted
from pcnum.circuit.weights import SIGNED

_LEAVES = ("Normal", "Bernoulli", "Binomial", "Categorical", "Histogram")
_SUMS = ("Sum", "RepetitionMixingLayer", "ElementwiseSum", "EinsumLayer", "LinsumLayer")
_PRODUCTS = ("Product", "ElementwiseProduct", "OuterProduct", "Factorize")
_SPLITS = ("SplitConsecutive", "SplitInterleaved", "SplitByIndex")
_MODELS = ("RatSPN", "Einet")


def from_spflow(model: Any, *, image_shape: tuple[int, int] | None = None) -> Circuit:
    """The same distribution as a float64 circuit, with SPFlow's weights normalised in float64.

    It takes a `RatSPN`, an `Einet`, what `learn_spn` returns, and other models of the same modules. The leaves may be
    Normal, Bernoulli, Binomial, Categorical or Histogram. Any other module is refused by its name.

    Args:
        model: A module of SPFlow 1.1 whose output has one feature and one repetition. Its channels become the heads.
        image_shape: (height, width), if the variables are pixels.
    Returns:
        The circuit, on the CPU.
    Example:
        >>> from spflow.meta import Scope
        >>> from spflow.modules.leaves import Normal
        >>> from spflow.modules.products import Product
        >>> from spflow.modules.sums import Sum
        >>> pcnum.from_spflow(Sum(Product(Normal(Scope([0, 1]), out_channels=3)), out_channels=1)).variables
        2
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "out_shape"):
        raise ValueError(
            f"expected a module of SPFlow 1.1, not a {type(model).__name__}. For a model of SPFlow 0.x, save the text "
            "that spn_to_str_ref_graph gives as a .spn file, and use read_circuit"
        )
    outputs: dict[Any, Any] = {}
    stack = [model]
    while stack:
        module = stack[-1]
        inputs = _inputs(module)
        waiting = [child for child in inputs if child not in outputs]
        stack += waiting
        if not waiting and stack.pop() not in outputs:
            name = f"{type(module).__name__} (module {len(outputs)})"
            with torch.no_grad():
                outputs[module] = _convert(module, name, [outputs[child] for child in inputs])
    root = outputs[model]
    if np.shape(root) != (1, 1):
        raise ValueError(
            f"the model's output has the features and repetitions {list(np.shape(root))}, and a circuit has one root; "
            "put a Product over the features, and a RepetitionMixingLayer over the repetitions"
        )
    return nodes.from_model(root[0, 0], image_shape, pack=False)


def _inputs(module: Any) -> list[Any]:
    kind, known = type(module).__name__, (*_MODELS, *_SUMS, *_PRODUCTS, "Cat", *_SPLITS, *_LEAVES)
    if not type(module).__module__.startswith("spflow.") or kind not in known:
        reason = SIGNED if "Signed" in kind or "SOCS" in kind or "SOS" in kind else f"pcnum knows {', '.join(known)}"
        raise ValueError(f"cannot convert {kind}; {reason}")
    if kind in _LEAVES:
        return []
    inputs = module.root_node if kind in _MODELS else module.inputs
    return list(inputs) if isinstance(inputs, list | torch.nn.ModuleList) else [inputs]


def _convert(module: Any, name: str, inputs: list[Any]) -> Any:
    """The module's nodes. A split gives a list of such arrays, which its parent takes as several inputs."""
    kind = type(module).__name__
    if kind in _LEAVES:
        return _leaves(module, name)
    if kind in _MODELS:
        return inputs[0]
    if kind in _SPLITS:
        return _split(module, name, inputs[0])
    inputs = [part for given in inputs for part in (given if isinstance(given, list) else [given])]
    if kind == "Cat" and module.dim != 2:
        return np.concatenate(inputs, 0 if module.dim == 1 else 1)
    if kind == "Product":
        return _each((1, inputs[0].shape[1]), lambda _, r: _product(name, inputs[0][:, r]))
    if kind == "Factorize":
        parts = module.indices.cpu().numpy() > 0  # [features in, features out, repetitions]
        below = np.broadcast_to(inputs[0], parts[:, 0].shape)
        return _each(parts.shape[1:], lambda f, r: _product(name, below[parts[:, f, r], r]))
    joined = np.stack(np.broadcast_arrays(*inputs), 2)  # [features, repetitions, inputs]
    if kind in ("Cat", "ElementwiseProduct", "OuterProduct"):
        combine = {"Cat": _side_by_side, "ElementwiseProduct": _product, "OuterProduct": _outer}[kind]
        return _each(joined.shape[:2], lambda f, r: combine(name, joined[f, r]))
    return _sums(module, name, joined)


def _sums(module: Any, name: str, joined: np.ndarray) -> np.ndarray:
    kind, logits = type(module).__name__, module.logits.detach().cpu().double()
    if kind == "RepetitionMixingLayer":
        table = _softmax(name, logits, 2)  # [features, channels, repetitions]
        return _each((len(table), 1), lambda f, _: _mix(name, joined[f, :, 0], table[f, :, None]))
    if kind == "ElementwiseSum":
        table = _softmax(name, logits, 3)  # [features, channels, outputs, inputs, repetitions]
        joined = np.broadcast_to(joined, (len(table), table.shape[4], table.shape[3]))
        return _each(joined.shape[:2], lambda f, r: _mix(name, joined[f, r], table[f, ..., r]))
    # Each becomes [features, repetitions, outputs, inputs].
    logits = logits.permute(0, 3, 2, 1) if kind == "Sum" else logits.flatten(3).transpose(1, 2)
    table, combine = _softmax(name, logits, 3), _outer if kind == "EinsumLayer" else _product
    shape = np.broadcast_shapes(table.shape[:2], joined.shape[:2])
    table, joined = (np.broadcast_to(array, (*shape, *array.shape[2:])) for array in (table, joined))
    return _each(shape, lambda f, r: weighted(name, combine(name, joined[f, r]), table[f, r]))


def _softmax(name: str, logits: torch.Tensor, axis: int) -> np.ndarray:
    return nodes.from_logs(name, logits, lambda logs: logs.softmax(axis))


def _each(shape: Sequence[int], make: Any) -> np.ndarray:
    return np.array([[make(feature, repetition) for repetition in range(shape[1])] for feature in range(shape[0])])


def _split(module: Any, name: str, below: np.ndarray) -> list[np.ndarray]:
    if module.dim != 1:
        raise ValueError(f"cannot convert {name}: it splits along the axis {module.dim}, and not along the features")
    if type(module).__name__ == "SplitByIndex":
        return [below[index.tolist()] for index in module._gather_indices]
    count = module.num_splits
    if type(module).__name__ == "SplitInterleaved":
        return [below[first::count] for first in range(count)]
    return np.split(below, range(len(below) // count, len(below), len(below) // count))


def _product(name: str, children: Any) -> Node:
    """A child with one channel serves every channel."""
    if not len(children):
        raise ValueError(f"cannot convert {name}: one of its products has no variable, so its depth is too large")
    width = max(child.width for child in children)
    factors = [weighted(name, child, np.ones((width, 1))) if child.width < width else child for child in children]
    return factors[0] if len(factors) == 1 else Node(name, width, "elementwise", factors)


def _outer(name: str, children: Any) -> Node:
    return _joined(name, "outer", children)


def _side_by_side(name: str, children: Any) -> Node:
    return _joined(name, "mixture", children)


def _joined(name: str, kind: str, children: Any) -> Node:
    """These kinds need children of one width. Narrower ones repeat a channel, and weights select what was there."""
    widths = np.array([child.width for child in children])
    width, real = int(widths.max()), np.arange(widths.max()) < widths[:, None]
    kept = real.ravel() if kind == "mixture" else np.all(np.meshgrid(*real, indexing="ij"), 0).ravel()
    padded = [
        child if child.width == width else weighted(name, child, np.eye(child.width)[np.arange(width) % child.width])
        for child in children
    ]
    node = Node(name, len(kept), kind, padded)
    return node if kept.all() else weighted(name, node, np.eye(len(kept))[kept])


def _mix(name: str, children: Any, weights: np.ndarray) -> Node:
    """Sums of one channel from each child, under weights [channels, outputs, children]."""
    channels = len(weights)
    whole = [weighted(name, child, np.ones((channels, 1))) if child.width < channels else child for child in children]
    table = weights[..., None] * np.eye(channels)[:, None, None]
    return weighted(name, _side_by_side(name, whole), table.reshape(channels * weights.shape[1], -1))


def _leaves(module: Any, name: str) -> np.ndarray:
    if module.is_conditional:
        raise ValueError(f"cannot convert {name}: a network computes its parameters from other variables")
    kind, wide = type(module).__name__, copy.deepcopy(module).cpu().double()
    given = {key: value.detach() for key, value in wide.params().items()}  # [features, channels, repetitions, ...]
    shape = next(iter(given.values())).shape if kind == "Normal" else given["logits"].shape

    def leaf(feature: int, repetition: int) -> Node:
        variable = int(module.scope.query[feature])
        own = {key: value.expand(shape)[feature, :, repetition] for key, value in given.items()}
        if kind == "Normal":
            return nodes.gaussian_node(name, variable, own["loc"].numpy(), own["scale"].square().numpy())
        if kind == "Categorical":
            return nodes.categorical_node(name, variable, _softmax(name, own["logits"], 1))
        if kind == "Histogram":
            masses = _softmax(name, own["logits"], 1)
            return nodes.histogram_node(name, variable, wide.bin_edges.numpy(), masses, False)
        p, q = (nodes.from_logs(name, sign * own["logits"], torch.sigmoid) for sign in (1, -1))
        if kind == "Bernoulli":
            return nodes.categorical_node(name, variable, np.stack([q, p], 1))
        trials = own["total_count"].unique()
        if len(trials) > 1:
            raise ValueError(f"cannot convert {name}: the channels of variable {variable} differ in their total_count")
        return nodes.binomial_node(name, variable, int(trials), p, q)

    return _each((shape[0], shape[2]), leaf)
