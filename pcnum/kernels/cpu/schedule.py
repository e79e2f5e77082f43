"""The order in which threads visit the regions, and the slots in which their values wait for their parents."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np

from pcnum.circuit.circuit import Circuit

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
