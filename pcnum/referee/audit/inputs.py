"""The inputs of an audit: the user's, extreme ones, every state or some that are hard, and draws from a circuit.

A fault may show only where one pixel is 255, or only far below the likely inputs, where the user's never are.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pcnum.arithmetic.completion import sample
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MAX_REAL

MAX_STATES = 2**16
_MOST_WORK = 2**35  # states × weights
DRAWS, _LEAST_NOISE, _MOST_NOISE, _MOST_RARE = 128, 16, 256, 2048  # inputs

GIVEN, EXTREME, DRAW, STATE, HARD, MASKED = "given", "extreme input", "draw", "state", "hard input", "masked input"


@dataclass(frozen=True)
class Inputs:
    """`x` and `observed` are shaped like the user's inputs, which come first. Each row has a `kind`."""

    x: np.ndarray
    observed: np.ndarray
    kind: np.ndarray
    masked: bool  # whether the candidate gets `observed`
    as_tensors: bool

    def __len__(self) -> int:
        return len(self.x)

    @property
    def complete(self) -> np.ndarray:
        return np.all(self.observed.reshape(len(self), -1), axis=1)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, x=self.x[rows], observed=self.observed[rows], kind=self.kind[rows])

    def rows_of(self, kind: str) -> np.ndarray:
        return np.flatnonzero(self.kind == kind)

    def name(self, row: int) -> str:
        kind = self.kind[row]
        if kind == GIVEN:
            return f"x[{row}]"
        if kind == STATE:
            return "the state " + " ".join(f"{value:g}" for value in self.x[row].ravel())
        return f"the audit's {kind} {row - self.rows_of(kind)[0]}"


def inputs_for(circuit: Circuit, x: Any, observed: Any, seed: int, as_tensors: bool) -> Inputs:
    evidence = Evidence(circuit, x, observed)
    evidence.require_inputs()
    circuit.check_parameters()
    rng, leaves = np.random.default_rng(seed), circuit.leaves
    sizes, draws = leaves.sizes, _draws(circuit, rng)
    if leaves.tabulated:
        tables = leaves.weights().cpu().numpy()  # [variables, categories, components]
        # A variable's last categories may be padding, which another library does not have.
        sizes = circuit.categories - (tables.sum(2)[:, ::-1] > 0).argmax(1)
        sizes[sizes == sizes.max()] = circuit.categories  # the widest have none
    own = {EXTREME: np.where(sizes > 0, [0 * sizes, sizes - 1], [draws.min(0), draws.max(0)]), DRAW: draws}
    work = sum(layer.logits.numel() for layer in circuit.layers)
    if sizes.all() and np.log2(sizes).sum() <= math.log2(min(MAX_STATES, _MOST_WORK / work)):
        own[STATE] = states(sizes)
    else:
        first = np.nan_to_num(evidence.codes(slice(0, 4)).numpy())
        own[HARD] = noise(first, sizes, 0 if sizes.all() else _typical_deviation(circuit), rng)
        if leaves.tabulated:
            own[HARD] = np.concatenate([_likely_and_rare(circuit, tables, sizes, rng), own[HARD]])
    masks = _masks(circuit.variables, rng)
    own[MASKED] = draws[rng.integers(len(draws), size=len(masks))]
    return joined(evidence, own, masks, sizes, as_tensors)


def joined(
    evidence: Evidence, own: dict[str, np.ndarray], masks: np.ndarray, sizes: np.ndarray, as_tensors: bool
) -> Inputs:
    """The user's inputs, then the audit's own. The masked ones come last, and only if the user's have a mask."""
    given, masked = evidence.x, evidence.observed is not None
    own = {kind: rows for kind, rows in own.items() if masked or kind != MASKED}
    made = _like(np.concatenate(list(own.values())), given.dtype, sizes)
    x = np.concatenate([given, made.reshape(-1, *given.shape[1:])])
    kind, observed = np.repeat([GIVEN, *own], [len(given), *map(len, own.values())]), np.ones(x.shape, bool)
    if evidence.observed is not None:
        observed[kind == GIVEN], observed[kind == MASKED] = evidence.observed, masks.reshape(-1, *given.shape[1:])
        # If one value, such as NaN, stands for every missing cell of the user's, it stands for the audit's too.
        fillers = np.unique(given[~evidence.observed])
        if len(fillers) == 1:
            x[~observed] = fillers[0]
    return Inputs(x, observed, kind, masked, as_tensors)


