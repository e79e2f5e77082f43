"""A pcnum circuit rebuilt in libcirkit, layer for layer, at that library's fastest settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.bench.workload import CATEGORIES, LEARNING_RATE, Workload
from pcnum.circuit.circuit import Circuit

VERSION = "0.2.1"


def absence() -> str | None:
    """Why cirkit cannot run, if it is not installed. Any other version than the known one is an error."""
    try:
        found = metadata.version("libcirkit")
    except metadata.PackageNotFoundError:
        return f"libcirkit {VERSION} is not installed"
    if found != VERSION:
        raise ValueError(
            f"the benchmark is against libcirkit {VERSION}, but libcirkit {found} is installed; "
            f"install libcirkit=={VERSION}, or leave cirkit out"
        )
    return None


class Cirkit:
    """Folded and optimised CP-T layers in the log-sum-exp semiring, with torch's fused Adam.

    The leaves are a log-softmax, which is the same model as cirkit's default, the logarithm of a softmax, and faster.
    The structure is pcnum's, since cirkit's own quad tree has more regions wherever a side is odd.
    """

    def __init__(self, work: Workload, *, compiled: bool = False) -> None:
        from cirkit.pipeline import PipelineContext

        symbolic, tensors = _symbolic(work)
        context = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True)
        with torch.random.fork_rng(devices=[]):
            self.module = context.compile(symbolic).to(work.device, torch.float32)
        self.slots = list(map(context._compiler.state.retrieve_compiled_parameter, tensors))  # (tensor, fold) a region
        if compiled:
            torch.compiler.reset()  # or earlier sizes would use up the recompilations that torch allows
        self.forward = torch.compile(self.module, dynamic=False) if compiled else self.module
        self.adam = torch.optim.Adam(self.module.parameters(), LEARNING_RATE, fused=True)
        self.device = work.device

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.module.parameters())

    @torch.no_grad()
    def load(self, circuit: Circuit) -> None:
        regions = (logits for table in circuit.tables for logits in table.logits)
        for (tensor, fold), logits in zip(self.slots, regions, strict=True):
            tensor()[fold].copy_(logits.T)

    @torch.no_grad()
    def evaluate(self, x: np.ndarray, block: int) -> Tensor:
        return torch.cat([self._log_p(x[start : start + block]) for start in range(0, len(x), block)])

    @torch.enable_grad()
    def step(self, x: np.ndarray) -> float:
        loss = -self._log_p(x).mean()
        loss.backward()
        self.adam.step()
        self.adam.zero_grad()
        return loss.item()

    @contextmanager
    def normalised_once(self) -> Iterator[None]:
        """Stop cirkit from taking every softmax again for every batch. It has no setting for that."""
        graphs = [graph for layer in self.module.layers for graph in layer.params.values()]
        try:
            with torch.no_grad():
                for graph in graphs:
                    graph.forward = graph().detach
            yield
        finally:
            for graph in graphs:
                vars(graph).pop("forward", None)

    def _log_p(self, x: np.ndarray) -> Tensor:
        return self.forward(torch.from_numpy(x).to(self.device).flatten(1).long()).flatten()


def _symbolic(work: Workload) -> tuple[Any, list[Any]]:
    """cirkit's description of the circuit, and of each region's logits."""
    from cirkit.symbolic import circuit, initializers, layers, parameters
    from cirkit.utils.scope import Scope

    tree, width, tensors = work.tree, work.components, []

    def table(normalise: Any, *shape: int) -> Any:
        tensors.append(parameters.TensorParameter(*shape, initializer=initializers.UniformInitializer()))
        return parameters.Parameter.from_unary(normalise(shape), tensors[-1])

    leaves = [
        layers.CategoricalLayer(
            Scope([v]),
            width,
            num_categories=CATEGORIES,
            logits=table(parameters.LogSoftmaxParameter, width, CATEGORIES),
        )
        for v in range(tree.variables)
    ]
    regions = list(leaves)
    inputs: dict[Any, list[Any]] = {}
    for layer in tree.layers:
        outputs = 1 if layer is tree.layers[-1] else width
        for row in layer.tolist():
            children = [regions[child] for child in row if child >= 0]
            product = layers.HadamardLayer(width, arity=len(children))
            regions.append(layers.SumLayer(width, outputs, weight=table(parameters.SoftmaxParameter, outputs, width)))
            inputs |= {product: children, regions[-1]: [product]}
    return circuit.Circuit([*leaves, *inputs], inputs, regions[-1:]), tensors
