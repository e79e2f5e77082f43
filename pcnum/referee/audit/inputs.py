"""The inputs of an audit: the user's, draws from the circuit, and every state or some that are hard.

A fault may show only where one pixel is 255, or only far below the likely inputs, where the user's never are.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pcnum.arithmetic.completion import sample
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MAX_REAL

MAX_STATES = 2**16
_MOST_WORK = 2**35  # states × weights
_DRAWS, _MOST_NOISE, _MOST_RARE = 128, 256, 2048  # inputs
_SUMMED = 16  # variables

GIVEN, DRAW, STATE, HARD, MASKED = "given", "draw", "state", "hard input", "masked input"


@dataclass(frozen=True)
class Inputs:
    """`x` and `observed` are shaped like the user's inputs, which come first. Each row has a `kind`."""

    x: np.ndarray
    observed: np.ndarray
    kind: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.x[rows], self.observed[rows], self.kind[rows])

    def rows_of(self, kind: str) -> np.ndarray:
        return np.flatnonzero(self.kind == kind)

    def name(self, row: int) -> str:
        kind = self.kind[row]
        if kind == GIVEN:
            return f"x[{row}]"
        if kind == STATE:
            return "the state " + " ".join(map(str, self.x[row].astype(int).ravel()))
        return f"the audit's {kind} {row - self.rows_of(kind)[0]}"


def audit_inputs(circuit: Circuit, evidence: Evidence, seed: int) -> Inputs:
    """The user's inputs, then the audit's own. Those have masks only if the user's have."""
    rng = np.random.default_rng(seed)
    draws = _draws(circuit, _DRAWS, rng)
    own = {DRAW: draws}
    own |= _tabulated(circuit, rng) if circuit.leaves.tabulated else _computed(circuit, evidence, rng)
    masks = {kind: np.ones(x.shape, bool) for kind, x in own.items()}
    if evidence.observed is not None:
        masks[MASKED] = _masks(circuit.variables, rng)
        own[MASKED] = draws[rng.integers(len(draws), size=len(masks[MASKED]))]
    return _joined(evidence.x, evidence.observed, own, masks, circuit.leaves.sizes)


def inputs_alone(x: np.ndarray, observed: np.ndarray | None, sizes: np.ndarray, seed: int) -> Inputs:
    """The same without a circuit. A variable of the size 0 is real, or takes only the values that `x` has.

    The masked inputs are one with nothing observed, and then groups: a variable is missing, and takes each value.
    """
    rng, flat = np.random.default_rng(seed), x.reshape(len(x), -1)
    seen = np.ones(flat.shape, bool) if observed is None else observed.reshape(flat.shape)
    filled = np.where(seen, flat, flat[seen.argmax(0), np.arange(len(sizes))] * seen.any(0))
    filled = np.nan_to_num(filled)
    rows = rng.permuted(filled[rng.integers(len(x), size=_DRAWS)], axis=0)
    if sizes.all() and np.log2(sizes).sum() <= math.log2(MAX_STATES):
        own = {STATE: _states(sizes)}
    else:
        noise = np.floor(rng.random(rows.shape) * sizes)
        noise[:2] = 0 * sizes, sizes - 1
        if x.dtype.kind == "f" and (is_real := (filled != filled.round()).any(0)).any():
            far = np.resize([1, 4, 16], _DRAWS)[:, None] * filled.std(0)
            rows = rows + is_real * far * rng.standard_normal(rows.shape)
        own = {HARD: np.where(sizes > 0, noise, rows)}
    masks = {kind: np.ones(made.shape, bool) for kind, made in own.items()}
    if observed is not None:
        made, kept = [filled[0]], [np.zeros(len(sizes), bool)]
        for number, variable in enumerate(rng.permutation(np.flatnonzero(sizes))[:_SUMMED]):
            is_it, mask = np.arange(len(sizes)) == variable, rng.random(len(sizes)) < (0.5 if number % 2 else 1)
            made += [np.where(is_it, value, filled[number % len(x)]) for value in (0, *range(sizes[variable]))]
            kept += [mask & ~is_it, *[mask | is_it] * sizes[variable]]
        own[MASKED], masks[MASKED] = np.stack(made), np.stack(kept)
    return _joined(x, observed, own, masks, sizes if x.dtype.kind == "f" else np.maximum(sizes, 1))


def _joined(
    given: np.ndarray,
    mask: np.ndarray | None,
    own: dict[str, np.ndarray],
    masks: dict[str, np.ndarray],
    sizes: np.ndarray,
) -> Inputs:
    x = _like(np.concatenate(list(own.values())), given.dtype, sizes).reshape(-1, *given.shape[1:])
    observed = np.concatenate(list(masks.values())).reshape(x.shape)
    mask = np.ones(given.shape, bool) if mask is None else mask
    # If one value, such as NaN, stands for every missing cell of the user's, it stands for the audit's too.
    fillers = np.unique(given[~mask])
    if len(fillers) == 1:
        x[~observed] = fillers[0]
    kind = np.repeat([GIVEN, *own], [len(given), *map(len, own.values())])
    return Inputs(np.concatenate([given, x]), np.concatenate([mask, observed]), kind)


