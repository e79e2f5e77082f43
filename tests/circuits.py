"""Small circuits for tests."""

import itertools

import numpy as np

import pcnum


def random_arrays(seed, *, variables, components, categories, zeros=0.0, spread=1.0, heads=1, ragged=False):
    """The arguments of `Circuit.from_arrays` for `random_circuit`."""
    rng = np.random.default_rng(seed)

    def width():
        return int(rng.integers(1, components + 1)) if ragged else components

    def distributions(*shape):
        log_weights = spread * rng.standard_normal(shape)
        dropped = rng.random(shape) < zeros
        np.put_along_axis(dropped, log_weights.argmax(-1)[..., None], False, -1)
        weights = np.where(dropped, 0, np.exp(log_weights - log_weights.max(-1, keepdims=True)))
        return weights / weights.sum(-1, keepdims=True)

    leaves, layers = distributions(variables, components, categories), []
    orphans = dict.fromkeys(range(variables), components)  # the width of each region that has no parent yet
    next_region = variables
    while orphans:
        inputs = list(orphans.values())[rng.integers(len(orphans))]
        pool = rng.permutation([region for region, size in orphans.items() if size == inputs]).tolist()
        groups = []
        while pool and (not groups or rng.random() < 0.9):
            arity = rng.choice([1, 2, 3, 4], p=[0.15, 0.45, 0.25, 0.15])
            groups.append(pool[:arity])
            pool = pool[arity:]
        children = np.full((len(groups), max(map(len, groups)) + rng.integers(2)), -1)
        for row, group in zip(children, groups, strict=True):
            row[rng.permutation(len(row))[: len(group)]] = group
            for child in group:
                del orphans[child]
        root = not orphans and len(groups) == 1
        outputs = heads if root else width()
        layers.append((children, distributions(len(groups), outputs, inputs)))
        if not root:
            orphans |= dict.fromkeys(range(next_region, next_region + len(groups)), outputs)
        next_region += len(groups)
    return leaves, layers


def random_circuit(seed, *, variables, components, categories, zeros=0.0, spread=1.0, heads=1, ragged=False):
    """A float64 circuit on a random tree, with arities 1 to 4, children from any earlier layer and padding anywhere.

    `zeros` is the share of weights that are exactly 0 (each row keeps its largest), and `spread` is the standard
    deviation of the log-weights. With `ragged`, each inner layer has its own width, from 1 to `components`.
    """
    sizes = {"variables": variables, "components": components, "categories": categories, "heads": heads}
    return pcnum.Circuit.from_arrays(*random_arrays(seed, zeros=zeros, spread=spread, ragged=ragged, **sizes))


def all_states(circuit):
    """Every input, as int64 [categories**variables, variables], with the last variable changing fastest."""
    return np.array(list(itertools.product(range(circuit.categories), repeat=circuit.variables)), dtype=np.int64)
