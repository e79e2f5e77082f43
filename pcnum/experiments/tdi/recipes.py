"""The ways to start and train a RAT-SPN classifier."""

from collections.abc import Sequence
from typing import Any

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of
from pcnum.circuit.ratspn import rat_spn

VALIDATION = 0.05
RECIPES: dict[str, dict[str, Any]] = {"ours": {}, "authors": {"lr": 1e-3, "leaf_lr": 1e-3, "anneal": False}}


def prepare(
    recipe: str, shape: Sequence[int], classes: int, sums: int, p: float, seed: int
) -> tuple[Circuit, dict[str, Any]]:
    """The recipe's untrained circuit, and its options for `fit_classifier` under dropout at the rate `p`."""
    options = {"p": p, "masks": "node", "validation": VALIDATION, "seed": seed}
    options |= RECIPES[one_of("recipe", recipe, RECIPES)]
    return rat_spn(shape, classes, sums=sums, leaves=sums, seed=seed), options
