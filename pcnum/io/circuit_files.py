"""Other programs' circuit files. Each is text, in which nothing is executed, and an error names its place there."""

import gzip
import io
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.columns import Columns
from pcnum.circuit.files import StrPath
from pcnum.circuit.graph import Graph
from pcnum.circuit.limits import (
    MAX_CATEGORIES,
    MAX_EDGES,
    MAX_FILE,
    MAX_NODES,
    MAX_TEXT,
    MAX_WEIGHT,
    NotEnoughMemory,
    whole_number,
)
from pcnum.circuit.nodes import Node

_START = 2**16  # bytes that tell a file's kind
_COMMENTS = re.compile(rb"\A(\xef\xbb\xbf)?(\s+|(c(?=\s)|%|//)[^\r\n]*)*")
_HEADERS = {".psdd": rb"psdd\s", ".jpc": rb"jpc\s", ".ac": rb"nnf\s", ".spn": rb"\w+ (Sum|Product)Node\("}
_COMPILE = "and not a circuit. Compile it with ACE, and give the .ac file"
_OTHER_KINDS = {
    rb"\x80|PK\x03\x04(?s:.*?)data\.pkl": (
        "a pickle, as PyJuice and torch.save write them. pcnum never unpickles, since that can run any code. "
        "Load it with its own library, and give its nodes to pcnum.Graph"
    ),
    rb"PK\x03\x04|\xfd7zXZ|BZh\d|\x28\xb5\x2f\xfd": "packed with zip, xz, bzip2 or zstd, and pcnum unpacks only gzip",
    rb"\xff\xfe|\xfe\xff": "text in UTF-16. Save it as UTF-8",
    rb"\x93NUMPY|\x89HDF": "NumPy's or HDF5's file of arrays. Give the arrays to Circuit.from_arrays",
    rb"net\s*\{": f"a Bayesian network in Hugin's format, {_COMPILE}",
    rb"network\s[^{]*\{": f"a Bayesian network in the format BIF, {_COMPILE}",
    rb"(?s:<.*?)<(BIF|smile)\b|<(BIF|smile)\b": f"a Bayesian network in XMLBIF or GeNIe's XML, {_COMPILE}",
    rb"(BAYES|MARKOV)\s": f"a graphical model in the format UAI, {_COMPILE}",
    rb"cc\$": "ACE's map of literals, which only describes variables. Give the .ac file beside it",
    rb"vtree\s": "a vtree, which only describes variables. Give the .psdd file, which needs no vtree",
    rb"sdd\s": "an SDD, which is a logical formula without weights. pcnum reads PSDDs",
    rb"p cnf\s": "a logical formula in the format DIMACS, and not a circuit",
    rb"Logisi?tic Circuit": "a logistic circuit, which is a classifier and not a distribution",
    rb"[(\s]*([\d.e+-]+\s*\*[(\s]*)*[A-Z]\w*\([^()|]*\|": (
        "the text of SPFlow's spn_to_str_equation. pcnum reads the text of spn_to_str_ref_graph, so save that: "
        "spn.io.Text has it, and also str_to_spn, which reads this file"
    ),
    rb"version https://git-lfs": "a pointer of Git LFS, and not the file itself. Fetch that with git lfs pull",
    rb"(?i:<!doctype html|<html)": "a web page. Download the raw file that it shows",
    rb'\{\s*"': "JSON, from which pcnum reads no circuit. Give its nodes to pcnum.Graph",
}
_LOG_WEIGHTS = math.log(sys.float_info.min), math.log(MAX_WEIGHT)
_LINE = re.compile(r"^[^\S\n]*([^\sc].*)", re.MULTILINE)  # neither blank nor a comment
_PIECE = 2**20  # characters that are split at once, to count a line's fields in little memory
_NO_LINE_END = "it has no line end, so the file may be cut short inside it. If the file is whole, add a line end"

_NODE = re.compile(r"(\w+)[ \t]+(\w+)\(([^()]*)\)")
_BETWEEN = re.compile(r"[\s{}]*")
_INNER = ("SumNode", "ProductNode")
_LEAVES = ("Histogram", "Gaussian", "Bernoulli", "Categorical")
_OTHERS = "Other programs' formats end in .spn too, and pcnum reads only the text of SPFlow's spn_to_str_ref_graph"


