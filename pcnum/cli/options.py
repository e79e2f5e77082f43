"""Options that several commands share, and their checks."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

import pcnum
from pcnum.arithmetic.precision import dtype_name
from pcnum.io.files import StrPath

SCHEMES: dict[str, pcnum.Scheme] = {
    scheme.name: scheme for scheme in (*pcnum.SCHEMES, pcnum.PowerOfTwo(compensated=False), pcnum.ExtendedRange())
}
DTYPE_NAMES = ", ".join(map(dtype_name, pcnum.DTYPES)) + ", e4m3, e5m2, or a format such as 'Posit(16, 1)'"

Device = Annotated[str, Option(help="cpu or cuda.")]
PathName = Annotated[str, Option("--path", help="plain, fast, or auto for the fast one where it exists.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress bar.")]


def scheme_named(name: str) -> pcnum.Scheme:
    for known, scheme in SCHEMES.items():
        if known.lower() == name.lower():
            return scheme
    raise ValueError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")


def check_outputs(*paths: Path | None, table: Path | None, inputs: Iterable[StrPath | None] = ()) -> None:
    """Before any long work: no file has two uses, each has a folder, and a table replaces only a table."""
    files = [path.resolve() for path in (*paths, table) if path]
    read = [Path(path).resolve() for path in inputs if path and Path(path).is_file()]
    for file in files:
        if files.count(file) > 1 or file in read:
            raise ValueError(f"{file} is given twice, and one use would overwrite the other")
        if file.is_dir():
            raise ValueError(f"{file} is a folder; give the name of a file")
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() and not os.access(file.parent, os.W_OK):
            raise PermissionError(f"cannot write in {file.parent}")
    if table and table.exists() and table.suffix.lower() != ".csv":
        raise ValueError(f"{table} exists and is not a .csv file, so a table will not replace it")
