"""The order in which threads visit the regions, the slots in which values wait, and the loop that follows both."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import numpy as np

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.compiled import entry_point
from pcnum.kernels.cpu.backward import inner_backward, leaf_backward
from pcnum.kernels.cpu.forward import inner_forward, leaf_forward
from pcnum.kernels.cpu.layout import BACKWARD, FORWARD, NORMALISE, UPDATE
from pcnum.kernels.cpu.simd import FLUSHING, GRADUAL, integers, swap_underflow, take_ticket
from pcnum.kernels.cpu.weights import normalise, update_from_counts

# Many tasks for each thread even out the load, since a subtree's time depends on how many of its inputs are alike.
_TASKS_PER_THREAD, _SMALLEST_TASK = 16, 8


@dataclass(frozen=True)
class Wave:
    """Tasks that can run at once. Task n is `order[bounds[n] : bounds[n + 1]]`, children before their parents."""

    order: np.ndarray
    bounds: np.ndarray


def wave(tasks: list[list[int]]) -> Wave:
    return Wave(np.fromiter(chain(*tasks), np.int32), np.array([0, *accumulate(map(len, tasks))], np.int32))


@dataclass(frozen=True)
class Schedule:
    """A task's last region has a slot of its own, from 0 up. The others reuse their thread's slots, from -1 down."""

    waves: list[Wave]
    slots: np.ndarray
    arities: np.ndarray
    children: np.ndarray  # of all regions, one after another


def count_slots(slots: np.ndarray) -> tuple[int, int]:
    """How many slots all threads share, and how many each has for itself."""
    return int(slots.max()) + 1, max(0, -int(slots.min()))


def schedule(circuit: Circuit, threads: int) -> Schedule:
    wiring = tuple((layer.child_regions.tobytes(), len(layer.child_regions)) for layer in circuit.layers)
    return _schedule(circuit.variables, wiring, threads)


@lru_cache(maxsize=8)
def _schedule(variables: int, wiring: tuple[tuple[bytes, int], ...], threads: int) -> Schedule:
    children: list[list[int]] = [[] for _ in range(variables)]
    for data, regions in wiring:
        for row in np.frombuffer(data, np.int64).reshape(regions, -1).tolist():
            children.append([child for child in row if child >= 0])
    waves, left = [], list(range(len(children)))
    while left:
        tasks = _cut(children, left, max(_SMALLEST_TASK, len(left) // (_TASKS_PER_THREAD * threads)))
        if threads == 1 or len(tasks) == 1:
            tasks = _cut(children, left, len(left))
        waves.append(tasks)
        left = sorted(set(left).difference(*tasks))
    slots = np.zeros(len(children), np.int64)
    for shared, task in enumerate(chain(*waves)):
        free: list[int] = []
        lowest = 0
        for region in task[:-1]:
            if not free:
                lowest -= 1
                free.append(lowest)
            slots[region] = free.pop()
            free += [slots[child] for child in children[region] if slots[child] < 0]
        slots[task[-1]] = shared
    arities = np.array(list(map(len, children)))
    return Schedule(list(map(wave, waves)), slots, arities, np.fromiter(chain(*children), np.int32))


def _cut(children: list[list[int]], left: list[int], limit: int) -> list[list[int]]:
    """The largest subtrees of at most `limit` regions among those `left`, the biggest first, each depth first."""
    sizes: dict[int, int] = {}
    for region in left:
        sizes[region] = 1 + sum(sizes.get(child, 0) for child in children[region])
    tops = []
    for region in left:
        if sizes[region] > limit:
            tops += [child for child in children[region] if child in sizes and sizes[child] <= limit]
    root = left[-1]
    if sizes[root] <= limit:
        tops.append(root)
    tasks = []
    for top in tops:
        task, stack = [], [top]
        while stack:  # visiting the largest child first keeps few values waiting
            task.append(stack.pop())
            stack += sorted((c for c in children[task[-1]] if c in sizes), key=sizes.__getitem__, reverse=True)
        tasks.append(task[::-1])
    return sorted(tasks, key=len, reverse=True)


@entry_point
def run(jobs: Any, thread: int, regions: Any) -> None:
    """Take tasks until none is left. One thread does all of a region, so no bit depends on their number."""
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
                # The next inner region's logits are fetched from memory during this one's sums.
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
