"""What a pattern of wrong results suggests. These are guesses, and no verdict rests on them."""

import math
from functools import partial

import numpy as np
import torch

from pcnum.arithmetic.precision import DTYPES, FORMATS, dtype_name
from pcnum.referee.audit.grades import Case

RANDOM = "Something is random, or kept between calls: is dropout still on?"
LEAK = "Inputs leak into each other: a maximum, a mean or a reshape runs over the batch axis."
WEIGHTS_CURE = (
    "Normalised weights that are kept in float32 would do this, and so would a tiny epsilon or one step in float32. "
    "To tell them apart, convert the weights to the dtype that is asked for, and normalise them after that."
)


def floor_cause(level: float) -> str:
    return f"A clamp, an epsilon inside a logarithm, or a finite stand-in for -inf. {known_level(level)}".strip()


def known_level(level: float) -> str:
    """What a floor is, if it is a number that programmers choose."""
    near = partial(math.isclose, level, rel_tol=1e-6)
    for dtype in DTYPES:
        facts, name = FORMATS[dtype], dtype_name(dtype)
        if near(math.log(facts.smallest_normal)):
            known = " libcirkit 0.3.1 clamps every layer there." if dtype == torch.float64 else ""
            return f"The level is the logarithm of {name}'s smallest normal number.{known}"
        if near(math.log(2 * facts.unit_roundoff)):
            return f"The level is the logarithm of {name}'s epsilon."
    return next((f"The level is log 1e-{power}." for power in range(1, 324) if near(-power * math.log(10))), "")


def wrong_cause(case: Case, wrong: np.ndarray) -> str:
    circuit = case.results.circuit
    usable = np.isfinite(case.value) & np.isfinite(case.truth)
    value, truth, allowed = case.value[usable], case.truth[usable], case.tolerance[usable]
    if not any(observed.all() for observed in case.results.judged.observed[wrong.any(1)]):
        return "Only inputs with missing variables are wrong. Where `observed` is False, a leaf must be exactly 1."
    if (case.value[wrong] == -math.inf).all():
        return "A possible input is given probability 0: a wrong index or mask, or weights that were cut off."
    if len(np.unique(truth)) > 2:
        factors = {
            "The sign is reversed: this is a loss, not a log-likelihood.": -1,
            "The logarithm is to base 2.": 1 / math.log(2),
            "The logarithm is to base 10.": 1 / math.log(10),
            "It is divided by the number of variables.": 1 / circuit.variables,
            "These are bits per dimension, not log-likelihoods.": -1 / (circuit.variables * math.log(2)),
        }
        for cause, factor in factors.items():
            if (np.abs(value - factor * truth) <= 2 * allowed).all():
                return cause
        if (truth < 700).all() and np.allclose(value, np.exp(truth), 1e-3, 1e-30):
            return "These are probabilities, not their logarithms."
        offset = np.median(value - truth)
        if (np.abs(value - truth - offset) <= 2 * allowed.max()).all() and abs(offset) > 4 * allowed.max():
            return f"Every result is off by {offset:+.6g}: a normalising constant is missing, or counted twice."
    if (case.error[wrong] > 0).all():
        cause = "It is only ever too high, so it creates mass: an epsilon, a factor left out, or unnormalised weights."
        merges = any(arity > 2 for layer in circuit.layers for arity, _ in layer.groups) and circuit.short_form
        if merges and np.median(case.error[wrong]) > 0.01:
            cause += " Look at the products of three or more children, too."
        return cause
    if (case.error[wrong] < 0).all():
        return "It is only ever too low, so it loses mass: terms left out of a sum, or a factor taken twice."
    return (
        "It computes another function: check the order of variables, children and categories, and each matrix's axes."
    )
