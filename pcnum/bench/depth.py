"""How time and memory grow with the depth of a circuit, on hidden Markov chains."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pcnum
from pcnum.bench.fresh import call_fresh, rise_in_memory
from pcnum.bench.report import stages, stamp
from pcnum.bench.workload import CPU
from pcnum.circuit.circuit import Arrays
from pcnum.circuit.limits import whole_number

LEAVES = ("categorical", "gaussian")
INPUTS = 4


def depth_scaling(steps: Sequence[int] = (2_000, 20_000), *, states: int = 2, progress: bool = True) -> pd.DataFrame:
    """Measure every main function on chains of several lengths, each chain in a process of its own.

    Times are the processor's, so other programs disturb them little.

    Args:
        steps: The lengths of the chains. A chain has one layer for each step.
        states: The number of hidden states.
        progress: Whether to show a progress bar.
    Returns:
        A row for each kind of leaf, length and operation. `growth` is its `value` over that for the first length, and
        `expected` is what linear growth would make it.
    Example:
        >>> pcnum.bench.depth_scaling([4], progress=False)["task"].unique().tolist()
        ['categorical chain', 'gaussian chain']
    """
    lengths = [whole_number("steps", length, least=2) for length in steps]
    if not lengths:
        raise ValueError("steps must hold at least one length of chain")
    states, rows = whole_number("states", states), []
    plan = [(leaves, length) for leaves in LEAVES for length in lengths]
    for leaves, length in stages(plan, lambda stage: "{} chain of {:,}".format(*stage), progress):
        rows += call_fresh(CPU, measure_chain, leaves, length, states)
    table = pd.DataFrame(rows)
    table["growth"] = table["value"] / table.groupby(["task", "operation"])["value"].transform("first")
    table["expected"] = table["variables"] / lengths[0]
    return stamp(table, CPU).assign(source="random chains and inputs")


def measure_chain(leaves: str, steps: int, states: int) -> list[dict[str, Any]]:
    """The seconds of each operation, and how far they all raise the process's peak memory."""
    found: list[tuple[str, str, float]] = []

    def time_all(length: int) -> None:
        found.clear()
        with tempfile.TemporaryDirectory() as folder:
            for name, call in operations(leaves, length, states, Path(folder)).items():
                began = time.process_time()
                call()
                found.append((name, "s", time.process_time() - began))

    time_all(2)  # so that no measurement includes an import or a compilation
    memory = rise_in_memory(CPU, lambda: time_all(steps))["value"]
    common = {"task": f"{leaves} chain", "components": states, "variables": steps}
    return [
        common | {"operation": name, "unit": unit, "value": value}
        for name, unit, value in [*found, ("peak memory", "MB", memory)]
    ]


def operations(leaves: str, steps: int, states: int, folder: Path) -> dict[str, Callable[[], Any]]:
    """What is measured, by name."""
    arrays, file = chain(leaves, steps, states), folder / "chain.safetensors"
    circuit, rng = pcnum.Circuit.from_arrays(*arrays).float(), np.random.default_rng(1)
    x = rng.integers(2, size=(INPUTS, steps)) if leaves == "categorical" else rng.normal(size=(INPUTS, steps))
    calls: dict[str, Callable[[], Any]] = {
        "from_arrays": lambda: pcnum.Circuit.from_arrays(*arrays),
        "to_arrays": circuit.to_arrays,
        "save": lambda: circuit.save(file),
        "load": lambda: pcnum.Circuit.load(file),
        "state dict": lambda: circuit.load_state_dict(circuit.state_dict()),
        "gradient, plain path": lambda: circuit(x, path="plain").sum().backward(),
        "gradient, fast path": lambda: circuit(x, path="fast").sum().backward(),
        "sample": lambda: pcnum.sample(circuit, INPUTS),
        "error_bound": lambda: pcnum.error_bound(circuit, x, pcnum.NoFlo()),
        "mpmath reference": lambda: pcnum.reference_log_likelihood(circuit, x),
        "certified reference": lambda: pcnum.certified_log_likelihood(circuit, x),
        "probe": lambda: pcnum.probe(circuit, x, [pcnum.NoFlo()], [torch.float32]),
        "fit, one epoch": lambda: pcnum.fit(circuit, x, epochs=1, validation=0, progress=False),
    }
    if leaves == "gaussian":
        del calls["gradient, fast path"]
    return calls


def chain(leaves: str, steps: int, states: int) -> Arrays:
    """A random hidden Markov model, as the arguments of `Circuit.from_arrays`. Step t multiplies by variable t.

    Example:
        >>> pcnum.Circuit.from_arrays(*pcnum.bench.depth.chain("gaussian", steps=3, states=2)).scopes()[3:]
        [[0], [0, 1], [0, 1, 2]]
    """
    rng = np.random.default_rng(0)
    emissions: Any = rng.dirichlet([5, 5], (steps, states))
    if leaves == "gaussian":
        shape = (steps, states, 1)
        emissions = pcnum.Gaussians(np.arange(steps)[:, None], rng.normal(size=shape), rng.uniform(0.5, 2, shape))
    layers: list[tuple[Any, ...]] = []
    for step in range(steps):
        children = [step, steps + step - 1] if step else [step]
        outputs = 1 if step == steps - 1 else states
        layers.append((np.array([children]), rng.dirichlet([5] * states, (1, outputs))))
    return emissions, layers
