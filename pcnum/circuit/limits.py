"""Limits of size, the checks that refuse a request before anything large is allocated, and warnings."""

import inspect
import math
import operator
import sys
import warnings
from collections.abc import Collection, Sequence
from numbers import Real

import torch

MAX_VARIABLES = 1_000_000
MAX_COMPONENTS = 131_072
MAX_DIGITS = 10_000
MAX_REAL = 1e30  # of an input or a mean of a Gaussian leaf, so that no square overflows float64
MAX_WEIGHT = 1e300  # so that no row of weights overflows float64 when it is summed
MAX_NODES, MAX_EDGES, MAX_DEPTH = 1_000_000, 10_000_000, 50_000  # of a circuit that is given node by node
MAX_PASSES = 10_000_000
MAX_FILE = 2**30  # bytes of a data file, and of its array once decompressed
MAX_TEXT = 2**27  # bytes of CSV once decompressed, which is the time that it takes to find out
MAX_LINE, MAX_ROWS, MAX_COLUMNS = 2**20, 5_000_000, 20_000  # of CSV; the last, of a data frame too
MAX_CATEGORIES = 4096  # of a table's column
MAX_SEED = 2**63 - 1
_SMALL = 2**26  # bytes; asking the system costs more than such a request is worth

CACHED, MEDIUM, LARGE = 2**17, 2**20, 2**23
"""Values in a block on the CPU: within the second-level cache, within the third, or merely bounded."""
_MOST_ON_GPU = 2**27  # values
_BYTES_PER_VALUE = 256  # a walk holds up to 14 float64 tensors like its largest, and leaves half the memory free


class NotEnoughMemory(ValueError):
    """The request is sound, but the memory that is free cannot hold it. No reader may blame its file for that."""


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


def free_memory(device: torch.device | None = None) -> int:
    """The bytes that can still be allocated on the device, by default the CPU."""
    if device is not None and device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return psutil.virtual_memory().available


def require_memory(size: int, purpose: str, device: torch.device | None = None) -> None:
    """Refuse `purpose` if its `size` in bytes exceeds the memory that is free on the device."""
    if size < _SMALL:
        return
    free = free_memory(device)
    if size > free:
        raise NotEnoughMemory(
            f"{purpose} needs {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free on {device or 'cpu'}"
        )


def block_rows(values_per_row: int, device: torch.device | None = None, room: int = LARGE) -> int:
    """How many rows to take at once, if the largest tensor of the work has so many values for each.

    On the CPU that tensor has at most `room` values. A GPU gains nothing from small blocks, so there it has as many
    as the free memory allows. That number is a power of two, so that small changes in what is free change no block.
    """
    if device is not None and device.type == "cuda":
        affordable = max(1, free_memory(device) // _BYTES_PER_VALUE)
        room = min(_MOST_ON_GPU, 2 ** int(math.log2(affordable)))
    return max(1, room // max(1, values_per_row))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called pcnum, however deep the cause lies. Python shows a warning once for each line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("pcnum", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
