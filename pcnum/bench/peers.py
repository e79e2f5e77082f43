"""A pcnum circuit rebuilt in other libraries, at their fastest settings: libcirkit, and KLay (Maene et al., 2025)."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pcnum
from pcnum.arithmetic.precision import strict
from pcnum.bench.contestants import Contestant, Step
from pcnum.bench.turns import Row
from pcnum.bench.workload import CATEGORIES, CPU, LEARNING_RATE, Workload
from pcnum.circuit.layers import MixtureLayer
from pcnum.circuit.limits import require_memory
from pcnum.referee.timing import timed

CIRKIT, SMALLEST_BLOCK = "0.2.1", 50
KLAY_BLOCKS = (4, 16, 64)
KLAY_SETTINGS = (("log", torch.float32), ("real", torch.float64))  # the real semiring underflows in float32


def has_cirkit() -> bool:
    """Whether libcirkit is installed. Any other version than the known one is an error."""
    try:
        found = metadata.version("libcirkit")
    except metadata.PackageNotFoundError:
        return False
    if found != CIRKIT:
        raise ValueError(
            f"the benchmark is against libcirkit {CIRKIT}, but libcirkit {found} is installed; "
            f"install libcirkit=={CIRKIT}, or leave cirkit out"
        )
    return True


@dataclass(eq=False)
class Cirkit(Contestant):
    """Folded and optimised CP-T layers in the log-sum-exp semiring, with torch's fused Adam.

    The leaves are a log-softmax, which is the same model as cirkit's default, the logarithm of a softmax, and faster.
    The structure is pcnum's, since cirkit's own quad tree has more regions wherever a side is odd.
    """

    compiled: bool = False
    patched: bool = False
    block: int = SMALLEST_BLOCK  # the images that it evaluates at once

    def obstacle(self) -> str | None:
        if not has_cirkit():
            return f"libcirkit {CIRKIT} is not installed"
        import_module("cirkit.pipeline")
        return None

    def build(self) -> int:
        from cirkit.pipeline import PipelineContext

        symbolic, tensors = _as_cirkit(self.work)
        context = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True)
        with torch.random.fork_rng(devices=[]):
            self.module = context.compile(symbolic).to(self.work.device, torch.float32)
        self.slots = list(map(context._compiler.state.retrieve_compiled_parameter, tensors))  # (tensor, fold) a region
        if self.compiled:
            torch.compiler.reset()  # or earlier sizes would use up the recompilations that torch allows
        self.forward = torch.compile(self.module, dynamic=False) if self.compiled else self.module
        self.adam = torch.optim.Adam(self.module.parameters(), LEARNING_RATE, fused=True)
        return sum(tensor.numel() for tensor in self.module.parameters())

    @torch.no_grad()
    def load(self, circuit: pcnum.Circuit) -> None:
        regions = (logits for table in circuit.tables for logits in table.logits)
        for (tensor, fold), logits in zip(self.slots, regions, strict=True):
            tensor()[fold].copy_(logits.T)

    @torch.no_grad()
    def evaluate(self, x: np.ndarray) -> Tensor:
        with self._normalised_once() if self.patched else nullcontext():
            return torch.cat([self._log_p(x[start : start + self.block]) for start in range(0, len(x), self.block)])

    def stepper(self, x: np.ndarray) -> Step:
        @torch.enable_grad()
        def step(rows: np.ndarray) -> float:
            loss = -self._log_p(x[rows]).mean()
            loss.backward()
            self.adam.step()
            self.adam.zero_grad()
            return loss.item()

        return step

    def train(self, x: np.ndarray, batch_size: int) -> None:
        half, step, self.block = len(x) // 2, self.stepper(x), batch_size
        for rows in np.split(np.arange(half), range(batch_size, half, batch_size)):
            step(rows)
        self.evaluate(x[half:])

    def tune(self, x: np.ndarray) -> Row:
        """Take the fastest of the blocks len(x), len(x) / 2, len(x) / 4 and so on that fit in memory."""
        work, blocks = self.work, [len(x)]
        while blocks[-1] >= 2 * SMALLEST_BLOCK:
            blocks.append(math.ceil(blocks[-1] / 2))
        if self.compiled:  # every size takes minutes to compile, so it gets a quarter, a sixteenth and so on
            blocks = blocks[2::2] or [len(x)]
        seconds: dict[int, float] = {}
        for block in reversed(blocks):
            try:  # a walk holds six times its leaves' values
                require_memory(6 * 4 * block * work.tree.variables * work.components, "a batch", work.device)
            except ValueError:
                if seconds:
                    break
            self.block = block
            with strict(work.device):
                if self.compiled or work.device.type == "cuda":
                    self.evaluate(x)  # there, a new shape has a cost of its own
                seconds[block] = timed(work.device, self.evaluate, x)[0]
        self.block = min(seconds, key=lambda block: seconds[block])
        return {"batch": self.block}

    @contextmanager
    def _normalised_once(self) -> Iterator[None]:
        """Stop cirkit from taking every softmax again for every batch. It has no setting for that."""
        graphs = [graph for layer in self.module.layers for graph in layer.params.values()]
        try:
            for graph in graphs:
                graph.forward = graph().detach
            yield
        finally:
            for graph in graphs:
                vars(graph).pop("forward", None)

    def _log_p(self, x: np.ndarray) -> Tensor:
        return self.forward(torch.from_numpy(x).to(self.work.device).flatten(1).long()).flatten()


def _as_cirkit(work: Workload) -> tuple[Any, list[Any]]:
    """cirkit's description of the circuit, and of each region's logits."""
    from cirkit.symbolic import circuit, initializers, layers, parameters
    from cirkit.utils.scope import Scope

    tree, width, tensors, leaves = work.tree, work.components, [], []

    def table(normalise: Any, *shape: int) -> Any:
        tensors.append(parameters.TensorParameter(*shape, initializer=initializers.UniformInitializer()))
        return parameters.Parameter.from_unary(normalise(shape), tensors[-1])

    for variable in range(tree.variables):
        logits = table(parameters.LogSoftmaxParameter, width, CATEGORIES)
        leaves.append(layers.CategoricalLayer(Scope([variable]), width, num_categories=CATEGORIES, logits=logits))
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


def klay_calls(circuit: pcnum.Circuit, x: Tensor, compiled: bool) -> dict[str, Any]:
    """A call for each of KLay's settings, in the blocks of inputs that suit it best."""
    graph, constants = _as_klay(circuit)
    calls = {}
    for semiring, dtype in KLAY_SETTINGS:
        literals = [torch.cat([side, constants.expand(len(x), -1)], 1) for side in (x.double(), 1 - x.double())]
        literals = [(side.log() if semiring == "log" else side).to(dtype) for side in literals]
        module = graph.to_torch_module(semiring, compile=False)
        tries = [partial(_in_blocks, module, literals, block, semiring) for block in KLAY_BLOCKS]
        best = min(tries, key=lambda call: timed(CPU, call)[0])
        name = f"KLay, {semiring}, {str(dtype).removeprefix('torch.')}"
        calls[name] = best
        if compiled:
            calls[f"{name}, compiled"] = partial(_in_blocks, torch.compile(module), *best.args[1:])
    return calls


