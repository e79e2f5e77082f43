"""The line that explains why a first call takes so long."""

import os
import sys
from functools import cache


@cache
def say_compiling(device: str) -> None:
    """Once in a process. It is no warning, since nothing is wrong, and a program may turn warnings into errors."""
    if not os.environ.get("PCNUM_COMPILE_QUIETLY"):
        print(f"pcnum: compiling the {device} kernels, which can take a minute.", file=sys.stderr, flush=True)
