"""What travels with the package: the notebooks, the recorded results and the manual."""

import shutil
from pathlib import Path

from pcnum.circuit.files import StrPath, atomic
from pcnum.experiments.recorded import SHIPPED

_FILES = ("notebooks/*.ipynb", "data/results/*.csv", "data/README.md", "docs/*.md", "docs/*.svg")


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
