"""The formats with one node on each line, children first: PSDDs, Juice's .jpc, and ACE's .ac with its .lmap."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.graph import Graph
from pcnum.circuit.limits import MAX_NODES, MAX_TEXT, MAX_WEIGHT
from pcnum.circuit.nodes import Node
from pcnum.circuit.notices import warn
from pcnum.io.tables.columns import Columns

_PICKLES = (b"\x80", b"PK\x03\x04")  # how a pickle begins, and torch's zip archive of one
_LOG_WEIGHTS = math.log(sys.float_info.min), math.log(MAX_WEIGHT)


def read_text(file: Path) -> str:
    if file.stat().st_size > MAX_TEXT:
        raise ValueError(f"{file} has {file.stat().st_size >> 20:,} MiB, and the limit is {MAX_TEXT >> 20} MiB")
    with file.open("rb") as stream:
        if stream.read(4).startswith(_PICKLES):
            raise ValueError(
                f"{file} is a pickle, as PyJuice and torch.save write them. pcnum never unpickles, since that can run "
                "any code. Load it with its own library, and give its nodes to pcnum.Graph"
            )
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not text in UTF-8: {error}") from None


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def whole(text: str) -> int:
    if len(text) > 20 or not text.removeprefix("-").isdecimal():
        raise ValueError(f"{text!r:.30} is not a whole number")
    return int(text)


def real(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{text!r:.30} is not a number")
    if abs(number) < sys.float_info.min and text.lower().partition("e")[0].strip("+-0."):
        raise ValueError(f"{text:.30} is too near to 0 for float64 to keep its digits")
    return number


def _exp(text: str) -> float:
    """A weight, from its logarithm."""
    log = real(text)
    if log != -math.inf and not _LOG_WEIGHTS[0] <= log <= _LOG_WEIGHTS[1]:
        raise ValueError("the log-weight {:g} is neither -inf nor from {:.0f} to {:.0f}".format(log, *_LOG_WEIGHTS))
    return math.exp(log)


class _NodeList:
    """The nodes so far, by their ids. The last is the root."""

    def __init__(self, file: Path, header: str) -> None:
        self.file, self.header, self.graph = file, header, Graph()
        self.nodes: dict[int, Node] = {}
        self.unused: set[Node] = set()  # the sums and products that are nobody's child so far

    def read(self, text: str, read_node: Callable[[list[str], str], tuple[int, Node]]) -> Circuit:
        """`read_node` takes a line's fields and its name, and gives the node's id and the node."""
        lines = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.lstrip()[:1] not in ("", "c")]
        if len(lines) > MAX_NODES:
            raise ValueError(f"it has {len(lines):,} lines of nodes, and the limit is {MAX_NODES:,}")
        root = None
        for number, line in lines:
            fields, name = line.split(), f"line {number}"
            try:
                if root is None and fields[0].lower() == self.header:
                    if max(map(whole, fields[1:2]), default=0) > MAX_NODES:
                        raise ValueError(f"the header counts {fields[1]} nodes, and the limit is {MAX_NODES:,}")
                    continue
                key, root = read_node(fields, name)
                if key in self.nodes:
                    raise ValueError(f"an earlier line has the id {key} too")
            except ValueError as error:
                raise ValueError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from None
            self.nodes[key] = root
            if root.children and fields[0] not in ("T", "L", "l"):
                self.unused.add(root)
        if root is None:
            raise ValueError("it holds no nodes")
        try:
            circuit = self.graph.circuit(root)
        except ValueError as error:
            raise ValueError(f"{error}. The root is the last node, so is the file cut short?") from None
        if stray := self.unused - {root}:
            warn(
                f"{self.file} has {len(stray):,} sums or products that no node uses, first on "
                f"{min((node.name for node in stray), key=lambda name: (len(name), name))}. They are left out. "
                "The root is the last node, so is the file cut short?"
            )
        return circuit

    def children(self, ids: list[str]) -> list[Node]:
        try:
            children = [self.nodes[whole(text)] for text in ids]
        except KeyError as error:
            raise ValueError(f"its child {error} is on no earlier line") from None
        self.unused.difference_update(children)
        return children

    def literal(self, text: str, name: str) -> Node:
        literal = whole(text)
        if not literal:
            raise ValueError("a literal is a variable, counted from 1, or its negative, and never 0")
        return self.graph.indicator(abs(literal) - 1, int(literal > 0), name=name)


def _counted(fields: list[str], place: int, each: int, least: int = 1) -> list[str]:
    """The fields after the count at `place`, which has `each` of them for a child."""
    if len(fields) <= place:
        raise ValueError("it ends before its number of children")
    count, rest = whole(fields[place]), fields[place + 1 :]
    if count < least:
        raise ValueError(f"it counts {count} children")
    if len(rest) != each * count:
        raise ValueError(f"it counts {count:,} children, which take {each * count:,} numbers, but has {len(rest):,}")
    return rest


def _unknown(fields: list[str], known: str) -> ValueError:
    return ValueError(f"expected {known}, and found {' '.join(fields[:8])!r:.60}")


def read_psdd(file: Path) -> Circuit:
    text, nodes = read_text(file), _NodeList(file, "psdd")
    graph = nodes.graph

    def read_node(fields: list[str], name: str) -> tuple[int, Node]:
        if fields[0] == "L" and len(fields) in (3, 4):  # some programs leave the vtree out
            node = nodes.literal(fields[-1], name)
        elif fields[0] == "T" and len(fields) in (5, 6):  # some give the false literal's weight too, first
            variable, weights = whole(fields[3]), [_exp(log) for log in fields[4:]]
            if max(weights) > 1:
                raise ValueError("a log-probability is above 0")
            if len(weights) == 1:
                weights.insert(0, abs(math.expm1(real(fields[4]))))
            if variable < 1:
                raise ValueError(f"variables are counted from 1, and this is {variable}")
            node = graph.sum([graph.indicator(variable - 1, value, name=name) for value in (0, 1)], weights, name=name)
        elif fields[0] == "D":
            rest = _counted(fields, 3, 3)
            pairs = zip(nodes.children(rest[::3]), nodes.children(rest[1::3]), strict=True)
            node = graph.sum([graph.product(pair, name=name) for pair in pairs], list(map(_exp, rest[2::3])), name=name)
        else:
            raise _unknown(fields, "L with a literal, T with a variable and its log-probability, or D")
        return whole(fields[1]), node

    with reading(file):
        return nodes.read(text, read_node)


def read_juice(file: Path) -> Circuit:
    text, nodes = read_text(file), _NodeList(file, "jpc")

    def read_node(fields: list[str], name: str) -> tuple[int, Node]:
        if fields[0] == "L" and len(fields) == 4:
            node = nodes.literal(fields[3], name)
        elif fields[0] == "P":
            node = nodes.graph.product(nodes.children(_counted(fields, 3, 1)), name=name)
        elif fields[0] == "S":
            rest = _counted(fields, 3, 2)
            node = nodes.graph.sum(nodes.children(rest[::2]), list(map(_exp, rest[1::2])), name=name)
        else:
            raise _unknown(fields, "L with a literal, P or S")
        return whole(fields[1]), node

    with reading(file):
        return nodes.read(text, read_node)


def read_ace(file: Path) -> Circuit:
    text, nodes = read_text(file), _NodeList(file, "nnf")
    graph, beside = nodes.graph, file.with_suffix(".LMAP" if file.suffix.isupper() else ".lmap")
    if not beside.is_file():
        raise FileNotFoundError(f"{file} needs its map of literals beside it, and there is no {beside}")
    literals, names = _read_literals(beside, graph)

    def read_node(fields: list[str], name: str) -> tuple[int, Node]:
        if fields[0] in ("l", "L") and len(fields) == 2:
            if whole(fields[1]) not in literals:
                raise ValueError(f"{beside.name} has no literal {fields[1]}")
            node = literals[whole(fields[1])]
        elif fields[0] in ("*", "A"):
            node = graph.product(nodes.children(_counted(fields, 1, 1, 0)), name=name)
        elif fields[0] in ("+", "O"):  # after O stands the variable that its children disagree on
            node = graph.sum(nodes.children(_counted(fields, 1 if fields[0] == "+" else 2, 1, 0)), name=name)
        else:
            raise _unknown(fields, "l with a literal, * or +")
        return len(nodes.nodes), node

    with reading(file):
        circuit = nodes.read(text, read_node)
        if circuit.variables < len(names):
            raise ValueError(f"{beside.name} has no indicator for its variable {names[circuit.variables]!r}")
    circuit.columns = Columns(names)
    return circuit


def _read_literals(file: Path, graph: Graph) -> tuple[dict[int, Node], tuple[str, ...]]:
    """The node of each literal in an .lmap, and the variables' names."""
    lines = [(n, line.strip().split("$")[1:]) for n, line in enumerate(read_text(file).split("\n"), 1) if "$" in line]
    variables: dict[str, tuple[int, int]] = {}  # each one's column and size
    literals: dict[int, Node] = {}
    weight_of = real
    with reading(file):
        for number, (kind, *fields) in sorted(lines, key=lambda line: line[1][0] in ("I", "C")):  # the literals last
            name = f"line {number} of {file.name}"
            try:
                if len(fields) < {"K": 1, "S": 1, "V": 2, "C": 2, "I": 5}.get(kind, 0):
                    raise ValueError(f"it has too few fields for a line of the kind {kind}")
                if kind == "K" and fields[0] != "ALWAYS_SUM":
                    raise ValueError(f"the circuit was compiled for {fields[0]:.40}, and only ALWAYS_SUM has just sums")
                if kind == "S":
                    if fields[0] not in ("NORMAL", "LOG_E"):
                        raise ValueError(f"the weights are in the space {fields[0]:.40}, and not in NORMAL or LOG_E")
                    weight_of = real if fields[0] == "NORMAL" else _exp
                if kind == "V":
                    if fields[0] in variables:
                        raise ValueError(f"an earlier line has the variable {fields[0]!r:.40} too")
                    variables[fields[0]] = len(variables), whole(fields[1])
                if kind in ("I", "C"):
                    if whole(fields[0]) in literals:
                        raise ValueError(f"an earlier line has the literal {fields[0]} too")
                    weight = weight_of(fields[1])
                    node = graph.constant(weight, name=name)
                    if kind == "I":
                        if fields[3] not in variables:
                            raise ValueError(f"no line of the kind V has the variable {fields[3]!r:.40}")
                        column, size = variables[fields[3]]
                        indicator = graph.indicator(column, whole(fields[4]), categories=size, name=name)
                        node = indicator if weight == 1 else graph.product([node, indicator], name=name)
                    literals[whole(fields[0])] = node
            except ValueError as error:
                raise ValueError(f"line {number}: {str(error).removeprefix(f'{name}: ')}") from None
    return literals, tuple(variables)
