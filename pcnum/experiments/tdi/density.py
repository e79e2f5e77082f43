"""Dropout variance as an outlier score for a density circuit."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.circuit.circuit import Circuit
from pcnum.experiments.sweep import Place, train_once
from pcnum.experiments.tdi.outliers import Pair
from pcnum.experiments.tdi.run import MASKS, MONTE_CARLO, PASSES, PLAIN, TDI, TDI_EXACT
from pcnum.uncertainty import scores

SCORES = {
    PLAIN: "-log p",
    TDI: "log(1 + Var / mean²)",
    TDI_EXACT: "log(1 + Var / mean²)",
    MONTE_CARLO: "Var log p",
}


@dataclass(frozen=True)
class DensityScores(Pair):
    """An image circuit with `sums` components, trained by `fit` without dropout. A higher score flags an outlier."""

    table: ClassVar[str] = "density-scores"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        def fit(checkpoint: Path) -> tuple[Circuit, pd.DataFrame]:
            images = self.inlier_images("train")
            circuit = Circuit.random(pcnum.image_tree(28, 28), self.sums, seed=self.seed)
            return circuit, pcnum.fit(
                circuit,
                images.x,
                epochs=self.max_epochs,
                seed=self.seed,
                checkpoint=checkpoint,
                device=place.device,
                progress=place.progress,
            )

        circuit = train_once(
            f"image-{self.dataset}-{self.classes}-{self.sums}-{self.max_epochs}-{self.seed}", place, fit
        )
        sets = self.test_sets()
        inside, outside = (self._scores(circuit, images.x) for images in sets)
        rows = [
            {
                "method": method,
                "score": score,
                "roc_auc": scores.roc_auc(inside[method], outside[method]),
                "fpr_at_95": scores.false_positive_rate(inside[method], outside[method]),
                "median_in": float(inside[method].median()),
                "median_out": float(outside[method].median()),
            }
            for method, score in SCORES.items()
        ]
        return {self.table: pd.DataFrame(rows).assign(source=sets.source)}

    @torch.no_grad()
    def _scores(self, circuit: Circuit, x: Tensor) -> dict[str, Tensor]:
        ignored = pcnum.dropout_moments(circuit, x, self.p, MASKS, "ignored", torch.float32, root=False)
        exact = pcnum.dropout_moments(circuit, x, self.p, MASKS, "exact", torch.float32, root=False)
        passes = pcnum.dropout_samples(circuit, x, self.p, MASKS, PASSES, root=False, dtype=torch.float32)[..., 0]
        passes[passes.isinf()] = torch.nan  # a pass that cuts every path has no logarithm
        found = {
            PLAIN: -pcnum.log_likelihood(circuit, x),
            TDI: ignored.log1p_relative_covariance,
            TDI_EXACT: exact.log1p_relative_covariance,
            MONTE_CARLO: (passes - passes.nanmean(0)).square().nanmean(0),
        }
        return {method: values.flatten().cpu() for method, values in found.items()}
