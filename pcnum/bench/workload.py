"""What is timed: a circuit of a given size with real images to fit it, and the least time that the machine allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import pcnum
from pcnum.arithmetic.precision import strict
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import require_memory, whole_number
from pcnum.referee.timing import timed

DATASET, SIDE, CATEGORIES, LEARNING_RATE = "fashion-mnist-sample", 28, 256, 0.05
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Workload:
    """A float32 circuit on the `neighbor` tree, with 256 categories. With `noise`, its images have no background."""

    shape: tuple[int, int]
    components: int
    device: torch.device = CPU
    noise: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.shape) != (2,):
            raise ValueError(f"image_shape must be (height, width), not {self.shape!r}")
        whole_number("the number of pixels", self.tree.variables, least=2)
        whole_number("components", self.components)

    @property
    def tree(self) -> pcnum.Tree:
        return pcnum.image_tree(*self.shape)

    @property
    def weights(self) -> int:
        """The number of edges under sums: one multiplication and one addition each, for every image."""
        return (sum(map(len, self.tree.layers)) - 1) * self.components**2 + self.components

    @property
    def parameters(self) -> int:
        return self.tree.variables * CATEGORIES * self.components + self.weights

    def circuit(self) -> pcnum.Circuit:
        """The same starting weights every time."""
        return pcnum.Circuit.random(self.tree, self.components, CATEGORIES, seed=0).to(self.device)

    def images(self, count: int) -> np.ndarray:
        """uint8 [count, height, width]: the sample's images in order, and again from the start when they run out.

        A smaller picture is the middle of an image, and a larger one is a mosaic of successive images.
        """
        height, width = self.shape
        require_memory(count * height * width, f"holding {count:,} images")
        if self.noise:
            return np.random.default_rng(0).integers(CATEGORIES, size=(count, height, width), dtype=np.uint8)
        sample = pcnum.load_dataset(DATASET).train.x.numpy()
        down, across = math.ceil(height / SIDE), math.ceil(width / SIDE)
        y, x = np.ogrid[:height, :width]
        y, x = y + (down * SIDE - height) // 2, x + (across * SIDE - width) // 2
        tile, rows, columns = y // SIDE * across + x // SIDE, y % SIDE, x % SIDE
        images = np.empty((count, height, width), np.uint8)
        for number in range(count):  # one at a time, to leave no mark on the process's peak memory
            images[number] = sample[(number + tile) % len(sample), rows, columns]
        return images

    def require_room(self, copies: int, *, training: bool) -> None:
        """Refuse to hold this many copies side by side if they cannot fit.

        In training, each has two moments and perhaps one more table of its size. A step in progress takes
        four more, and the check in float64 ten.
        """
        purpose = f"timing {copies} circuits of {self.parameters:,} parameters side by side (fewer schemes need less)"
        tables = max(copies + 10, 4 * copies + 4) if training else copies + 10
        require_memory(4 * self.parameters * tables, purpose, self.device)


def sample_label(*shapes: tuple[int, int]) -> str:
    """The column `source` for the sample's images, in these shapes."""
    others = " and ".join(f"{height}x{width}" for height, width in shapes if (height, width) != (SIDE, SIDE))
    return pcnum.load_dataset(DATASET).label + (f", cut or tiled for {others}" if others else "")


@dataclass(frozen=True)
class Rates:
    """The most that a machine does in a second: `bandwidth` in bytes, and `arithmetic` in operations of float32."""

    bandwidth: float
    arithmetic: float

    def floor(self, work: Workload, images: int, *, training: bool) -> tuple[float, str]:
        """The seconds that a task takes if "memory" and "arithmetic" overlap fully, and which of them sets it.

        An Adam step reads and writes each parameter and its two moments, 24 bytes; evaluation reads it, 4 bytes.
        Only the matrix products' operations count: 2 for each weight and image, and 4 more in the backward pass.
        A circuit that fits in the caches can beat the memory floor. The kernels can beat the arithmetic one, since
        its rate is only torch's, and since they compute a region once for all the images that agree on it.
        """
        moved, operations = (24, 6) if training else (4, 2)
        return max(
            (moved * work.parameters / self.bandwidth, "memory"),
            (operations * work.weights * images / self.arithmetic, "arithmetic"),
        )


def measure_rates(device: str | torch.device = "cpu", *, megabytes: int = 512, side: int | None = None) -> Rates:
    """The best rates seen in several tries of several patterns, with torch's present number of threads.

    Bandwidth comes from in-place passes over one to four buffers of `megabytes`, which should far exceed the caches.
    Arithmetic comes from products of square matrices in true float32, with `side` rows and with half as many.
    """
    target = resolve_device(device, CPU)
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
