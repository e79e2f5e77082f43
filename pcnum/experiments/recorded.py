"""What travels with the package, in a checkout and in a wheel: the notebooks, the recorded results and the manual."""

import shutil
from pathlib import Path

from pcnum.circuit.files import StrPath, atomic

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
"""The folder with the notebooks, the results and the manual, laid out as a checkout is."""
RESULTS = Path("data/results")
_FILES = ("notebooks/*.ipynb", "data/results/*.csv", "data/README.md", "docs/*.md", "docs/*.svg")


def results_in(folder: StrPath) -> Path:
    """The folder's own results, or else the recorded ones."""
    own = Path(folder) / RESULTS
    return own if own.is_dir() else SHIPPED / RESULTS


def copy_out(folder: StrPath) -> tuple[list[Path], list[Path]]:
    """Copy what `folder` lacks. Returns those files, and the ones that it left alone although they differ."""
    copied, kept = [], []
    for source in (file for pattern in _FILES for file in sorted(SHIPPED.glob(pattern))):
        target = Path(folder) / source.relative_to(SHIPPED)
        if not target.exists():
            with atomic(target) as temporary:
                shutil.copyfile(source, temporary)
            copied.append(target)
        elif target.read_bytes() != source.read_bytes():
            kept.append(target)
    return copied, kept
