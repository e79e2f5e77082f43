"""Random graphs of single nodes, an evaluator of our own for them, and where others' files and libraries are."""

import itertools
import math
import os
import sys
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest

import pcnum

_DATA = Path(os.environ.get("PCNUM_DATA") or Path(__file__).parents[2] / "shared" / "data")
PEERS = Path(sys.prefix) / "peers"


def published(name):
    """A file or folder under the folder that holds `circuits/` and `data/`."""
    if not (_DATA.parent / name).exists():
        pytest.skip(f"needs {name} beside the folder PCNUM_DATA")
    return _DATA.parent / name


def use_peers(monkeypatch):
    """After the installed packages, so that the peers' libcirkit does not replace the other."""
    if not PEERS.is_dir():
        pytest.skip("needs SPFlow: make install-peers")
    monkeypatch.setattr(sys, "path", [*sys.path, str(PEERS)])


def random_graph(seed, sizes, *, spread=1.0, smooth=True, deterministic=False):
    """Nested tuples, with shared nodes, constants and weights of 0. A variable of the size 0 is real."""
    rng, made = np.random.default_rng(seed), {}

    def weights(count):
        drawn = np.exp(spread * rng.standard_normal(count).clip(-3, 3))
        drawn[1:][rng.random(count - 1) < 0.15] = 0
        return tuple(drawn.tolist())

    def leaf(variable):
        size, choice = sizes[variable], rng.integers(3)
        if not size and choice:
            return "gaussian", variable, rng.normal(), rng.uniform(0.2, 2)
        if not size:
            return "histogram", variable, (-3.0, -0.5, 0.25, 4.0), weights(3)
        if choice == 0:
            return "binomial", variable, size - 1, rng.uniform()
        return ("categorical", variable, weights(size)) if choice == 1 else ("indicator", variable, rng.integers(size))

    def node(scope):
        if scope in made and rng.random() < 0.5:
            return made[scope][rng.integers(len(made[scope]))]
        if deterministic:
            rest = [(node(scope[1:]),) if scope[1:] else () for _ in range(sizes[scope[0]])]
            children = [("product", (("indicator", scope[0], value), *below)) for value, below in enumerate(rest)]
        elif len(scope) == 1:
            children = [leaf(scope[0]) for _ in range(rng.integers(1, 4))]
        else:
            children = [product(scope) for _ in range(rng.integers(1, 4))]
            if not smooth:
                children += [node(scope[1:]), ("constant", 0.01)][: rng.integers(3)]
        made.setdefault(scope, []).append(("sum", tuple(children), weights(len(children))))
        return made[scope][-1]

    def product(scope):
        cuts = np.sort(rng.choice(np.arange(1, len(scope)), rng.integers(1, min(len(scope), 4)), replace=False))
        factors = [node(tuple(part.tolist())) for part in np.split(np.array(scope), cuts)]
        return "product", (*factors, *[("constant", weights(1)[0])] * rng.integers(2))

    return node(tuple(range(len(sizes))))


def build(root, sizes):
    graph, nodes = pcnum.Graph(), {}

    def add(node):
        kind, *fields = node
        if id(node) not in nodes:
            if kind in ("sum", "product"):
                fields[0] = [add(child) for child in fields[0]]
            options = {"categories": sizes[fields[0]]} if kind == "indicator" else {}
            nodes[id(node)] = getattr(graph, kind)(*fields, **options)
        return nodes[id(node)]

    return graph.circuit(add(root))


def value(root, x):
    """The probability in mpmath, by the textbook. NaN in `x` marginalises a variable of a smooth graph."""
    known = {}

    def of(node):
        if id(node) not in known:
            known[id(node)] = mpmath.mpf(compute(*node))
        return known[id(node)]

    def compute(kind, first, second=None, third=None):
        if kind == "sum":
            return mpmath.fdot(second, map(of, first))
        if kind in ("product", "constant"):
            return mpmath.fprod(map(of, first)) if kind == "product" else first
        at = x[first]
        if kind == "histogram":
            bins = [(low, high, height) for (low, high), height in zip(itertools.pairwise(second), third, strict=True)]
            return mpmath.fsum(h * (b - a) if math.isnan(at) else h * (a <= at < b) for a, b, h in bins)
        if math.isnan(at):
            return mpmath.fsum(second) if kind == "categorical" else 1
        if kind == "gaussian":
            return mpmath.npdf(at, second, mpmath.sqrt(third))
        if kind == "binomial":
            return math.comb(second, int(at)) * mpmath.mpf(third) ** at * (1 - mpmath.mpf(third)) ** (second - at)
        return second[int(at)] if kind == "categorical" else int(at == second)

    with mpmath.workdps(40):
        return of(root)


def log_values(root, x):
    return np.array([float(mpmath.log(value(root, row))) for row in np.asarray(x, float).tolist()])


@cache
def states(sizes):
    return np.array(list(itertools.product(*map(range, sizes))))
