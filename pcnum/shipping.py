"""What travels with the package: the notebooks, the recorded results and the manual."""

import shutil
from pathlib import Path

from pcnum.files import StrPath, atomic

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
"""Laid out as a checkout is. A wheel holds it inside the package."""
RESULTS = Path("data/results")
_FILES = ("notebooks/*.ipynb", "data/results/*.csv", "data/README.md", "docs/*.md")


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