def _like(x: np.ndarray, kind: np.dtype, sizes: np.ndarray) -> np.ndarray:
    """`x` in the type of the user's inputs, if that holds it."""
    if sizes.all():
        return x.astype(kind if (x.astype(kind) == x).all() else np.int64)
    if kind.kind != "f" or sizes.max() > 1 / np.finfo(kind).eps:
        kind = np.dtype(np.float64)
    limit = min(MAX_REAL / 2, float(np.finfo(kind).max))
    return x.clip(-limit, limit).astype(kind)


def states(sizes: np.ndarray) -> np.ndarray:
    """Every state, as the digits of its number. `np.indices` takes too few variables."""
    place_values = sizes.prod() // sizes.cumprod()
    return np.arange(sizes.prod())[:, None] // place_values % sizes


def noise(
    typical: np.ndarray, sizes: np.ndarray, deviation: float | np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A discrete variable takes its values in turn. Any other moves from a typical row by 1, 4 or 16 deviations."""
    count = max(len(typical), _LEAST_NOISE, min(sizes.max(), _MOST_NOISE))
    turns = np.arange(count)[:, None].repeat(len(sizes), 1)
    categories = (rng.permuted(turns, axis=0) + rng.integers(sizes.clip(1))) % sizes.clip(1)
    moves = np.resize([1, 4, 16], (count, 1)) * deviation * rng.standard_normal(turns.shape)
    return np.where(sizes > 0, categories, np.resize(typical, turns.shape) + moves)


def _typical_deviation(circuit: Circuit) -> float:
    """The standard deviation of a median leaf over real variables."""
    leaves = circuit.leaves
    scopes, heights = leaves.scopes.cpu().numpy(), leaves.modes(leaves.weights()).heights.cpu().numpy()
    return 1 / (math.sqrt(2 * math.pi) * np.median(heights[(scopes >= 0) & (leaves.sizes[scopes] == 0)]))


def _draws(circuit: Circuit, rng: np.random.Generator) -> np.ndarray:
    """At least `DRAWS` draws [rows, variables], from the heads in turn."""
    each = math.ceil(DRAWS / circuit.heads)
    seeds = rng.integers(2**31, size=circuit.heads).tolist()
    draws = [sample(circuit, each, seed=seed, head=head).cpu().numpy() for head, seed in enumerate(seeds)]
    return np.stack(draws, 1).reshape(-1, circuit.variables)


def _masks(variables: int, rng: np.random.Generator) -> np.ndarray:
    """Nothing observed, one variable observed, one missing, and random shares."""
    one = rng.integers(variables, size=(4, 1)) == np.arange(variables)
    shares = np.linspace(0.1, 0.9, 23)[:, None]
    return np.concatenate([np.zeros((1, variables), bool), one, ~one, rng.random((len(shares), variables)) < shares])


def _likely_and_rare(circuit: Circuit, tables: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    likely, exists = tables.sum(2), np.arange(circuit.categories) < sizes[:, None]
    rows = [likely.argmax(1), *(np.where(kept, likely, np.inf).argmin(1) for kept in (exists, likely > 0))]
    if (tables[exists] == 0).any():
        rows += _possible_noise(circuit, tables > 0, rng)
    return np.stack(rows)


def _possible_noise(circuit: Circuit, allowed: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Inputs of positive probability, which between them give each variable each category that it can take.

    Where leaves hold zeros, plain noise has probability 0 and draws seldom meet a rare category. So this draws a
    component for each variable, with every non-zero weight alike, and takes a category that the component allows.
    """
    variables, _, components = allowed.shape
    layers = [
        (children, (weights > 0) / (weights > 0).sum(2, keepdims=True).clip(min=1), *kind)
        for children, weights, *kind in circuit.to_arrays()[1]
    ]
    chooser = Circuit.from_arrays(np.tile(np.eye(components), (variables, 1, 1)), layers, normalised=circuit.normalised)
    # A category that few components allow has few chances, so it goes first. One that has been used scores below 1.
    score = (2 + components - allowed.sum(2) + rng.random(allowed.shape[:2])).astype(np.float32)
    by_component, every = allowed.swapaxes(1, 2).copy(), np.arange(variables)
    rows: list[np.ndarray] = []
    for _ in range(_MOST_RARE // DRAWS):
        before = len(rows)
        for chosen in _draws(chooser, rng):
            row = (score * by_component[every, chosen]).argmax(1)
            if (score[every, row] > 1).any():
                rows.append(row)
                score[every, row] = rng.uniform(0.1, 0.9, variables)
        if len(rows) == before:
            break
    return rows
