"""The kinds of leaf. A new one is a subclass of `Leaves`, its line in `KINDS`, and its twin in the reference."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pcnum.circuit.leaves.base import Leaves
from pcnum.circuit.leaves.binomial import BinomialLeaves, Binomials
from pcnum.circuit.leaves.categorical import CategoricalLeaves, CategoricalRegions, Categoricals
from pcnum.circuit.leaves.gaussian import GaussianLeaves, Gaussians, StandardisedLeaves
from pcnum.circuit.leaves.histogram import HistogramLeaves, Histograms
from pcnum.circuit.leaves.mixed import MixedLeaves, shares

__all__ = ["Binomials", "Categoricals", "Gaussians", "Histograms"]

KINDS: list[type[Leaves]] = [CategoricalLeaves, CategoricalRegions, GaussianLeaves, BinomialLeaves, HistogramLeaves]


def leaves_from_arrays(given: Any) -> Leaves:
    """From an array of probabilities, from one kind's arrays, or from a list of those."""
    named = {kind.arrays_type: kind for kind in KINDS if kind is not CategoricalLeaves}
    if type(given) in named:
        given = [given]
    if not isinstance(given, list | tuple) or not any(type(arrays) in named for arrays in given):
        return CategoricalLeaves.from_arrays(given, 0)
    parts: list[Leaves] = []
    for arrays in given:
        if type(arrays) not in named:
            choices = ", ".join(f"pcnum.{choice.__name__}" for choice in named)
            raise ValueError(f"a list of leaves holds {choices}, and not a {type(arrays).__name__}")
        parts.append(named[type(arrays)].from_arrays(arrays, sum(len(part.logits) for part in parts)))
    return parts[0] if len(parts) == 1 else MixedLeaves(parts)


def restore_leaves(kind: str, logits: Tensor, correction: Tensor | None, settings: Mapping[str, Any]) -> Leaves:
    """The leaves that had this `kind` and these `settings()`."""
    classes: dict[str, Any] = {known.kind: known for known in KINDS + [StandardisedLeaves]}
    if kind in classes:
        return classes[kind](logits, correction, **settings)
    if kind != MixedLeaves.kind:
        raise ValueError(f"this release does not know leaves of the kind {kind!r}")
    names, shapes, owns = zip(*settings["parts"], strict=True)
    corrections = [None] * len(names) if correction is None else shares(correction, shapes)
    return MixedLeaves(list(map(restore_leaves, names, shares(logits, shapes), corrections, owns)))
