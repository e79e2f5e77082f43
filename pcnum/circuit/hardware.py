"""Devices: which one a call means, its threads, and its name for a table of measurements."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


def default_device() -> torch.device:
    """Where a new random circuit goes: to torch's default device if that is a GPU. Its draws are always the CPU's."""
    device = torch.get_default_device()
    return device if device.type == "cuda" else torch.device("cpu")


def check_device(device: torch.device) -> torch.device:
    """The weights are defined in float64, which other devices, such as Apple's, do not have."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device {device} is not supported; use 'cpu' or 'cuda'")
    return device


def resolve_device(device: str | torch.device | None, default: torch.device) -> torch.device:
    """The CPU or CUDA device that `device` names, which must exist."""
    if device is None:
        return check_device(default)
    try:
        target = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"unknown device {device!r}; use 'cpu' or 'cuda'") from error
    if check_device(target).type == "cpu":
        return torch.device("cpu")
    if (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"the device {target} was asked for, but torch finds {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if target.index is None else target.index)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch this many threads for a while. After an operation they spin, on cores that a kernel may need."""
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def describe(device: str | torch.device = "cpu") -> str:
    """Name the hardware, for a table of measurements.

    Args:
        device: "cpu" or "cuda".
    Returns:
        The GPU's name, or the CPU's model with the number of threads that torch uses.
    Example:
        >>> pcnum.describe("cpu")
        '... thread...'
    """
    target = resolve_device(device, torch.device("cpu"))
    if target.type == "cuda":
        return torch.cuda.get_device_name(target)
    cpu, threads = torch.cpu.get_capabilities(), torch.get_num_threads()
    name = cpu.get("cpu_name") or cpu["architecture"]
    return f"{name}, 1 thread" if threads == 1 else f"{name}, {threads} threads"


@cache
def say_compiling(device: str) -> None:
    """Once in a process. It is no warning, since nothing is wrong, and a program may turn warnings into errors."""
    if not os.environ.get("PCNUM_COMPILE_QUIETLY"):
        print(f"pcnum: compiling the {device} kernels, which can take a minute.", file=sys.stderr, flush=True)
