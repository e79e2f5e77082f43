"""Limits of size, and the checks that refuse a request before anything large is allocated."""

import math
import operator
import sys
from collections.abc import Collection, Sequence
from numbers import Real

import torch

MAX_VARIABLES = 1_000_000
MAX_COMPONENTS = 131_072
MAX_DIGITS = 10_000
MAX_REAL = 1e30  # of an input or a mean of a Gaussian leaf, so that no square overflows float64
MAX_PASSES = 10_000_000
MAX_FILE = 2**30  # bytes of a data file, and of its array once decompressed
MAX_TEXT = 2**27  # bytes of CSV once decompressed, which is the time that it takes to find out
MAX_LINE, MAX_ROWS, MAX_COLUMNS = 2**20, 5_000_000, 20_000  # of CSV; the last, of a data frame too
MAX_CATEGORIES = 4096  # of a table's column
MAX_SEED = 2**63 - 1
_SMALL = 2**26  # bytes; asking the system costs more than such a request is worth


def whole_number(name: str, value: int, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, or say why the argument `name` cannot take it."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        allowed = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r}")
    return number


def positive_number(name: str, value: float, most: float = sys.float_info.max) -> float:
    """Return `value` as a float, or say why the argument `name` cannot take it."""
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) <= most):
        allowed = "a positive, finite number" if most == sys.float_info.max else f"above 0 and at most {most}"
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
    return float(value)


def share(name: str, value: float) -> float:
    """Return `value` as a float in [0, 1), or say why the argument `name` cannot take it."""
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise ValueError(f"{name} must be a share in [0, 1), from 0 up to but not including 1, not {value!r}")
    return float(value)


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def check_array(shape: Sequence[int], item_size: int) -> None:
    """Refuse a user's array by its header."""
    if math.prod(shape[1:]) > MAX_VARIABLES:
        raise ValueError(f"its array has the shape {list(shape)}, and the limit is {MAX_VARIABLES:,} variables")
    if math.prod(shape) * max(item_size, 1) > MAX_FILE:
        raise ValueError(f"its array has the shape {list(shape)}, and the limit is {MAX_FILE >> 20:,} MiB")


def require_memory(size: int, purpose: str, device: torch.device | None = None) -> None:
    """Refuse `purpose` if its `size` in bytes exceeds the memory that is free on the device."""
    if size < _SMALL:
        return
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        import psutil

        free = psutil.virtual_memory().available
    if size > free:
        raise ValueError(
            f"{purpose} needs {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free on {device or 'cpu'}"
        )
