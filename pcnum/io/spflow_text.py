"""SPFlow's text with named nodes. A node comes before its children, and the last line names the columns."""

import re
from pathlib import Path
from typing import NamedTuple

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.graph import Graph
from pcnum.circuit.nodes import Node
from pcnum.io.circuit_text import check_size, naming, read_text, real, whole
from pcnum.io.tables.columns import Columns

_NODE = re.compile(r"(\w+)[ \t]+(\w+)\(([^()]*)\)")
_BETWEEN = re.compile(r"[\s{}]*")
_INNER = ("SumNode", "ProductNode")
_LEAVES = ("Histogram", "Gaussian", "Bernoulli", "Categorical")
_OTHERS = "Other programs' formats end in .spn too, and pcnum reads only the text of SPFlow's spn_to_str_ref_graph"


class _Definition(NamedTuple):
    """`arguments` is what stands in the brackets: children between commas, or a variable, a bar and parameters."""

    line: int
    kind: str
    arguments: str

    @property
    def children(self) -> list[str]:
        return [part.rpartition("*")[2].strip() for part in self.arguments.split(",")] if self.kind in _INNER else []

    @property
    def variable(self) -> str:
        return self.arguments.partition("|")[0].strip()


def read_spflow(file: Path) -> Circuit:
    definitions, names = _definitions(read_text(file))
    graph, columns = Graph(), {name: column for column, name in enumerate(names)}
    root = next(iter(definitions))
    nodes: dict[str, Node] = {}
    stack, opened = [root], set()
    while stack:
        name = stack[-1]
        definition, place = definitions[name], f"line {definitions[name].line}"
        waiting = [child for child in definition.children if child not in nodes]
        with naming(place):
            for child in waiting:
                if child not in definitions:
                    raise ValueError(f"its child {child!r:.40} is on no line; is the file cut short?")
                if child in opened:
                    raise ValueError(f"its child {child} is also above it, which makes a cycle")
            if not waiting and name not in nodes:
                nodes[name] = _node(graph, definition, nodes, columns, place)
        if waiting:
            opened.add(name)
            stack += waiting
        else:
            stack.pop()
    for name, definition in definitions.items():
        if name not in nodes:
            raise ValueError(f"line {definition.line}: {name} is not under the root, which is the first node")
    circuit = graph.circuit(nodes[root])
    if circuit.variables < len(names):
        raise ValueError(f"no leaf holds the column {names[circuit.variables]!r}, which the last line names")
    circuit.columns = Columns(names) if names else None
    return circuit


def _definitions(text: str) -> tuple[dict[str, _Definition], tuple[str, ...]]:
    """Each node by its name, and the columns' names. SPFlow prints a shared node once for each parent."""
    check_size(text.count("("), text.count(","))
    definitions: dict[str, _Definition] = {}
    line, counted, place = 1, 0, 0
    while True:
        gap = _BETWEEN.match(text, place)
        place = gap.end() if gap else place
        line, counted = line + text.count("\n", counted, place), place
        found = _NODE.match(text, place)
        if not found:
            break
        name, new = found[1], _Definition(line, found[2], " ".join(found[3].split()))
        if new.kind not in (*_INNER, *_LEAVES):
            raise ValueError(f"line {line}: pcnum has no {new.kind:.40}; it reads {', '.join((*_INNER, *_LEAVES))}")
        if definitions.setdefault(name, new)[1:] != new[1:]:
            raise ValueError(f"line {line}: {name} is another node on line {definitions[name].line}")
        place = found.end()
    rest = text[place:].strip()
    if not definitions or (rest and (rest[0] != "#" or "\n" in rest)):
        others = "; is the file cut short?" if definitions else f". {_OTHERS}"
        raise ValueError(
            f"line {line}: expected a named node, as in 'SumNode_0 SumNode(0.5*A, 0.5*B){{', or a last line of "
            f"columns after #, and found {rest[:40]!r}{others}"
        )
    if text.count("{", 0, place) > text.count("}", 0, place):  # a line of names may have followed
        raise ValueError(f"line {line}: a brace is never closed; is the file cut short?")
    names = tuple(name.strip() for name in rest[1:].split(";")) if rest else ()
    if len(set(names)) < len(names):
        raise ValueError(f"line {line}: two columns have the same name")
    return definitions, names


def _node(graph: Graph, definition: _Definition, nodes: dict[str, Node], columns: dict[str, int], name: str) -> Node:
    kind, children = definition.kind, [nodes[child] for child in definition.children]
    if kind == "ProductNode":
        if "*" in definition.arguments:
            raise ValueError("the children of a product have no weights")
        return graph.product(children, name=name)
    if kind == "SumNode":
        return graph.sum(
            children, [real(part.rpartition("*")[0]) for part in definition.arguments.split(",")], name=name
        )
    variable, parts = _column(definition.variable, columns), definition.arguments.partition("|")[2].split(";")
    if kind == "Histogram":
        if len(parts) not in (2, 3):  # a third list holds a point in each bin
            raise ValueError("a histogram is written Histogram(variable|[breaks];[densities])")
        breaks, densities = map(_numbers, parts[:2])
        return graph.histogram(variable, breaks, densities, whole=all(map(float.is_integer, breaks)), name=name)
    given = {key.strip(): value for key, _, value in (part.partition("=") for part in parts)}
    wanted = ["mean", "stdev"] if kind == "Gaussian" else ["p"]
    if sorted(given) != wanted:
        raise ValueError(f"a {kind} has the parameters {' and '.join(wanted)}, as in {kind}(V0|{wanted[0]}=...)")
    if kind == "Categorical":
        return graph.categorical(variable, _numbers(given["p"]), name=name)
    if kind == "Bernoulli":
        return graph.binomial(variable, 1, real(given["p"]), name=name)
    deviation = real(given["stdev"])
    return graph.gaussian(variable, real(given["mean"]), deviation * abs(deviation), name=name)


def _column(variable: str, columns: dict[str, int]) -> int:
    """Without a line of names, SPFlow calls the columns V0, V1 and so on."""
    if variable in columns:
        return columns[variable]
    if columns:
        raise ValueError(f"the last line does not name the column {variable!r:.40}")
    if not re.fullmatch(r"V\d+", variable):
        raise ValueError(f"no last line, as in '# a;b;c', says which column {variable!r:.40} is")
    return whole(variable[1:])


def _numbers(text: str) -> list[float]:
    inside = text.strip()
    if not (inside.startswith("[") and inside.endswith("]")):
        raise ValueError(f"expected a list in square brackets, and found {inside!r:.40}")
    return [real(number.strip()) for number in inside[1:-1].split(",")]
