"""What is timed: a circuit of a given size, and real images to fit it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import require_memory, whole_number
from pcnum.circuit.structures import Tree, image_tree
from pcnum.datasets import load_dataset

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
    def tree(self) -> Tree:
        return image_tree(*self.shape)

    @property
    def weights(self) -> int:
        """The number of edges under sums: one multiplication and one addition each, for every image."""
        return (sum(map(len, self.tree.layers)) - 1) * self.components**2 + self.components

    @property
    def parameters(self) -> int:
        return self.tree.variables * CATEGORIES * self.components + self.weights

    def circuit(self) -> Circuit:
        """The same starting weights every time."""
        return Circuit.random(self.tree, self.components, CATEGORIES, seed=0).to(self.device)

    def images(self, count: int) -> np.ndarray:
        """uint8 [count, height, width]: the sample's images in order, and again from the start when they run out.

        A smaller picture is the middle of an image, and a larger one is a mosaic of successive images.
        """
        height, width = self.shape
        require_memory(count * height * width, f"holding {count:,} images")
        if self.noise:
            return np.random.default_rng(0).integers(CATEGORIES, size=(count, height, width), dtype=np.uint8)
        sample = load_dataset(DATASET).train.x.numpy()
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

    def has_room(self, images: int) -> bool:
        """Whether a walk can take this many images at once, holding six times their leaves' values."""
        try:
            require_memory(6 * 4 * images * self.tree.variables * self.components, "a batch", self.device)
        except ValueError:
            return False
        return True
