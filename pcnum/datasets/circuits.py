"""Circuits that others have published, and five tables of binary variables. None of them comes with the package."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pcnum.circuit.files import StrPath
from pcnum.circuit.limits import one_of
from pcnum.datasets.download import fetch, search_folders

HOST = "https://raw.githubusercontent.com"
_ZOO = "UCLA-StarAI/Circuit-Model-Zoo/14aa2a5afdbb34e067baeb44826d3df23b42c35d/psdds"
_GRAPHOPT = "nimish15shah/GRAPHOPT/8decb7305d767299b8a51ccf8225b345d9159439/workloads/psdd/circuits"
_JUICE = "Tractables/ProbabilisticCircuits.jl/03bbf22"
_PROBLP = "nimish15shah/ProbLP/c6e2e1c/benchmarks"
_SPNC = "esa-tu-darmstadt/spn-compiler/2fa7fd6aa485314f719febaa1b37a4fb757d071a/resources/spns"
BINARY_SETS = ("nltcs", "plants", "baudio", "dna", "bbc")


class Published(NamedTuple):
    """A file in the `folder` of its format, its `source` on GitHub with the commit, and its md5."""

    folder: str
    source: str
    md5: str


FILES = {
    "nltcs.psdd": Published("psdd", f"{_ZOO}/nltcs.psdd", "bbd139d2a16de431c3f8b1de1749b276"),
    "plants.psdd": Published("psdd", f"{_ZOO}/plants.psdd", "9e5d8b2e051fbaf7683726293d5948b4"),
    "baudio.psdd": Published("psdd", f"{_ZOO}/baudio.psdd", "010ffcba2cb754ed3d95b7dc65c7655d"),
    "dna.psdd": Published("psdd", f"{_GRAPHOPT}/dna.psdd", "198a874199929c749cdd76862ac2ac20"),
    "bbc.psdd": Published("psdd", f"{_ZOO}/bbc.psdd", "8da74c39023fe47d07331e3b6110d78f"),
    "mnist_cats8_181.jpc": Published("juice", f"{_JUICE}/mnist_cats8_181.jpc", "c4ccb6f54c25ab2a2ee75d8aec289915"),
    "alarm.net.ac": Published("ace", f"{_PROBLP}/alarm.net.ac", "d82a56b129d4585f9017ef4c4bae2032"),
    "alarm.net.lmap": Published("ace", f"{_PROBLP}/alarm.net.lmap", "d220889e8911442fba80fc68049ae521"),
    "HAR_TAN26F.net.ac": Published("ace", f"{_PROBLP}/HAR_TAN26F.net.ac", "55570033178ee633878571ea41f7c275"),
    "HAR_TAN26F.net.lmap": Published("ace", f"{_PROBLP}/HAR_TAN26F.net.lmap", "a74d00170c906de1fa922794aafdbea1"),
    "NLTCS_200.spn": Published("spflow", f"{_SPNC}/NLTCS_200/structure.spn", "d0f66134f6791628adfed9bf6b30d482"),
    "NIPS5.spn": Published("spflow", f"{_SPNC}/NIPS5/structure.spn", "b7fceae96207bdda0142e7a6c6aca4b3"),
    "NIPS80.spn": Published("spflow", f"{_SPNC}/NIPS80/structure.spn", "0f5f839f6fcc49a6793dc43f0429bd42"),
}
CIRCUITS = tuple(name for name in FILES if not name.endswith(".lmap"))


def fetch_circuit(name: str, root: StrPath | None = None, *, download: bool = True) -> Path:
    """Find a published circuit's file, and download it from its pinned source if it is not there yet.

    Args:
        name: One of `pcnum.datasets.CIRCUITS`, such as "plants.psdd".
        root: The folder to look in and to download to, as in `load_dataset`. The files go into its `circuits`.
        download: Whether to download a file that is missing.
    Returns:
        The file's path, for `read_circuit`. An .ac file has its .lmap beside it.
    Example:
        >>> pcnum.fetch_circuit("dna.psdd", "empty", download=False)
        Traceback (most recent call last):
        FileNotFoundError: dna.psdd was not found, and downloading is turned off. ...
    """
    names = [one_of("name", name, CIRCUITS), *([name.removesuffix("ac") + "lmap"] if name.endswith(".ac") else [])]
    folders, destination = search_folders(f"circuits/{FILES[name].folder}", root)
    for folder in folders:
        if all((folder / file).is_file() for file in names):
            return folder / name
    for file in (file for file in names if not (destination / file).exists()):
        url = f"{HOST}/{FILES[file].source}"
        advice = f"It is published at {url}. Save it as {folders[0] / file}"
        fetch(url, destination / file, FILES[file].md5, download, file, advice)
    return destination / name


def load_binary_set(name: str, split: str) -> np.ndarray:
    """The split "train", "valid" or "test" of one of the `BINARY_SETS`, as uint8 [rows, variables]."""
    folders, _ = search_folders(f"twenty/{one_of('name', name, BINARY_SETS)}", None)
    for file in (folder / f"{name}.{split}.data{packed}" for folder in folders for packed in ("", ".gz")):
        if file.is_file():
            return pd.read_csv(file, header=None, dtype=np.uint8).to_numpy()
    raise FileNotFoundError(
        f"{name}, one of the twenty binary density benchmarks, was not found. "
        f"Put {name}.train.data, {name}.valid.data and {name}.test.data in {folders[0]}"
    )
