"""The paper's copy-paste: ignoring covariances, beside the exact variance of a graph whose shared nodes are copied."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

import pcnum
from pcnum.experiments.sweep import Job, Place


@dataclass(frozen=True)
class Copies(Job):
    """The root's Var / mean² under edge masks, in a random circuit whose `sums` middle sums share all their inputs."""

    table: ClassVar[str] = "copies"
    sums: int = 4
    p: float = 0.2
    seed: int = 0

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        rng, ones = np.random.default_rng(self.seed), np.ones(self.sums)
        leaves = rng.dirichlet([1, 1], (1, self.sums))
        lower, middle, root = (rng.dirichlet(ones, count) for count in (self.sums, self.sums, 1))
        graphs = {
            "shared": (lower, middle, root),
            "copied": (np.tile(lower, (self.sums, 1)), block_diag(*middle), root),
        }
        rows = []
        for graph, tables in graphs.items():
            circuit = pcnum.Circuit.from_arrays(leaves, [([[below]], [table]) for below, table in enumerate(tables)])
            for covariance in ("ignored", "exact"):
                moments = pcnum.dropout_moments(circuit, [[0]], self.p, "edge", covariance, device=place.device)
                variance = moments.relative_covariance.item()
                rows.append({"graph": graph, "covariance": covariance, "relative_variance": variance})
        return {self.table: pd.DataFrame(rows)}
