"""The one compiled function that Python calls, and the threads that call it."""

import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

from pcnum.kernels.adam import BETA_1, BETA_2, EPSILON
from pcnum.kernels.cpu.backward import inner_backward, leaf_backward
from pcnum.kernels.cpu.caching import entry_point
from pcnum.kernels.cpu.forward import inner_forward, leaf_forward
from pcnum.kernels.cpu.layout import BACKWARD, FORWARD, NORMALISE, UPDATE
from pcnum.kernels.cpu.simd import FLUSHING, GRADUAL, integers, swap_underflow, take_ticket
from pcnum.kernels.cpu.weights import normalise, update_from_counts


def _compile(sources: int) -> Any:
    """Numba's cache watches a function's own file and its closure, so the closure holds a checksum of the rest."""

    @entry_point
    def run(jobs: Any, thread: int, regions: Any) -> int:
        job = jobs[thread]
        order, bounds, action = integers(job.order), integers(job.bounds), job.action
        callers_mode = swap_underflow(FLUSHING if action in (BACKWARD, UPDATE) else GRADUAL)
        while True:
            task = take_ticket(integers(job.ticket))
            if task >= job.tasks:
                break
            start, stop = bounds[task], bounds[task + 1]
            for place in range(start, stop):
                number = order[start + stop - 1 - place if action == BACKWARD else place]
                region = regions[number]
                if action == FORWARD and region.arity:
                    upcoming = min(place + 1, stop - 1)
                    while not regions[order[upcoming]].arity:
                        upcoming += 1
                    inner_forward(job, regions, region, regions[order[upcoming]])
                elif action == FORWARD:
                    leaf_forward(job, region, number)
                elif action == BACKWARD and region.arity:
                    inner_backward(job, region)
                elif action == BACKWARD:
                    leaf_backward(job, region, number)
                elif action == NORMALISE:
                    normalise(job, region)
                else:
                    update_from_counts(job, region)
        swap_underflow(callers_mode)
        return sources

    return run


_TEXT = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
SOURCES = zlib.crc32(_TEXT + repr((BETA_1, BETA_2, EPSILON)).encode())
run = _compile(SOURCES)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads. It starts threads only as they are needed."""
    return ThreadPoolExecutor(os.cpu_count(), "pcnum")


def together(work: Callable[[int], object], threads: Sequence[int]) -> None:
    """Call `work` for each thread number, the first in this thread. Even if interrupted, wait for all to end."""
    others = [_pool(os.getpid()).submit(work, thread) for thread in threads[1:]]
    try:
        work(threads[0])
        for other in others:
            other.result()
    finally:
        wait(others)
