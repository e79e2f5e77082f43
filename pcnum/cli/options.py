"""Options that several commands share, and their checks."""

from typing import Annotated

from typer import Option

import pcnum
from pcnum.arithmetic.precision import dtype_name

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
