"""Hard circuits, and what the dropout functions should give on them, by plain loops over mpmath numbers."""

import itertools
import math

import numpy as np
import torch
from circuits import random_arrays, random_rat

import pcnum
from pcnum.reference.exact import mpmath_layers
from pcnum.reference.inputs import factors, partitions, read_inputs
from pcnum.reference.moments import mpmath_moments
from pcnum.uncertainty.posteriors import _normal_points

BITS = 700  # a log-density reaches 1e62, and its decimals count
HEADS = 3
SHAPES = ("tree", "rat", "triples", "wide", "chain", "shared")
LEAVES = ("gaussian", "tied", "distant", "categorical", "mixed")


def hard_case(seed, shape, leaves, spread, zeros, far):
    """A circuit, one input with a variable at ±`far`, and which of its variables are observed.

    "tied" leaves are Gaussian, and alike in every component for the far variable, so that the heads are all very
    unlikely and yet close together. With "distant" leaves, some means are far and the input is not. "mixed" leaves are
    one Gaussian region, and Binomial ones.
    """
    rng = np.random.default_rng(seed)

    def distributions(*size):
        logs = spread * rng.standard_normal(size)
        logs -= logs.max(-1, keepdims=True)
        weights = np.where((rng.random(size) < zeros) & (logs < 0), 0, np.exp(logs))
        return weights / weights.sum(-1, keepdims=True)

    variables = {"tree": 6, "rat": 5, "triples": 4, "wide": 100, "chain": 30, "shared": 3}[shape]
    scopes, width = np.arange(variables)[:, None], 2
    if shape == "tree":
        width = 3
        layers = random_arrays(seed, variables=variables, components=width, categories=2, heads=HEADS)[1]
    elif shape == "wide":
        layers = [(scopes.T, np.empty((1, HEADS, width)))]
    elif shape == "shared":  # no tree: two partitions have the leaves in common
        pairs = ([[0, 1], [1, 2]], np.empty((2, width, width)))
        layers = [pairs, ([[[3, 2], [0, 4]]], np.empty((1, HEADS, 2 * width**2)), "mixture")]
    elif shape == "chain":
        below = [0, *range(variables, 2 * variables - 2)]
        layers = [([[region, step]], np.empty((1, width, width))) for step, region in enumerate(below, start=1)]
        layers[-1] = (layers[-1][0], np.empty((1, HEADS, width)))
    else:
        depth, arity = (2, 2) if shape == "rat" else (1, 3)
        repetitions = 1 if leaves in ("categorical", "mixed") else 2
        sizes = {"variables": variables, "depth": depth, "arity": arity, "leaves": width, "heads": HEADS}
        gaussians, layers = random_rat(seed, repetitions=repetitions, **sizes).to_arrays()
        scopes = gaussians.scopes
    layers = [(children, distributions(*weights.shape), *kind) for children, weights, *kind in layers]
    if leaves == "categorical":
        table, x = distributions(len(scopes), width, 2), rng.integers(2, size=len(scopes))
    elif leaves == "mixed":
        regions, chances = len(scopes), distributions(len(scopes) - 1, width, 2)
        gaussian = pcnum.Gaussians([[0]], rng.normal(size=(1, width, 1)), rng.uniform(0.2, 2, (1, width, 1)))
        table = [gaussian, pcnum.Binomials(np.arange(1, regions), 50, chances[..., 0], chances[..., 1])]
        x = np.array([far, *rng.choice([0, 0, 7, 50], regions - 1)])
    else:
        size, x = (len(scopes), width, scopes.shape[1]), rng.normal(size=variables)
        means, variances, place = rng.normal(size=size), rng.uniform(0.2, 2, size), rng.integers(variables)
        if leaves == "distant":
            means[rng.random(size) < 4 / means.size] = far
        else:
            x[place] = far * rng.choice([-1, 1])
        if leaves == "tied":
            tied = (scopes == place)[:, None]
            means, variances = np.where(tied, 0.5, means), np.where(tied, 1, variances)
        table = pcnum.Gaussians(scopes, means, variances)
    observed = rng.random(len(x)) < 0.8 if seed % 3 == 0 else None
    return pcnum.Circuit.from_arrays(table, layers), x[None], observed


def floats(numbers):
    return np.frompyfunc(float, 1, 1)(np.array(numbers, dtype=object)).astype(float)


def relative_logs(logs, priors):
    """log(prior × head), less the largest, or None if all are -inf."""
    joint = [log + math.log(prior) if prior else -math.inf for log, prior in zip(logs, priors, strict=True)]
    return None if max(joint) == -math.inf else floats([log - max(joint) for log in joint])


