"""Cut the bundled Fashion-MNIST sample from Debian's dataset-fashion-mnist package."""

import argparse
import gzip
import hashlib
import struct
from pathlib import Path

import torch

from pcnum.circuit.files import atomic
from pcnum.datasets import load_dataset
from pcnum.datasets.catalog import IDX_FILES


def choose(labels: torch.Tensor, per_class: int) -> list[int]:
    """Return the first `per_class` indices of each class, mixed by a hash, which no library version can change."""
    indices = [i for label in labels.unique() for i in (labels == label).nonzero()[:per_class, 0].tolist()]
    return sorted(indices, key=lambda index: hashlib.sha256(str(index).encode()).digest())


def write_idx(path: Path, values: torch.Tensor) -> None:
    """Write gzipped IDX with no file name or time in the gzip header."""
    header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    with atomic(path) as temporary, temporary.open("wb") as file, gzip.GzipFile("", "wb", 9, file, mtime=0) as stream:
        stream.write(header + values.to(torch.uint8).numpy().tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist", help="the full set")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "pcnum/datasets/sample")
    options = parser.parse_args()

    data = load_dataset("fashion-mnist", root=options.source, download=False)
    if data.source != "full":
        raise ValueError(f"{options.source} does not hold the published Fashion-MNIST")
    train, test = choose(data.train.y, 600), choose(data.test.y, 100)
    parts = (data.train.x[train], data.train.y[train], data.test.x[test], data.test.y[test])
    for name, values in zip(IDX_FILES, parts, strict=True):
        write_idx(options.out / name, values)


if __name__ == "__main__":
    main()
