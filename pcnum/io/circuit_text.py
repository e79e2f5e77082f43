"""What the readers of other programs' circuits share: the text of a file, its numbers, and errors that name a place."""

import io
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pcnum.circuit.limits import MAX_EDGES, MAX_NODES, MAX_TEXT, NotEnoughMemory
from pcnum.io.files import read_unpacked


def read_text(file: Path) -> str:
    """The file's text, with "\\n" for every kind of line end."""
    return io.TextIOWrapper(io.BytesIO(read_unpacked(file, MAX_TEXT)), encoding="utf-8-sig").read()


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` in front of an error's message, in the stead of a node's name that begins with it."""
    try:
        yield
    except NotEnoughMemory:
        raise
    except ValueError as error:
        raise ValueError(f"{place}: " + re.sub(rf"^{re.escape(place)}( of .*?)?: ", "", str(error))) from None


def check_size(nodes: int, edges: int) -> None:
    if nodes > MAX_NODES or edges > MAX_EDGES:
        raise ValueError(f"the file passes the limit of {MAX_NODES:,} nodes, or that of {MAX_EDGES:,} edges")


def whole(text: str) -> int:
    if len(text) > 20 or not text.removeprefix("-").isdecimal():
        raise ValueError(f"{text!r:.30} is not a whole number")
    return int(text)


def real(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{text!r:.30} is not a number")
    if abs(number) < sys.float_info.min and text.lower().partition("e")[0].strip().strip("+-0."):
        raise ValueError(f"{text:.30} is too near to 0 for float64 to keep its digits")
    return number
