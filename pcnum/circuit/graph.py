"""A circuit that is given node by node."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pcnum.circuit import nodes
from pcnum.circuit.arrays import as_numpy
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves.binomial import MAX_TRIALS
from pcnum.circuit.leaves.histogram import check_breaks
from pcnum.circuit.limits import MAX_CATEGORIES, MAX_DEPTH, MAX_EDGES, MAX_NODES, MAX_REAL, MAX_WEIGHT, whole_number
from pcnum.circuit.nodes import Node
from pcnum.circuit.validation import OVERLAP
from pcnum.circuit.weights import SIGNED

MAX_GRAPH_VARIABLES = 65_536
_MOST_SCOPE_BITS = 2**33  # in all the different scopes together


class _Facts(NamedTuple):
    """A node's variables as the bits of a number, and its depth. A constant has no variables, and has a value."""

    scope: int
    depth: int
    value: float = 1.0


class Graph:
    """Builds a circuit from single nodes, children first. Each method returns a node, which any others may share.

    Weights are never renormalised. Where the children of a sum lack a discrete variable, they are multiplied by the
    sum of its indicators. That is 1 in every state, so the values stay, and the marginals become right. Any other graph
    that is not smooth or decomposable is refused, by the `name` of the node at fault.

    Example:
        >>> graph = pcnum.Graph()
        >>> rain, dry = graph.indicator(0, 1), graph.indicator(0, 0)
        >>> cold, warm = graph.gaussian(1, 8.0, 4.0), graph.gaussian(1, 20.0, 9.0)
        >>> root = graph.sum([graph.product([rain, cold]), graph.product([dry, warm])], [0.3, 0.7])
        >>> round(graph.circuit(root)([[1, 0.0]], observed=[True, False]).exp().item(), 4)
        0.3
    """

    def __init__(self) -> None:
        self._facts: dict[Node, _Facts] = {}
        self._sizes: dict[int, int] = {}  # of each variable, or 0 if it is real
        self._indicators: dict[tuple[int, int, int], Node] = {}
        self._ones: dict[int, Node] = {}  # by their scope
        self._scopes: dict[int, int] = {}  # so that equal ones share their memory
        self._edges = self._scope_bits = 0

    def indicator(self, variable: int, value: int, *, categories: int = 2, name: str = "") -> Node:
        """1 if the variable, which takes so many `categories` from 0 up, has this value, and else 0."""
        with self._naming(name) as name:
            categories = whole_number("categories", categories, most=MAX_CATEGORIES)
            key = _variable(variable), whole_number("the value", value, 0, categories - 1), categories
            if key not in self._indicators:
                node = nodes.categorical_node(name, key[0], np.eye(1, categories, value))
                self._indicators[key] = self._leaf(node, key[0], categories)
            return self._indicators[key]

    def categorical(self, variable: int, probabilities: Any, *, name: str = "") -> Node:
        """A leaf with a probability for each category. Marginalised, it is their sum."""
        with self._naming(name) as name:
            table = _weights(probabilities)
            size = whole_number("the number of categories", len(table), most=MAX_CATEGORIES)
            return self._leaf(nodes.categorical_node(name, _variable(variable), table[None]), variable, size)

    def binomial(self, variable: int, trials: int, p: float, *, q: float | None = None, name: str = "") -> Node:
        """A leaf for the number of successes in so many trials, each with the chance `p`.

        `q` is the chance of a failure. Give it if p is so near 1 that 1 - p loses digits.
        """
        with self._naming(name) as name:
            trials, chance = whole_number("trials", trials, most=MAX_TRIALS), _number("p", p, 0, 1)
            failure = 1 - chance if q is None else _number("q", q, 0, 1)
            node = nodes.binomial_node(name, _variable(variable), trials, chance, failure)
            return self._leaf(node, variable, trials + 1)

    def gaussian(self, variable: int, mean: float, variance: float, *, name: str = "") -> Node:
        """A normal density."""
        with self._naming(name) as name:
            means = _number("the mean", mean, -MAX_REAL, MAX_REAL)
            variances = _number("the variance", variance, MAX_REAL**-2, MAX_REAL**2)
            return self._leaf(nodes.gaussian_node(name, _variable(variable), means, variances), variable, 0)

    def histogram(self, variable: int, breaks: Any, densities: Any, *, whole: bool = False, name: str = "") -> Node:
        """A density that is constant from each break up to the next, and 0 outside. Marginalised, it is its own mass.

        With `whole`, the variable is a whole number, and so are its draws.
        """
        with self._naming(name) as name:
            breaks, heights = as_numpy(breaks, "breaks").astype(np.float64), _weights(densities)
            if breaks.shape != (len(heights) + 1,):
                raise ValueError(f"{len(heights):,} densities need {len(heights) + 1:,} breaks, not {breaks.size:,}")
            check_breaks(breaks, whole)
            with np.errstate(over="ignore", under="ignore"):
                masses = _weights(heights * np.diff(breaks))
            if (masses[heights > 0] < sys.float_info.min).any():
                raise ValueError(f"a bin's density times its width is {nodes.TOO_SMALL}")
            node = nodes.histogram_node(name, _variable(variable), breaks, masses[None], whole)
            return self._leaf(node, variable, 0)

    def constant(self, value: float, *, name: str = "") -> Node:
        """A number that is not negative. It becomes a weight of the product or sum above it."""
        with self._naming(name) as name:
            return self._add(Node(name, 1), 0, float(_weights([value])[0]))

    def product(self, children: Sequence[Node], *, name: str = "") -> Node:
        """The product of nodes that have no variable in common."""
        with self._naming(name) as name:
            self._check_size(len(children))
            scope, weight, factors = 0, 1.0, []
            for child in children:
                facts = self._known(child)
                if scope & facts.scope:
                    raise ValueError(f"two of its children hold variable {_lowest(scope & facts.scope)}: {OVERLAP}")
                if facts.scope:
                    scope |= facts.scope
                    factors.append(child)
                else:
                    weight = _times(weight, facts.value)
            if not factors:
                return self._add(Node(name, 1), 0, weight)
            return self._add(
                Node(name, 1, "elementwise", factors, None if weight == 1 else np.array([[weight]])), scope
            )

    def sum(self, children: Sequence[Node], weights: Any = None, *, name: str = "") -> Node:
        """The sum of nodes, each times its weight. By default every weight is 1."""
        with self._naming(name) as name:
            self._check_size(len(children))
            facts, terms = [self._known(child) for child in children], list(children)
            table = np.ones(len(terms)) if weights is None else _weights(weights)
            if len(table) != len(terms):
                raise ValueError(f"it has {len(terms):,} children, but {len(table):,} weights")
            scope = 0
            for place, fact in enumerate(facts):
                scope |= fact.scope
                if not fact.scope:
                    table[place] = _times(float(table[place]), fact.value)
            if not scope:
                return self._add(Node(name, 1), 0, _times(math.fsum(table), 1))
            for place, fact in enumerate(facts):
                if fact.scope != scope:
                    terms[place] = self._smoothed(terms[place], scope ^ fact.scope, name)
            return self._add(Node(name, 1, "mixture", terms, table[None]), scope)

    def variables(self, node: Node) -> list[int]:
        """The variables under a node, in order."""
        return [variable for variable, bit in enumerate(reversed(f"{self._known(node).scope:b}")) if bit == "1"]

    def circuit(self, root: Node, *, image_shape: tuple[int, int] | None = None) -> Circuit:
        """The float64 circuit of the nodes under `root`. Its `notes["nodes"]` names the node in each region."""
        scope = self._known(root).scope
        if not scope:
            raise ValueError(f"the root, {root.name}, is a constant, and holds no variable")
        lacking = (2 ** (max(self._sizes) + 1) - 1) ^ scope
        if lacking:
            raise ValueError(f"no leaf under the root, {root.name}, holds variable {_lowest(lacking)}")
        circuit, circuit.notes["nodes"] = nodes.assemble(root, image_shape, normalised=False)
        return circuit

    @contextmanager
    def _naming(self, name: str) -> Iterator[str]:
        name = str(name or f"node {len(self._facts)}")
        try:
            yield name
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _known(self, node: Node) -> _Facts:
        if not isinstance(node, Node) or node not in self._facts:
            raise ValueError(f"{node!r:.40} is not a node of this graph")
        return self._facts[node]

    def _leaf(self, node: Node, variable: int, size: int) -> Node:
        known = self._sizes.setdefault(int(variable), size)
        if known != size:
            old, new = (f"0 to {count - 1}" if count else "real numbers" for count in (known, size))
            raise ValueError(f"it gives variable {variable} the values {new}, and an earlier leaf gave it {old}")
        for leaf in node.children:  # under the weight that holds its mass
            self._add(leaf, 1 << int(variable))
        self._edges += size  # so that the limit holds the leaves' tables too
        return self._add(node, 1 << int(variable))

    def _check_size(self, edges: int, depth: int = 0) -> None:
        """Whether there is room for one more node with so many edges."""
        if len(self._facts) >= MAX_NODES or self._edges + edges > MAX_EDGES or depth > MAX_DEPTH:
            raise ValueError(
                f"a graph has at most {MAX_NODES:,} nodes, {MAX_EDGES:,} edges and the depth {MAX_DEPTH:,}. "
                "Each category of a leaf counts as an edge"
            )

    def _add(self, node: Node, scope: int, value: float = 1.0) -> Node:
        depth = 1 + max((self._facts[child].depth for child in node.children), default=-1)
        self._check_size(len(node.children), depth)
        self._edges += len(node.children)
        if scope not in self._scopes:
            self._scopes[scope] = scope
            self._scope_bits += scope.bit_length()
        if self._scope_bits > _MOST_SCOPE_BITS:
            raise ValueError(f"the graph's different scopes pass the limit of {_MOST_SCOPE_BITS >> 23:,} MiB")
        self._facts[node] = _Facts(self._scopes[scope], depth, value)
        return node

    def _smoothed(self, child: Node, lacking: int, name: str) -> Node:
        """The child, times a node that is 1 in every state of the variables that it is `lacking`."""
        name = f"the smoothing of {name}"
        if lacking not in self._ones:
            factors, left = [], lacking
            while left:
                variable = _lowest(left)
                size, bit = self._sizes[variable], 1 << variable
                if not size:
                    raise ValueError(
                        f"it is not smooth, since its child {child.name} lacks variable {variable}. That is a real "
                        "number, over which a constant has no finite mass, so it cannot be smoothed"
                    )
                if bit not in self._ones:
                    indicators = [self.indicator(variable, value, categories=size, name=name) for value in range(size)]
                    self._ones[bit] = self.sum(indicators, name=name)
                factors.append(self._ones[bit])
                left ^= bit
            self._ones[lacking] = factors[0] if len(factors) == 1 else self.product(factors, name=name)
        ones = self._ones[lacking]
        return self.product([child, ones], name=name) if self._facts[child].scope else ones


