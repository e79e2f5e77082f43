"""Other programs' circuit files. Each is text, read in one pass, and nothing in it is executed."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.files import StrPath
from pcnum.circuit.limits import MAX_FILE
from pcnum.io.circuit_text import (
    is_gzip,
    naming,
    read_ace,
    read_juice,
    read_psdd,
    read_spflow,
    read_start,
    read_unpacked,
)

READERS: dict[str, Callable[[Path], Circuit]] = {
    ".psdd": read_psdd,
    ".jpc": read_juice,
    ".ac": read_ace,
    ".spn": read_spflow,
}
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
