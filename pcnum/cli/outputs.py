"""What a command may write: a new file, or one that pcnum wrote. Anything else needs --overwrite."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from pcnum.circuit.files import StrPath

Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file of your own, or a circuit, that is in the way.")]
Output = tuple[Path | None, Callable[[Path], bool]]
"""A file to write, if it was asked for, and whether one that is already there may go."""


def check_outputs(*outputs: Output, overwrite: bool, inputs: Iterable[StrPath | None] = ()) -> None:
    """Before any work: no file has two uses, each can be written, and none replaces what the user would miss."""
    used = {Path(path).resolve() for path in inputs if path and Path(path).is_file()}
    for path, is_replaceable in outputs:
        if path is None:
            continue
        file = path.resolve()
        if file in used:
            raise ValueError(f"{path} is given twice, and one use would overwrite the other")
        used.add(file)
        if file.exists() and not file.is_file():
            raise ValueError(f"{path} is a folder or a device; give the name of a file")
        folder = next(parent for parent in file.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise PermissionError(f"cannot write in {folder}")
        if file.exists() and file.stat().st_size and not overwrite and not is_replaceable(path):
            raise ValueError(f"{path} exists, and would be lost; give another name, or --overwrite to replace it")


def never(file: Path) -> bool:
    return False


def is_figure(file: Path) -> bool:
    """Whether matplotlib saved it as `plots.save` does, and its defaults do not: an undated PDF, or a PNG.

    Our PNG files have 240 dpi, and those of earlier releases 120.
    """
    content = file.read_bytes()
    if content.startswith(b"%PDF"):
        return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content
    resolutions = [b"pHYs" + 2 * round(dpi / 0.0254).to_bytes(4) for dpi in (120, 240)]  # pixels a metre, both ways
    is_png = content.startswith(b"\x89PNG") and b"Software\0Matplotlib" in content
    return is_png and any(resolution in content for resolution in resolutions)


def is_claims_page(file: Path) -> bool:
    content = file.read_bytes()
    return content.startswith(b"# Claims") and b"`pcnum claims` writes this page" in content
