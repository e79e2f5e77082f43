"""A circuit's shape, and where each scheme fails on it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

import pcnum
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import MixtureLayer
from pcnum.experiments.sweep import Job, Place

DTYPES = (torch.float64, torch.float32, torch.float16)


def shape(circuit: Circuit) -> pd.DataFrame:
    """Count a graph's nodes at each depth.

    Args:
        circuit: A circuit from `read_circuit` or `Graph`.
    Returns:
        A row for each `depth` and `kind`, which is "leaves", "products" or "sums", with its number of `nodes`.
    Example:
        >>> from pcnum.experiments.wild.published import shape
        >>> graph = pcnum.Graph()
        >>> shape(graph.circuit(graph.sum([graph.indicator(0, 0), graph.indicator(0, 1)]))).values.tolist()
        [[0, 'leaves', 2], [1, 'sums', 1]]
    """
    kinds = ["leaves", *("sums" if isinstance(layer, MixtureLayer) else "products" for layer in circuit.layers)]
    table = pd.DataFrame({"depth": circuit.depths(), "kind": kinds, "nodes": np.diff(circuit.starts)})
    return table.groupby(["depth", "kind"], as_index=False).sum()


@torch.no_grad()
def failures(circuit: Circuit, x: Any, probed: pd.DataFrame) -> pd.DataFrame:
    """Sum up each scheme and dtype on one circuit.

    Args:
        circuit: The circuit.
        x: Inputs, all of which are held against the default in float64.
        probed: What `probe` gave on some of them.
    Returns:
        A row for each scheme and dtype. `lost` is the share of `x` whose log p is not finite though the truth is, and
        `max_finite_error` is the largest error on the others. `first_failed_depth` is from the probe.
    Example:
        >>> from pcnum.experiments.wild.published import failures
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-50]]], [([[0]], [[[1.0]]])])
        >>> table = pcnum.probe(circuit, [[1]], [pcnum.Linear()], [torch.float32])
        >>> failures(circuit, [[0], [1]], table)[["lost", "first_failed_depth"]].values.tolist()
        [[0.5, 0.0]]
    """
    truth, rows = pcnum.log_likelihood(circuit, x, dtype=torch.float64), []
    schemes = {scheme.name: scheme for scheme in (*pcnum.SCHEMES, pcnum.ExtendedRange())}
    for (name, dtype), layers in probed.groupby(["scheme", "dtype"], sort=False):
        found = pcnum.log_likelihood(circuit, x, schemes[str(name)], getattr(torch, str(dtype)))
        errors = (found - truth)[found.isfinite()].abs()
        row = {
            "scheme": name,
            "dtype": dtype,
            "lost": float((truth.isfinite() & ~found.isfinite()).double().mean()),
            "max_finite_error": float(errors.max()) if len(errors) else np.nan,
            "first_failed_depth": layers["depth"][layers["failure"] != "none"].min(),
        }
        rows.append(row)
    mass = pcnum.log_likelihood(circuit, np.zeros((1, circuit.variables)), observed=np.zeros(circuit.variables, bool))
    sizes = {"variables": circuit.variables, "nodes": circuit.starts[-1], "depth": circuit.depths()[-1]}
    return pd.DataFrame(rows).assign(**sizes, log_mass=mass.item(), mean_log_p=truth.mean().item())


@dataclass(frozen=True)
class Wild(Job):
    """`failures` on draws from a published circuit, of which the first `probed` are probed."""

    table: ClassVar[str] = "wild"
    circuit: str
    draws: int = 200
    probed: int = 4

    def check_data(self) -> None:
        pcnum.fetch_circuit(self.circuit)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        circuit = pcnum.read_circuit(pcnum.fetch_circuit(self.circuit))
        x = pcnum.sample(circuit, self.draws)
        circuit.to(place.device)
        probed = pcnum.probe(circuit, x[: self.probed], dtypes=DTYPES, gradients=False)
        return {self.table: failures(circuit, x, probed).assign(source="Draws from each circuit")}
