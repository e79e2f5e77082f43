"""The CPU's fast path, in Numba. A thread takes a subtree and finishes one region at a time, while it is in cache."""

import zlib
from pathlib import Path

from pcnum.kernels.step import BETA_1, BETA_2, EPSILON

# Numba's cache watches only a function's own file and its closure. So each entry point is made inside a function that
# is given this checksum of all the kernels, and uses it: only a name that is used is in the closure.
_TEXT = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
SOURCES = zlib.crc32(_TEXT + repr((BETA_1, BETA_2, EPSILON)).encode())