def _in_blocks(module: Callable[..., Tensor], literals: list[Tensor], block: int, semiring: str) -> Tensor:
    found = torch.cat([module(*pair) for pair in zip(*(side.split(block) for side in literals), strict=True)])
    return found if semiring == "log" else found.log()


def _as_klay(circuit: pcnum.Circuit) -> tuple[Any, Tensor]:
    """KLay's circuit, and its weights. It has no constants, so each different weight but 1 is one more literal."""
    import klay

    (leaves, layers), graph = circuit.to_arrays(), klay.Circuit()
    if not (isinstance(leaves, pcnum.Categoricals) and (np.sort(leaves.probabilities) == [0, 1]).all()):
        raise ValueError("KLay takes circuits whose leaves are indicators of binary variables, such as PSDDs")
    signs = 2 * leaves.probabilities[:, 0, 1].astype(int) - 1
    nodes = [graph.literal_node(literal) for literal in (signs * (leaves.variables + 1)).tolist()]
    factors: list[list[Any]] = [[node] for node in nodes]  # of each product, so that a sum's weight can join them
    constants: dict[float, Any] = {}

    def product(children: list[Any], weight: float) -> list[Any]:
        if weight != 1 and weight not in constants:
            constants[weight] = graph.literal_node(circuit.variables + len(constants) + 1)
        return children + ([constants[weight]] if weight != 1 else [])

    def node(children: list[Any]) -> Any:
        return children[0] if len(children) == 1 else graph.and_node(children)

    for layer, (children, weights, *_) in zip(circuit.layers, layers, strict=True):
        for row, own in zip(children.reshape(len(children), -1).tolist(), weights[:, 0].tolist(), strict=True):
            if isinstance(layer, MixtureLayer):
                terms = [node(product(factors[child], w)) for child, w in zip(row, own, strict=True) if w]
                factors.append([terms[0] if len(terms) == 1 else graph.or_node(terms)])
            else:
                factors.append(product([node(factors[child]) for child in row if child >= 0], own[0]))
    graph.set_root(node(factors[-1]))
    return graph, torch.tensor(list(constants), dtype=torch.float64, device="cpu")