def _like(x: np.ndarray, kind: np.dtype, sizes: np.ndarray) -> np.ndarray:
    """`x` in the type of the user's inputs, if that holds it."""
    if sizes.all():
        return x.astype(kind if (x.astype(kind) == x).all() else np.int64)
    if kind.kind != "f" or sizes.max() > 1 / np.finfo(kind).eps:
        kind = np.dtype(np.float64)
    limit = min(MAX_REAL / 2, float(np.finfo(kind).max))
    return x.clip(-limit, limit).astype(kind)


def _draws(circuit: Circuit, count: int, rng: np.random.Generator) -> np.ndarray:
    """At least `count` draws [rows, variables], from the heads in turn."""
    each = math.ceil(count / circuit.heads)
    seeds = rng.integers(2**31, size=circuit.heads).tolist()
    draws = [sample(circuit, each, seed=seed, head=head).cpu().numpy() for head, seed in enumerate(seeds)]
    return np.stack(draws, 1).reshape(-1, circuit.variables)


def _masks(variables: int, rng: np.random.Generator) -> np.ndarray:
    """Nothing observed, one variable observed, one missing, and random shares."""
    one = rng.integers(variables, size=(4, 1)) == np.arange(variables)
    shares = np.linspace(0.1, 0.9, 23)[:, None]
    return np.concatenate([np.zeros((1, variables), bool), one, ~one, rng.random((len(shares), variables)) < shares])


def _computed(circuit: Circuit, evidence: Evidence, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Every state if they are few. Otherwise the user's first inputs, with noise.

    A real number moves by 1, 4 and 16 standard deviations of a typical leaf. The discrete variables take their first
    values, their last, and any.
    """
    leaves, sizes = circuit.leaves, circuit.leaves.sizes
    if leaves.all_discrete and _few_states(circuit, sizes):
        return {STATE: _states(sizes)}
    rows, spread = np.nan_to_num(evidence.codes(slice(0, 4)).numpy()), 0.0
    if not leaves.all_discrete:
        scopes, heights = leaves.scopes.cpu().numpy(), leaves.modes(leaves.weights()).heights.cpu().numpy()
        spread = 1 / (math.sqrt(2 * math.pi) * np.median(heights[(scopes >= 0) & (sizes[scopes] == 0)]))
    real = [rows + far * spread * rng.standard_normal(rows.shape) for far in (1, 4, 16)]
    discrete = [0 * sizes, sizes - 1, np.floor(rng.random(rows.shape) * sizes)]
    return {HARD: np.concatenate([np.where(sizes > 0, *pair) for pair in zip(discrete, real, strict=True)])}


def _few_states(circuit: Circuit, sizes: np.ndarray) -> bool:
    work = sum(layer.logits.numel() for layer in circuit.layers)
    return bool(np.log2(sizes).sum() <= math.log2(min(MAX_STATES, _MOST_WORK / work)))


def _states(sizes: np.ndarray) -> np.ndarray:
    return np.arange(sizes.prod())[:, None] // (sizes.prod() // sizes.cumprod()) % sizes


def _tabulated(circuit: Circuit, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Every state if they are few. Otherwise constant, likely and rare inputs, and noise with every category."""
    leaves = circuit.leaves.weights().cpu().numpy()  # [variables, categories, components]
    likely = leaves.sum(2)
    # A variable's last categories may be padding, which another library does not have.
    counts = circuit.categories - (likely[:, ::-1] > 0).argmax(1)
    if _few_states(circuit, counts):
        return {STATE: _states(counts)}
    turns = np.arange(min(max(circuit.categories, 16), _MOST_NOISE))[:, None].repeat(circuit.variables, 1)
    noise = (rng.permuted(turns, axis=0) + rng.integers(counts)) % counts
    real = np.arange(circuit.categories) < counts[:, None]
    rarest = [np.where(kept, likely, np.inf).argmin(1) for kept in (real, likely > 0)]
    hard = [0 * counts, counts - 1, likely.argmax(1), *rarest, *noise]
    if (leaves[real] == 0).any():
        hard += _possible_noise(circuit, leaves > 0, rng)
    return {HARD: np.stack(hard)}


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
    for _ in range(_MOST_RARE // _DRAWS):
        before = len(rows)
        for chosen in _draws(chooser, _DRAWS, rng):
            row = (score * by_component[every, chosen]).argmax(1)
            if (score[every, row] > 1).any():
                rows.append(row)
                score[every, row] = rng.uniform(0.1, 0.9, variables)
        if len(rows) == before:
            break
    return rows
