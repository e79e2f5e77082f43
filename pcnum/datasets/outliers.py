"""A grey data set's test images alone, which is all that a set of outliers needs."""

from typing import NamedTuple

import numpy as np
import torch

from pcnum.datasets.catalog import CATALOG, canonical_name
from pcnum.datasets.download import sha256
from pcnum.datasets.load import Split, load_dataset
from pcnum.datasets.locate import search_folders
from pcnum.io.files import StrPath


class Arrays(NamedTuple):
    """NPZ files with upright test images and the published labels, each as a file's name and an array's."""

    images: tuple[str, str]
    labels: tuple[str, str]
    hashes: dict[str, str]  # each file's SHA-256
    published_images: int  # in the whole test set


NPZ = {
    "kmnist": Arrays(
        ("kmnist-test-imgs.npz", "arr_0"),
        ("kmnist-test-labels.npz", "arr_0"),
        {
            "kmnist-test-imgs.npz": "692d824896bec8f3c357ebf7a0fe904ed67ac632ce953d0b58f7fbef7bb27d87",
            "kmnist-test-labels.npz": "660f13a4705431ea2a6391c41ecbe384cd0d932c595a101ec4f3b8989e785046",
        },
        10_000,
    ),
    "emnist-letters": Arrays(
        ("letters-test-part.npz", "images"),
        ("letters-test-part.npz", "labels"),
        {"letters-test-part.npz": "6993e48b5a70e7763054978f6cb3508147cc8885dc8ceb178ec32e0784af63dd"},
        20_800,
    ),
}
"""What can stand in for a set's test images: KMNIST's as its publisher also offers them, and a part of the letters."""


def load_test_images(name: str, *, root: StrPath | None = None, download: bool = True) -> tuple[Split, str]:
    """Load the test images of a grey data set, also where its training images are not at hand.

    The whole data set is taken if it is on disk. Otherwise KMNIST's two NPZ files of test images serve, or
    `letters-test-part.npz` for EMNIST's letters. Only then is the whole set downloaded.

    Args:
        name, root, download: As in `load_dataset`.
    Returns:
        The images with their classes, and a label that names the data set and says if they are only a part.
    Example:
        >>> pcnum.datasets.load_test_images("fashion-mnist-sample")
        (Split(1,000 images), 'Fashion-MNIST (bundled sample)')
    """
    name = canonical_name(name)
    try:
        data = load_dataset(name, root=root, download=download and name not in NPZ)
    except FileNotFoundError:
        if name not in NPZ:
            raise
        if found := _from_arrays(name, root):
            return found
        data = load_dataset(name, root=root, download=download)
    return data.test, data.label


def _from_arrays(name: str, root: StrPath | None) -> tuple[Split, str] | None:
    entry, arrays = CATALOG[name], NPZ[name]
    folders, _ = search_folders(entry.folder, root)
    complete = [folder for folder in folders if all((folder / file).exists() for file in arrays.hashes)]
    if not complete:
        return None
    for file, digest in arrays.hashes.items():
        if sha256(complete[0] / file) != digest:
            raise ValueError(f"{complete[0] / file} is no file of {entry.title}: its SHA-256 is not {digest}")

    def read(file: str, array: str) -> torch.Tensor:
        with np.load(complete[0] / file) as content:
            return torch.from_numpy(content[array])

    test = Split(read(*arrays.images), read(*arrays.labels).long() - entry.first_label)
    if len(test.x) == arrays.published_images:
        return test, f"{entry.title} (full test set)"
    return test, f"{entry.title} (part: {len(test.x):,} of {arrays.published_images:,} test images)"