def read_circuit(path: StrPath) -> Circuit:
    """Read a circuit that another program wrote, or one that pcnum saved. The file's suffix names its format.

    The weights stay as the file has them, and its first variable is column 0. A PSDD needs no vtree. Juice's leaves
    may be literals, indicators, categorical, binomial or Gaussian, and PyJuice's .jpc, a pickle, is refused. The V
    lines of an .lmap give the columns. SPFlow's text is that of `spn_to_str_ref_graph`.

    Args:
        path: A PSDD (.psdd), Juice's .jpc, ACE's .ac with its .lmap beside it, or SPFlow's text (.spn), each
            with or without a further .gz. A file that `Circuit.save` wrote may have any name.
    Returns:
        The circuit, on the CPU. An error names the line at fault.
    Example:
        >>> with open("coin.psdd", "w") as file:
        ...     print("psdd 1", "T 0 0 1 -1.3862943611198906", sep="\\n", file=file)
        >>> pcnum.read_circuit("coin.psdd")([[0], [1]]).exp().round(decimals=4).tolist()
        [0.75, 0.25]
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be the name of a file, not a {type(path).__name__}")
    file = Path(path)
    if file.is_dir():
        raise ValueError(f"{file} is a folder; give the name of a circuit's file")
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    with naming(f"cannot read {file}"):
        start = read_start(file, _START)
        if start[4:9] != b"\0\0\0\0{":  # `save` takes any name. Its files begin with a length, and then a brace
            _check_kind(start, suffix)
            return READERS[suffix](file)
        if is_gzip(file):
            with TemporaryDirectory() as folder:  # safetensors reads a header only from a file
                unpacked = Path(folder, file.stem)
                unpacked.write_bytes(read_unpacked(file, MAX_FILE))
                return Circuit.load(unpacked)
    return Circuit.load(file)


def _check_kind(start: bytes, suffix: str) -> None:
    """Refuse a file whose first bytes or whose suffix no reader takes, and say what it is."""
    content = _COMMENTS.sub(b"", start)
    for own, pattern in _HEADERS.items():
        if own != suffix and re.match(pattern, content, re.IGNORECASE):
            raise ValueError(f"its content is that of a {own} file, so its name must end in {own} or {own}.gz")
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, content):
            raise ValueError(f"it is {kind}")
    if suffix not in READERS:
        raise ValueError(
            f"it is not a circuit that pcnum saved, and another program's circuit must end in {', '.join(READERS)}"
        )


def read_text(file: Path) -> str:
    """The file's text, with "\\n" for every kind of line end."""
    return io.TextIOWrapper(io.BytesIO(read_unpacked(file, MAX_TEXT)), encoding="utf-8-sig").read()


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` in front of an error's message, in the stead of a node's name that begins with it."""
    try:
        yield
    except NotEnoughMemory:
        raise
    except ValueError as error:
        raise ValueError(f"{place}: " + re.sub(rf"^{re.escape(place)}( of .*?)?: ", "", str(error))) from None


def check_size(nodes: int, edges: int) -> None:
    if nodes > MAX_NODES or edges > MAX_EDGES:
        raise ValueError(f"the file passes the limit of {MAX_NODES:,} nodes, or that of {MAX_EDGES:,} edges")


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
    if abs(number) < sys.float_info.min and text.lower().partition("e")[0].strip().strip("+-0."):
        raise ValueError(f"{text:.30} is too near to 0 for float64 to keep its digits")
    return number


def is_gzip(path: StrPath) -> bool:
    with Path(path).open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"


def read_start(path: StrPath, size: int) -> bytes:
    """The first `size` bytes of the file, or of what it unpacks to if it is gzip's."""
    try:
        with gzip.open(path) if is_gzip(path) else Path(path).open("rb") as stream:
            return stream.read(size)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is a gzip file that is cut short or damaged: {error}") from None


def read_unpacked(path: StrPath, limit: int) -> bytes:
    content = read_start(path, limit + 1)
    if len(content) > limit:
        raise ValueError(f"it holds more than the limit of {limit >> 20:,} MiB")
    return content


# The formats with one node on each line, children first: PSDDs, Juice's .jpc, and ACE's .ac with its .lmap.
#
# The root is the last node, so the first lines of such a file are often a circuit too. Only the header's count and the
# last line end tell a whole file from one that was cut short.


class _NodeList:
    """A file's `lines` of nodes, each with its name, the `count` in its header, and the nodes so far, by their ids."""

    def __init__(self, text: str, header: str) -> None:
        self.graph, self.count = Graph(), None
        self.lines: list[tuple[str, str]] = []
        self.nodes: dict[int, Node] = {}
        self.elements = 0  # of a PSDD's D lines. Each is a product that has no line of its own
        number, start, edges = 1, 0, 0
        for found in _LINE.finditer(text):
            number, start = number + text.count("\n", start, found.start()), found.start()
            name, line = f"line {number}", found[1]
            with naming(name):
                if not self.lines and line.split(maxsplit=1)[0].lower() == header:
                    self.count = max(map(whole, line.split(maxsplit=2)[1:2]), default=None)
                    continue
                fields = sum(len(line[first : first + _PIECE].split()) for first in range(0, len(line), _PIECE))
                numbers = max(0, fields - 4)  # after the kind, the id, the vtree and a count
                edges += numbers // 2 if line[0] == "S" else numbers
                self.elements += numbers // 3 if line[0] == "D" else 0
                self.lines.append((name, line))
                check_size(len(self.lines) + self.elements, edges)
            self.ended = found.end() < len(text)
        if not self.lines:
            raise ValueError("it holds no nodes")

    def require_whole(self, header: str) -> None:
        """For the formats whose writers count every line, and end each."""
        if self.count is None:
            raise ValueError(f"it has no header, such as '{header} {len(self.lines)}', to show that it is whole")
        if self.count != len(self.lines):
            raise self.miscounted()
        if not self.ended:
            raise ValueError(f"{self.lines[-1][0]}: {_NO_LINE_END}")

    def miscounted(self) -> ValueError:
        return ValueError(
            f"its header counts {self.count:,} nodes, but it has {len(self.lines):,}, up to {self.lines[-1][0]}. "
            "The file is cut short, or its count is wrong"
        )

    def read(self, read_node: Callable[[list[str], str], tuple[int, Node]]) -> Node:
        """The root. `read_node` takes a line's fields and its name, and gives the node's id and the node."""
        for name, line in self.lines:
            with naming(name):
                key, node = read_node(line.split(), name)
                if key in self.nodes:
                    raise ValueError(f"an earlier line has the id {key} too")
            self.nodes[key] = node
        return node

    def children(self, ids: list[str]) -> list[Node]:
        try:
            return [self.nodes[whole(text)] for text in ids]
        except KeyError as error:
            raise ValueError(f"its child {error} is on no earlier line") from None


def _exp(text: str) -> float:
    """A weight, from its logarithm."""
    log = real(text)
    if log != -math.inf and not _LOG_WEIGHTS[0] <= log <= _LOG_WEIGHTS[1]:
        raise ValueError("the log-weight {:g} is neither -inf nor from {:.0f} to {:.0f}".format(log, *_LOG_WEIGHTS))
    return math.exp(log)


def _chances(text: str) -> tuple[float, float]:
    """1 - p and p, from log p. The difference itself would be 0 for a logarithm above -1e-16."""
    if real(text) > 0:
        raise ValueError("a log-probability is above 0")
    return abs(math.expm1(real(text))), _exp(text)


def _column(text: str) -> int:
    if whole(text) < 1:
        raise ValueError(f"variables are counted from 1, and this is {text}")
    return whole(text) - 1


def _literal(text: str) -> tuple[int, int]:
    """Its column and its value."""
    literal = whole(text)
    if not literal:
        raise ValueError("a literal is a variable, counted from 1, or its negative, and never 0")
    return abs(literal) - 1, int(literal > 0)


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
    text = read_text(file)
    nodes = _NodeList(text, "psdd")
    graph, count, lines = nodes.graph, nodes.count, len(nodes.lines)
    name, last = nodes.lines[-1]
    if count is not None and count > lines and not _may_count_more(nodes, count - lines, text):
        raise nodes.miscounted()
    unused: dict[Node, None] = {}  # the sums that are nobody's child so far, in order

    def read_node(fields: list[str], name: str) -> tuple[int, Node]:
        if fields[0] == "L" and len(fields) in (3, 4):  # some programs leave the vtree out
            return whole(fields[1]), graph.indicator(*_literal(fields[-1]), name=name)
        if fields[0] == "T" and len(fields) in (5, 6):  # some give the false literal's weight too, first
            weights = list(_chances(fields[4])) if len(fields) == 5 else [_chances(log)[1] for log in fields[4:]]
            children = [graph.indicator(_column(fields[3]), value, name=name) for value in (0, 1)]
        elif fields[0] == "D":
            rest = _counted(fields, 3, 3)
            primes, subs, weights = nodes.children(rest[::3]), nodes.children(rest[1::3]), list(map(_exp, rest[2::3]))
            children = [graph.product(pair, name=name) for pair in zip(primes, subs, strict=True)]
            for child in primes + subs:
                unused.pop(child, None)
        else:
            raise _unknown(fields, "L with a literal, T with a variable and its log-probability, or D")
        node = graph.sum(children, weights, name=name)
        unused[node] = None
        return whole(fields[1]), node

    root = nodes.read(read_node)
    with naming(name):
        if not nodes.ended:
            _check_last_weight(last.split())
        if count != lines and (last[0] != "D" or len(unused) > 1):
            fault = f"no node uses that of {next(iter(unused)).name}" if last[0] == "D" else "it is a leaf"
            raise ValueError(
                f"the last node is the root, but {fault}, so the file may be cut short. If it is whole, give it the "
                f"header 'psdd {lines}'"
            )
    return graph.circuit(root)


def _may_count_more(nodes: _NodeList, surplus: int, text: str) -> bool:
    """Whether a PSDD can be whole, although its header counts more nodes than it has lines."""
    rows = [line.split(maxsplit=4)[:4] for _, line in nodes.lines]
    if rows[-1][:2] == ["D", "0"]:  # the SDD package gives that id to the root, and other programs to a leaf
        return True
    if text.startswith("c this file was saved by ProbabilisticCircuits.jl"):  # whose count is exact
        return False
    # The Circuit Model Zoo's headers add 88% to 96% of the elements, and its files list the literals under each T.
    lists_literals = {row[-1] for row in rows if row[0] == "T"} <= {row[-1] for row in rows if row[0] == "L"}
    return lists_literals and 0.75 * nodes.elements <= surplus < nodes.elements


def _check_last_weight(fields: list[str]) -> None:
    """LearnPSDD writes no line end after the root, so there the last number must itself show that it is whole."""
    if fields[0] != "D":
        raise ValueError(_NO_LINE_END)
    total = math.fsum(map(_exp, fields[6::3]))
    if abs(total - 1) > 1e-9:
        raise ValueError(f"a PSDD's weights add up to 1, and these add up to {total:.10g}. Also, {_NO_LINE_END}")
    # The sum hardly feels a small weight's last digits. A float64 has 16 or 17, and the 17th is below its rounding.
    digits = re.fullmatch(r"-?([\d.]+)(e-?\d+)?", fields[-1], re.IGNORECASE)
    is_full = digits is not None and len(digits[1].replace(".", "").lstrip("0")) >= 16
    if not is_full and not (fields[3] == "1" and total == 1):
        raise ValueError(_NO_LINE_END)


def read_juice(file: Path) -> Circuit:
    nodes = _NodeList(read_text(file), "jpc")
    nodes.require_whole("jpc")
    graph, sizes = nodes.graph, _juice_sizes(nodes.lines)

    def read_node(fields: list[str], name: str) -> tuple[int, Node]:
        kind, rest = fields[0], fields[3:]
        if (kind, len(rest)) in (("L", 1), ("I", 2)):
            column, value = _literal(rest[0]) if kind == "L" else (_column(rest[0]), whole(rest[1]))
            node = graph.indicator(column, value, categories=sizes.get(column, 2), name=name)
        elif kind == "C" and len(rest) > 1:
            node = graph.categorical(_column(rest[0]), list(map(_exp, rest[1:])), name=name)
        elif kind == "B" and len(rest) == 3:
            q, p = _chances(rest[2])
            node = graph.binomial(_column(rest[0]), whole(rest[1]), p, q=q, name=name)
        elif kind == "G" and len(rest) == 3:
            deviation = real(rest[2])
            node = graph.gaussian(_column(rest[0]), real(rest[1]), deviation * abs(deviation), name=name)
        elif kind == "P":
            node = graph.product(nodes.children(_counted(fields, 3, 1)), name=name)
        elif kind == "S":
            rest = _counted(fields, 3, 2)
            node = graph.sum(nodes.children(rest[::2]), list(map(_exp, rest[1::2])), name=name)
        else:
            raise _unknown(fields, "P, S, or a leaf L, I, C, B or G with its numbers")
        return whole(fields[1]), node

    return graph.circuit(nodes.read(read_node))


def _juice_sizes(lines: list[tuple[str, str]]) -> dict[int, int]:
    """An indicator does not say how many values its variable takes, so that is the most that any of its leaves has."""
    sizes: dict[int, int] = {}
    for name, line in lines:
        if line[0] in "ICB" and len(fields := line.split()) > 4:
            with naming(name):
                size = len(fields) - 4 if line[0] == "C" else max(2, whole(fields[4]) + 1)
                column = _column(fields[3])
            sizes[column] = max(size, sizes.get(column, 0))
    return sizes


def read_ace(file: Path) -> Circuit:
    nodes = _NodeList(read_text(file), "nnf")
    nodes.require_whole("nnf")
    graph, beside = nodes.graph, _map_beside(file)
    with naming(beside.name):
        literals, sizes = _read_literals(beside, graph)

    def read_node(fields: list[str], name: str) -> tuple[int, Node]:
        if fields[0] in ("l", "L") and len(fields) == 2:
            if whole(fields[1]) not in literals:
                raise ValueError(f"{beside.name} has no literal {fields[1]}; is that file cut short?")
            node = literals[whole(fields[1])]
        elif fields[0] in ("*", "A"):
            node = graph.product(nodes.children(_counted(fields, 1, 1, 0)), name=name)
        elif fields[0] in ("+", "O"):  # after O stands the variable that its children disagree on
            node = graph.sum(nodes.children(_counted(fields, 1 if fields[0] == "+" else 2, 1, 0)), name=name)
        else:
            raise _unknown(fields, "l with a literal, * or +")
        return len(nodes.nodes), node

    root = nodes.read(read_node)
    # The value does not depend on a variable that the circuit never mentions, so that gets a factor of 1 in each state.
    held, ones = set(graph.variables(root)), []
    for column, (variable, size) in enumerate(sizes.items()):
        if column not in held:
            ones.append(graph.categorical(column, [1.0] * size, name=f"the smoothing of {variable}"))
    circuit = graph.circuit(graph.product([root, *ones], name=root.name) if ones else root)
    circuit.columns = Columns(tuple(sizes))
    return circuit


def _map_beside(file: Path) -> Path:
    """Either file may be packed without the other."""
    plain = file.with_suffix("") if file.suffix.lower() == ".gz" else file
    endings = (".LMAP", ".LMAP.GZ", ".LMAP.gz") if plain.suffix.isupper() else (".lmap", ".lmap.gz")
    choices = [plain.with_name(plain.stem + ending) for ending in endings]
    for choice in choices:
        if choice.is_file():
            return choice
    raise FileNotFoundError(f"{file} needs its map of literals beside it, and there is no {choices[0]}")


def _read_literals(file: Path, graph: Graph) -> tuple[dict[int, Node], dict[str, int]]:
    """The node of each literal in an .lmap, and each variable's name and size, in the order of the columns."""
    text = read_text(file)
    check_size(text.count("cc$"), text.count("$"))
    lines = [(n, line.strip().split("$")[1:]) for n, line in enumerate(text.split("\n"), 1) if "cc$" in line]
    if "cc$" in text.rpartition("\n")[2]:
        raise ValueError(f"line {lines[-1][0]}: {_NO_LINE_END}")
    is_older = not any(fields[0] == "K" for _, fields in lines)
    variables: dict[str, tuple[int, int]] = {}  # each one's column and size
    literals: dict[int, Node] = {}
    weight_of, literal_kinds = real, ("I", "C", "P", "A")  # an indicator, and three names for a constant
    for number, (kind, *fields) in sorted(lines, key=lambda line: line[1][0] in literal_kinds):
        with naming(f"line {number}"):
            if len(fields) < {"K": 1, "S": 1, "V": 2, "C": 2, "P": 2, "A": 2, "I": 5}.get(kind, 0):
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
                size = whole_number("the number of states", whole(fields[1]), most=MAX_CATEGORIES)
                variables[fields[0]] = len(variables), size
            if kind not in literal_kinds:
                continue
            if whole(fields[0]) in literals:
                raise ValueError(f"an earlier line has the literal {fields[0]} too")
            weight, label = weight_of(fields[1]), f"line {number} of {file.name}"
            node = graph.constant(weight, name=label)
            if kind == "I":
                # The older ACE writes the variable and its state's name, and the newer an operation and the variable.
                variable = fields[2] if is_older and fields[2] in variables else fields[3]
                if variable not in variables:
                    raise ValueError(f"no line of the kind V has the variable {variable!r:.40}")
                column, size = variables[variable]
                indicator = graph.indicator(column, whole(fields[4]), categories=size, name=label)
                node = indicator if weight == 1 else graph.product([node, indicator], name=label)
            literals[whole(fields[0])] = node
    return literals, {variable: size for variable, (_, size) in variables.items()}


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
    variable, parts = _named_column(definition.variable, columns), definition.arguments.partition("|")[2].split(";")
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


def _named_column(variable: str, columns: dict[str, int]) -> int:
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


READERS = {".psdd": read_psdd, ".jpc": read_juice, ".ac": read_ace, ".spn": read_spflow}
