"""Where the recorded results are, in a checkout and in an installed wheel."""

from pathlib import Path

from pcnum.circuit.files import StrPath

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
"""The folder with the notebooks, the results and the manual, laid out as a checkout is."""
RESULTS = Path("data/results")


def results_in(folder: StrPath) -> Path:
    """The folder's own results, or else the recorded ones."""
    own = Path(folder) / RESULTS
    return own if own.is_dir() else SHIPPED / RESULTS
