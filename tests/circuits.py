"""Small circuits for tests, their exact distributions, and how close a scheme must come to those."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch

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


def random_rat(seed, *, variables, depth, repetitions, leaves, heads, sums=2, arity=2, spread=1.0):
    """A float64 circuit with Gaussian leaves on shuffled variables, outer products, and a mixture at its root."""
    rng, regions = np.random.default_rng(seed), arity**depth
    pieces = [piece for _ in range(repetitions) for piece in np.array_split(rng.permutation(variables), regions)]
    scopes = np.array([np.pad(piece, (0, len(pieces[0]) - len(piece)), constant_values=-1) for piece in pieces])
    shape, layers, first, width = (len(scopes), leaves, scopes.shape[1]), [], 0, leaves
    for level in range(depth, 0, -1):
        children = first + np.arange(repetitions * arity**level).reshape(-1, arity)
        size = (len(children), sums, width**arity) if level > 1 else (1, heads, repetitions * width**arity)
        weights = torch.from_numpy(spread * rng.standard_normal(size)).softmax(2).numpy()
        layers.append((children, weights, "outer") if level > 1 else (children[None], weights, "mixture"))
        first, width = first + children.size, sums
    return pcnum.Circuit.from_arrays(
        pcnum.Gaussians(scopes, rng.normal(size=shape), rng.uniform(0.2, 2, shape)), layers
    )


def all_states(circuit):
    """Every input, as int64 [categories**variables, variables], with the last variable changing fastest."""
    return np.array(list(itertools.product(range(circuit.categories), repeat=circuit.variables)), dtype=np.int64)


def latent_joint(leaves, layers):
    """p(x | head) as an array [categories, ..., categories, heads], in whatever numbers the arrays hold.

    This is the circuit's definition as a mixture, with no walk: every region picks one input for all its children,
    and each way to pick contributes a product of weights times a product of leaves.
    """
    variables = len(leaves)
    regions = [(row, matrix) for children, weights in layers for row, matrix in zip(children, weights, strict=True)]
    parent = {int(child): number for number, (row, _) in enumerate(regions) for child in row if child >= 0}
    joint = 0
    for picks in itertools.product(*(range(matrix.shape[1]) for _, matrix in regions)):
        term = regions[-1][1][:, picks[-1]]
        for number, (_, matrix) in enumerate(regions[:-1]):
            term = term * matrix[picks[parent[variables + number]], picks[number]]
        for variable in reversed(range(variables)):
            term = np.multiply.outer(leaves[variable, picks[parent[variable]]], term)
        joint = joint + term
    return joint


def exact_joint(circuit):
    """`latent_joint` of the circuit's weights, in fractions."""
    exact = np.frompyfunc(Fraction, 1, 1)
    leaves, layers = circuit.to_arrays()
    return latent_joint(exact(leaves), [(children, exact(weights)) for children, weights in layers])


def marginals(joint, x, observed=None):
    """[batch, heads]: the joint summed over the states that agree with each input where it is observed."""
    observed = np.broadcast_to(True if observed is None else observed, np.shape(x))
    places = [tuple(np.where(seen, row.astype(object), slice(None))) for row, seen in zip(x, observed, strict=True)]
    return np.array([joint[place].reshape(-1, joint.shape[-1]).sum(0) for place in places])


def logs(fractions):
    """The logarithms of fractions of any size, rounded to float64."""
    with mpmath.workprec(120):
        return np.vectorize(lambda p: float(mpmath.log(mpmath.mpf(p.numerator) / p.denominator)))(fractions)


def nearest(value, dtype):
    """A fraction rounded to the nearest number of `dtype`, ties to even, as a float."""
    info = torch.finfo(dtype)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    binade = Fraction(2) ** (exponent - (abs(value) < Fraction(2) ** exponent))
    spacing = max(binade, Fraction(info.tiny)) * Fraction(info.eps)
    rounded = round(value / spacing) * spacing
    return float(rounded) if abs(rounded) <= info.max else math.copysign(math.inf, value)


def tolerance(circuit, scheme, dtype, log_p):
    """A first-order bound on the error of log p, where nothing underflows: a count of roundings, times u.

    A relative error in a region moves log p by at most as much, so those errors add. A rounded logarithm is off by u
    times its size, and the sizes in a region average at most |log p| + 2 log C when weighted by their share of p.
    """
    u = torch.finfo(dtype).eps / 2
    u_wide = min(u, 2.0**-24)  # weights are normalised, and sums accumulated, in at least float32
    shapes = [table.logits.shape for table in circuit.tables]
    leaves, sums = circuit.variables, sum(shape[0] for shape in shapes[1:])
    terms = sum(regions * outcomes for regions, outcomes, _ in shapes)
    size = np.abs(np.where(np.isfinite(log_p), log_p, 0)) + 2 * math.log(max(shape[1] for shape in shapes[1:]))
    # A leaf is stored and scaled. A sum has weights, an exponential (2), a result (3) and a scale. A child multiplies.
    relative = 2 * leaves + 7 * sums + (leaves - 1)
    # A leaf takes a logarithm (2). A sum takes one too, stores one, and adds three times. A child is added.
    logarithmic = (
        0
        if type(scheme) in (pcnum.Linear, pcnum.PowerOfTwo, pcnum.ExtendedRange)
        else 2 * leaves + 6 * sums + (leaves - 1)
    )
    # Each term of a row costs an exponential, the normaliser and the dot product; reading the result costs 4.
    return u * (relative + logarithmic * size) + u_wide * (3 * terms + size) + 4 * 2.0**-53 * size


def assert_within(actual, expected, allowed):
    """Equal where the expected value is infinite, and within `allowed` elsewhere. NaN never passes."""
    actual = actual.detach().cpu().double().numpy() if isinstance(actual, torch.Tensor) else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    with np.errstate(invalid="ignore"):
        error = np.where(actual == expected, 0, np.abs(actual - expected))
    assert (np.isfinite(error) & (error <= allowed)).all(), f"errors {error} exceed {allowed}"


def each(name, values):
    """Parametrise a test over schemes, dtypes or paths, with readable names."""
    return pytest.mark.parametrize(name, values, ids=lambda v: getattr(v, "name", str(v).removeprefix("torch.")))


SCHEMES = (*pcnum.SCHEMES, pcnum.PowerOfTwo(compensated=False), pcnum.ExtendedRange())
each_scheme = each("scheme", SCHEMES)
each_dtype = each("dtype", pcnum.DTYPES)
each_path = each("path", ["plain", "auto"])


MASKED = {
    "array": lambda values, present: np.ma.array(values, mask=~present),
    "rows": lambda values, present: list(np.ma.array(values, mask=~present)),
    "constants": lambda values, present: [tuple(row) for row in np.ma.array(values, mask=~present)],
    "tensor": lambda values, present: torch.masked.masked_tensor(torch.tensor(values), torch.tensor(present)),
    "tensor rows": lambda values, present: list(map(MASKED["tensor"], values, present)),
}