def normal_average(mean, covariance, context):
    """The mean of the softmax over the package's own points, with the matrix root taken in mpmath."""
    centre = context.eye(len(mean)) - context.ones(len(mean)) / len(mean)
    values, vectors = context.eigsy(centre * context.matrix(covariance) * centre)
    root = vectors * context.diag([context.sqrt(max(value, 0)) for value in values]) * vectors.T
    logs = np.array(mean, dtype=object)[:, None] + np.array(root.tolist()) @ _normal_points(len(mean)).numpy()
    return torch.from_numpy(floats(logs - logs.max(0))).softmax(0).mean(1).numpy()


class Truth:
    """For one input, under one kind of dropout."""

    def __init__(self, circuit, x, observed, p, masks, root):
        self.arrays, self.x, self.masks = circuit.to_arrays(), read_inputs(circuit, x, observed), masks
        self.rates = [p] * (len(circuit.layers) - 1) + [p if root else 0]
        self.leaves = next(mpmath_layers(self.arrays, self.x, BITS))[:, 0]
        self.context = self.leaves[0, 0].context

    def moments(self, covariance):
        """The heads' means, and their relative covariances R."""
        *_, (_, [(means, covariances)]) = mpmath_moments(
            self.arrays, self.x[0], BITS, self.rates, self.masks, covariance
        )
        relative = np.full((len(means), len(means)), self.context.zero)
        for (a, b), value in covariances.items():
            if means[a] and means[b]:
                relative[a, b] = value / (means[a] * means[b])
        if covariance == "upper":
            deviations = [self.context.sqrt(max(value, 0)) for value in relative.diagonal()]
            relative = np.outer(deviations, deviations)
        return np.array(means), relative

    def lower_variances(self):
        """The heads' lower bounds on Var / mean², by the slides' formula."""
        regions = [[(mean, 0, 0) for mean in means] for means in self.leaves]
        for inputs, matrix, p in self._regions(regions):
            nodes = []
            for pick in inputs:
                mean = math.prod(child[0] for child in pick)
                nodes.append([mean, *(math.prod(c[0] ** 2 + c[k] for c in pick) - mean**2 for k in (1, 2))])
            means, low, high = np.array(nodes).T
            deviations, sums = np.array([self.context.sqrt(max(value, 0)) for value in high]), []
            for w in matrix:
                spans = w * deviations
                crossed = 2 * sum(a * b for a, b in itertools.combinations(spans, 2))
                least = (1 - p) ** 2 * max(w**2 @ low - crossed, 0) + p * (1 - p) * w**2 @ (low + means**2)
                most = (1 - p) ** 2 * spans.sum() ** 2 + p * (1 - p) * w**2 @ (high + means**2)
                sums.append(((1 - p) * w @ means, least, most))
            regions.append(sums)
        return [least / mean**2 if mean else 0 for mean, least, _ in regions[-1]]

    def samples(self, passes, seed, stratified=False):
        """The log heads of each pass. Unless stratified, the masks are those of the first release for this seed."""
        kept = []
        for number, ((_, weights, *_), p) in enumerate(zip(self.arrays[1], self.rates, strict=True)):
            regions, outputs, inputs = weights.shape
            size = (passes, regions, outputs if self.masks == "edge" else 1, inputs)
            draws = np.random.default_rng([seed, number, 0]).random(size, np.float32)
            if stratified and p:
                rounds, turns = np.divmod(np.arange(passes), int(1 / p))
                kept.append(draws[rounds].astype(float) // p != turns[:, None, None, None])
            else:
                kept.append(draws >= p)
        for masks in zip(*kept, strict=True):
            regions, rows = list(self.leaves), itertools.chain(*masks)
            for (inputs, matrix, _), mask in zip(self._regions(regions), rows, strict=True):
                regions.append((matrix * mask) @ np.array([math.prod(pick) for pick in inputs]))
            yield [self.context.ln(head) for head in regions[-1]]

    def _regions(self, regions):
        """For each region in turn: what each product takes from `regions`, the weights, and the rate of dropout."""
        exact = np.frompyfunc(self.context.mpf, 1, 1)
        for (children, weights, *kind), p in zip(self.arrays[1], self.rates, strict=True):
            for groups, matrix in zip(map(partitions, children), weights, strict=True):
                inputs = [pick for group in groups for pick in factors([regions[child] for child in group], kind)]
                yield inputs, exact(matrix), self.context.mpf(p)
