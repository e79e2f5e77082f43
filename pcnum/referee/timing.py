"""Clocks: one call, and several contestants in turn."""

import gc
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from pcnum.circuit.hardware import describe

Key = TypeVar("Key")
LONGEST_PAUSE = 0.25  # seconds. After its last task, an OpenMP thread spins on its core for up to 0.2.


def timed(device: torch.device, call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds that a call takes, until the device has finished too, and its result."""
    _synchronise(device)
    began = time.perf_counter()
    result = call(*arguments)
    _synchronise(device)
    return time.perf_counter() - began, result


def race(
    device: torch.device, calls: Mapping[Key, Callable[[Any], Any]], turns: Sequence[Sequence[Any]]
) -> tuple[dict[Key, list[float]], dict[Key, Any]]:
    """The seconds of every call on every input, and each call's last result.

    A contestant takes the inputs of one turn back to back, as it would alone, and then the next contestant does.
    The order rotates, so that a drift in the machine's speed falls on all alike. Python's collector waits meanwhile.
    """
    seconds: dict[Key, list[float]] = {key: [] for key in calls}
    results, order, collecting = {}, list(calls), gc.isenabled()
    gc.disable()
    try:
        for inputs in turns:
            for key in order:
                _wait_for_idle_threads()
                for given in inputs:
                    elapsed, results[key] = timed(device, calls[key], given)
                    seconds[key].append(elapsed)
            order = order[1:] + order[:1]
    finally:
        if collecting:
            gc.enable()
    return seconds, results


def conditions(device: str | torch.device) -> str:
    """The hardware, torch's threads, and any settings of the heap, which all move a time and a peak of memory.

    Dask starts its workers with MALLOC_TRIM_THRESHOLD_, so that they hand freed memory back and must fetch it again.
    """
    heap = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("MALLOC_")]
    host = [describe("cpu")] if torch.device(device).type == "cuda" else []
    return ", ".join([describe(device), *host, *heap])


def quartiles(seconds: Sequence[float]) -> dict[str, Any]:
    q1, median, q3 = 1e3 * np.quantile(seconds, [0.25, 0.5, 0.75])
    return {"unit": "ms", "value": median, "q1": q1, "q3": q3, "samples": len(seconds)}


def _wait_for_idle_threads() -> None:
    """Sleep until this process uses next to no CPU, so that one contestant's threads do not slow the next one's."""
    nap = 0.01
    for _ in range(round(LONGEST_PAUSE / nap)):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
