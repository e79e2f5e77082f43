"""The kernel for sparse circuits, beside the plain walk and KLay (Maene et al., ICLR 2025)."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.bench.report import stages, stamp
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import MixtureLayer
from pcnum.circuit.limits import whole_number
from pcnum.datasets.circuits import CIRCUITS
from pcnum.io.files import StrPath
from pcnum.referee.timing import quartiles, race, timed
from pcnum.reference.truth import true_log_likelihood

PSDDS = tuple(name for name in CIRCUITS if name.endswith(".psdd"))
_CPU = torch.device("cpu")
_SLOW_ROWS, _JUDGED = 64, 8  # the others' time for a row comes from so many, and every error from the first few
_KLAY_BLOCKS = (4, 16, 64)
_KLAY_SETTINGS = (("log", torch.float32), ("real", torch.float64))  # the real semiring underflows in float32


@torch.no_grad()
def sparse_speed(
    files: Sequence[StrPath] = (),
    *,
    rows: int = 1024,
    repeats: int = 5,
    compile_klay: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Time the log-likelihoods of draws from some circuits, on the CPU. KLay takes part if it is installed.

    Args:
        files: Circuits for `read_circuit`. KLay needs binary indicators for leaves. By default, the published PSDDs.
        rows: The number of inputs in a call of the kernel. The other contestants get at most 64.
        repeats: The number of timed turns for each contestant.
        compile_klay: Whether to try KLay under `torch.compile` too, which takes minutes.
        progress: Whether to show a progress bar.

    Returns:
        A row for each circuit and contestant. `value` is in ms for 1,000 inputs, `speedup` is the time of KLay's
        quickest setting over it, and `max_error` is in nats, against the certified reference.

    Example:
        >>> with open("coin.psdd", "w") as file:
        ...     print("psdd 1", "T 0 0 1 -1.0", sep="\\n", file=file)
        >>> pcnum.bench.sparse_speed(["coin.psdd"], rows=8, repeats=1, progress=False)["contestant"][0]
        'kernel'
    """
    rows, repeats, table = whole_number("rows", rows), whole_number("repeats", repeats), []
    paths = [Path(file) for file in files] or [pcnum.fetch_circuit(name) for name in PSDDS]
    for path in stages(paths, lambda path: path.name, progress):
        circuit = pcnum.read_circuit(path)
        x = pcnum.sample(circuit, min(rows, _SLOW_ROWS))
        many = x[torch.arange(rows) % len(x)]
        calls = {"kernel": partial(circuit, many), "plain": partial(circuit, x, path="plain")}
        if find_spec("klay"):
            calls |= _klay_calls(circuit, x, compile_klay)
        for call in calls.values():
            call()
        seconds, results = race(_CPU, {name: lambda _, f=call: f() for name, call in calls.items()}, [[None]] * repeats)
        truth = true_log_likelihood(circuit, x[:_JUDGED], None)
        times = {name: quartiles([1000 * each / len(results[name]) for each in seconds[name]]) for name in calls}
        klay = min((found["value"] for name, found in times.items() if name.startswith("KLay")), default=np.nan)
        for name, found in times.items():
            error = np.abs(truth.error_of(results[name][: len(truth.high)].double().reshape(-1, 1).numpy())).max()
            row = {"circuit": path.name, "contestant": name, "images": len(results[name]), **found}
            table.append(row | {"speedup": klay / found["value"], "max_error": error})
    return stamp(pd.DataFrame(table), _CPU).assign(source="Draws from each circuit")


def _klay_calls(circuit: Circuit, x: Tensor, compiled: bool) -> dict[str, Any]:
    """Each setting, in the blocks of inputs that suit it best."""
    graph, constants = _as_klay(circuit)
    calls = {}
    for semiring, dtype in _KLAY_SETTINGS:
        literals = [torch.cat([side, constants.expand(len(x), -1)], 1) for side in (x.double(), 1 - x.double())]
        literals = [(side.log() if semiring == "log" else side).to(dtype) for side in literals]
        module = graph.to_torch_module(semiring, compile=False)
        tries = [partial(_in_blocks, module, literals, block, semiring) for block in _KLAY_BLOCKS]
        best = min(tries, key=lambda call: timed(_CPU, call)[0])
        name = f"KLay, {semiring}, {str(dtype).removeprefix('torch.')}"
        calls[name] = best
        if compiled:
            calls[f"{name}, compiled"] = partial(_in_blocks, torch.compile(module), *best.args[1:])
    return calls


def _in_blocks(module: Callable[..., Tensor], literals: list[Tensor], block: int, semiring: str) -> Tensor:
    found = torch.cat([module(*pair) for pair in zip(*(side.split(block) for side in literals), strict=True)])
    return found if semiring == "log" else found.log()


def _as_klay(circuit: Circuit) -> tuple[Any, Tensor]:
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
