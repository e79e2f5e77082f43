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
    """The most that a machine does in a second.

    Args:
        bandwidth: Bytes read and written.
        arithmetic: Operations in float32.
    Example:
        >>> pcnum.bench.Rates(bandwidth=50e9, arithmetic=150e9).bandwidth / 1e9
        50.0
    """

    bandwidth: float
    arithmetic: float

    def floor(self, work: Workload, images: int, *, training: bool) -> tuple[float, str]:
        """The least time that a task can take, if moving memory and arithmetic overlap fully.

        An Adam step reads and writes each parameter and its two moments, 24 bytes; evaluation reads it, 4 bytes.
        Only the matrix products' operations count: 2 for each weight and image, and 4 more in the backward pass.
        A circuit that fits in the caches can beat the memory floor, and inputs that share values the arithmetic one.

        Args:
            work: The circuit's size.
            images: The number of images in the step or the evaluation.
            training: True for an Adam step, and False for evaluation.
        Returns:
            The seconds, and whether "memory" or "arithmetic" sets them.
        Example:
            >>> work = pcnum.bench.workload.Workload((28, 28), components=64)
            >>> seconds, limit = pcnum.bench.Rates(50e9, 150e9).floor(work, 50, training=True)
            >>> round(seconds, 4), limit
            (0.0077, 'memory')
        """
        moved, operations = (24, 6) if training else (4, 2)
        return max(
            (moved * work.parameters / self.bandwidth, "memory"),
            (operations * work.weights * images / self.arithmetic, "arithmetic"),
        )


def measure_rates(device: str | torch.device = "cpu", *, megabytes: int = 512, side: int | None = None) -> Rates:
    """The best rates seen in several tries of several patterns, with torch's present number of threads.

    Bandwidth comes from in-place passes over one to four buffers. Arithmetic comes from products of square matrices
    in true float32.

    Args:
        device: "cpu" or "cuda".
        megabytes: The size of each buffer, which should far exceed the caches.
        side: The matrices have this many rows, and half as many. By default 2,048, or 8,192 on a GPU.
    Returns:
        The rates.
    Example:
        >>> pcnum.bench.measure_rates(megabytes=1, side=32).bandwidth > 0
        True
    """
    target = resolve_device(device, torch.device("cpu"))
    size = whole_number("megabytes", megabytes) * 2**20
    if side is None:
        side = 8192 if target.type == "cuda" else 2048
    side = whole_number("side", side, least=2)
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
        bandwidth = max(streams * size / best(call) for streams, call in passes)
        return Rates(bandwidth, max(products(side // 2), products(side)))
