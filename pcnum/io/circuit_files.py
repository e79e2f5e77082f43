"""Other programs' circuit files. Each is text, read in one pass, and nothing in it is executed."""

import os
from collections.abc import Callable
from pathlib import Path

from pcnum.circuit.circuit import Circuit
from pcnum.io.files import StrPath
from pcnum.io.node_lists import read_ace, read_juice, read_psdd
from pcnum.io.spflow_text import read_spflow

READERS: dict[str, Callable[[Path], Circuit]] = {
    ".psdd": read_psdd,
    ".jpc": read_juice,
    ".ac": read_ace,
    ".spn": read_spflow,
}


def read_circuit(path: StrPath) -> Circuit:
    """Read a circuit that another program wrote, or one that pcnum saved. The file's suffix names its format.

    The weights stay as the file has them, and its first variable is column 0. docs/graphs.md has each format.

    Args:
        path: A PSDD (.psdd), Juice's .jpc, ACE's .ac with its .lmap beside it, or SPFlow's text (.spn). A file with any
            other suffix is given to `Circuit.load`.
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
    suffix = file.suffix.lower()
    if suffix in (".lmap", ".vtree"):
        raise ValueError(f"{file} only describes variables; give the circuit's own file, which ends in .ac or .psdd")
    if suffix in READERS and not _is_pcnums(file):
        return READERS[suffix](file)
    try:
        return Circuit.load(file)
    except ValueError as error:
        if file.is_dir() or _is_pcnums(file):
            raise
        raise ValueError(f"{error}. Another program's circuit must end in {', '.join(READERS)}") from error


def _is_pcnums(file: Path) -> bool:
    """`save` takes any name. A safetensors file begins with the length of its header, and then a brace."""
    if file.is_dir():
        return True
    with file.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"