def _variable(variable: int) -> int:
    return whole_number("the variable", variable, 0, MAX_GRAPH_VARIABLES - 1)


def _lowest(scope: int) -> int:
    return (scope & -scope).bit_length() - 1


def _float64(given: Any, name: str) -> np.ndarray:
    array = as_numpy(given, name)
    with np.errstate(over="ignore", under="ignore"):
        rounded = array.astype(np.float64)
    if ((np.abs(rounded) < sys.float_info.min) & (rounded != array)).any():  # from a longdouble
        raise ValueError(f"{name} holds a number {nodes.TOO_SMALL}")
    return rounded


def _number(name: str, value: float, least: float, most: float) -> np.ndarray:
    array = _float64(value, name)
    if array.ndim or not least <= array <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r:.40}")
    return array[None]


def _weights(given: Any) -> np.ndarray:
    if type(given) is list and given and all(type(item) is float and 0 <= item <= MAX_WEIGHT for item in given):
        return np.array(given)  # as from a file, whose time this would otherwise rule
    weights = _float64(given, "the list of weights")
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"it needs a list of one or more numbers, not {given!r:.40}")
    least = weights.min()
    if least < 0:
        raise ValueError(f"{least:g} is negative. {SIGNED}")
    if not weights.max() <= MAX_WEIGHT:
        raise ValueError(f"a weight is a number of at most {MAX_WEIGHT:g}, not {weights.max():g}")
    return weights


def _times(first: float, second: float) -> float:
    """A product of constants, which must keep its digits in float64."""
    if first and second and not sys.float_info.min <= first * second <= MAX_WEIGHT:
        raise ValueError(f"its constants come to a weight outside {sys.float_info.min:.0e} to {MAX_WEIGHT:g}")
    return first * second
