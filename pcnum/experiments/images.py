"""Smaller and larger images, cut from a data set's."""

import torch
from torch import Tensor

from pcnum.circuit.limits import require_memory


def centre(images: Tensor, height: int, width: int | None = None) -> Tensor:
    """The middle of each image, square unless `width` is given, and padded with black past its edge."""
    width = width or height
    require_memory(len(images) * height * width, f"cutting {len(images):,} images to {height}×{width}")
    down, across = height - images.shape[-2], width - images.shape[-1]
    return torch.nn.functional.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))
