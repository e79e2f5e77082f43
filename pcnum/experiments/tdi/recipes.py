"""The ways to start and train a RAT-SPN classifier.

`ours` is the defaults. `tdi` is the training of the TDI paper and its code, and `tdi-script` is the same at the rate of
the authors' public script. `authors` has the paper's rate and nothing else of theirs, and stays for stored results.
"""

from collections.abc import Sequence
from typing import Any

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of
from pcnum.circuit.ratspn import rat_spn

VALIDATION = 0.05
AS_PUBLISHED = ("tdi", "tdi-script")
RATES = {"authors": 1e-3, "tdi": 1e-3, "tdi-script": 1e-2}
RECIPES = ("ours", *RATES)


def prepare(
    recipe: str, shape: Sequence[int], classes: int, sums: int, p: float, seed: int
) -> tuple[Circuit, dict[str, Any]]:
    """The recipe's untrained circuit, and its options for `fit_classifier` under dropout at the rate `p`."""
    one_of("recipe", recipe, RECIPES)
    init, options = "narrow", dict[str, Any](p=p, masks="node", validation=VALIDATION, seed=seed)
    if recipe in RATES:
        options.update(lr=RATES[recipe], leaf_lr=RATES[recipe], anneal=False)
    if recipe in AS_PUBLISHED:
        init = "tdi"
        # Their code takes a logarithm on every edge, so it loses no product when dropout takes the largest.
        options.update(shared=False, hide=0.0, leaf_dropout=p, validation=0.0, scheme=ExtendedRange())
    return rat_spn(shape, classes, sums=sums, leaves=sums, seed=seed, init=init), options
