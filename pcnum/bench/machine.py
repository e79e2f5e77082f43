"""What the machine can do at best, and so the least time that a task can take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pcnum.arithmetic.precision import strict
from pcnum.bench.workload import Workload
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import require_memory, whole_number
from pcnum.referee.timing import timed


@dataclass(frozen=True)
class Rates:
    """Bytes read and written in a second, and float32 operations in a second."""

    bandwidth: float
    arithmetic: float

    def floor(self, work: Workload, images: int, *, training: bool) -> tuple[float, str]:
        """The least seconds for a task, and whether "memory" or "arithmetic" sets them. The two may overlap fully.

        An Adam step reads and writes each parameter and its two moments, 24 bytes; evaluation reads it, 4 bytes.
        Only the matrix products' operations count: 2 for each weight and image, and 4 more in the backward pass.
        A circuit that fits in the caches can beat the memory floor, and inputs that share values the arithmetic one.
        """
        moved, operations = (24, 6) if training else (4, 2)
        return max(
            (moved * work.parameters / self.bandwidth, "memory"),
            (operations * work.weights * images / self.arithmetic, "arithmetic"),
        )


def measure_rates(device: str | torch.device = "cpu", *, megabytes: int = 512, side: int | None = None) -> Rates:
    """The best rates seen in several tries of several patterns, with torch's present number of threads.

    Bandwidth comes from in-place passes over one to four buffers of `megabytes` each, which should far exceed the
    caches. Arithmetic comes from products of square matrices in true float32, of `side` rows and of half that.
    """
    target = resolve_device(device, torch.device("cpu"))
    size = whole_number("megabytes", megabytes) * 2**20
    side = whole_number("side", (8192 if target.type == "cuda" else 2048) if side is None else side, least=2)
    require_memory(4 * size + 12 * side**2, "measuring the machine", target)

    def best(call: Callable[[], Any]) -> float:
        return min(timed(target, call)[0] for _ in range(5))

    def products(rows: int) -> float:
        left, right, out = (torch.full((rows, rows), 0.7, dtype=torch.float32, device=target) for _ in range(3))
        return 2 * rows**3 / best(partial(torch.mm, left, right, out=out))

    a, b = (torch.ones(size // 4, dtype=torch.float32, device=target) for _ in range(2))
    a.grad = b
    adam = torch.optim.Adam([a], fused=True)  # its moments are the third and fourth buffers
    passes: list[tuple[int, Callable[[], Any]]] = [(2, a.neg_), (3, partial(a.add_, b)), (7, adam.step)]
    with strict(target):
        return Rates(
            max(streams * size / best(call) for streams, call in passes), max(map(products, (side // 2, side)))
        )
