"""Turn a data set's files into checked tensors."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

from pcnum.circuit.files import StrPath
from pcnum.datasets.catalog import (
    CATALOG,
    EMNIST_PART,
    PART_FILE,
    PART_SHA256,
    SAMPLE,
    TRAINING_IMAGES,
    Entry,
    canonical_name,
)
from pcnum.datasets.download import locate, search_folders, sha256
from pcnum.io.idx import IMAGE, LABEL, File, read_idx

Source = Literal["full", "sample", "part", "unverified"]
SOURCE_TEXT = {"full": "full set", "sample": "bundled sample", "unverified": "unverified files"}


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The training or the test images of a data set.

    Args:
        x: Upright images, uint8 [N, 28, 28].
        y: Their class indices, int64 [N].
    Example:
        >>> pcnum.load_dataset("fashion-mnist-sample").test.x.shape
        torch.Size([1000, 28, 28])
    """

    x: torch.Tensor
    y: torch.Tensor

    def __repr__(self) -> str:
        return f"Split({len(self.x):,} images)"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set in memory, as `load_dataset` returns it.

    Args:
        name: Its usual name, such as "emnist-letters".
        source: "full" for the published set, "sample" or "part" for some of it, or "unverified".
        label: The name and the source in words, for titles and tables.
        classes: The name of each class index.
        train: The training images.
        test: The test images.
    Example:
        >>> pcnum.load_dataset("fashion-mnist-sample").classes[:2]
        ('T-shirt/top', 'Trouser')
    """

    name: str
    source: Source
    label: str
    classes: tuple[str, ...]
    train: Split
    test: Split


def load_dataset(name: str, *, root: StrPath | None = None, download: bool = True, sample: bool = False) -> Dataset:
    """Load a data set of grey images, and check that its files are the published ones.

    Well-formed files that match no known checksum load with a warning and the source "unverified". No existing file
    is changed.

    Args:
        name: One of `DATASETS`, in any letter case.
        root: The only folder to search, which also takes downloads. Without it, $PCNUM_DATA and then the cache are
            searched, and downloads go to the cache.
        download: Whether to download missing files.
        sample: Whether to take the bundled sample of Fashion-MNIST in place of the whole set.
    Returns:
        The data set, with its splits `train` and `test`.
    Raises:
        FileNotFoundError: Files are missing and cannot be downloaded.
        ValueError: A file is damaged, or belongs to another data set.
    Example:
        >>> data = pcnum.load_dataset("fashion-mnist", sample=True)
        >>> data.label, data.train
        ('Fashion-MNIST (bundled sample)', Split(6,000 images))
    """
    name = canonical_name(name, sample=sample)
    if name == EMNIST_PART:
        return _load_emnist_part(root)
    entry = CATALOG["fashion-mnist" if name == SAMPLE else name]
    files: Sequence[File]
    if name == SAMPLE:
        files, published_archive = [Path(__file__).parent / "sample" / file for file in entry.files], False
    else:
        files, published_archive = locate(entry, root, download)

    values, digests = zip(*map(read_idx, files, (IMAGE, LABEL, IMAGE, LABEL)), strict=True)
    _refuse_misplaced(entry, files, digests)
    train_images, train_labels, test_images, test_labels = values
    train = _split(entry, files[:2], train_images, train_labels)
    test = _split(entry, files[2:], test_images, test_labels)

    source: Source = "sample" if name == SAMPLE else "full"
    unknown = [] if name == SAMPLE or published_archive else _unknown_files(entry, files, digests)
    if unknown:
        source = "unverified"
        warnings.warn(
            f"Cannot confirm that these files are the published {entry.title}, "
            f"so its source is 'unverified': {', '.join(unknown)}.",
            stacklevel=2,
        )
    return Dataset(name, source, f"{entry.title} ({SOURCE_TEXT[source]})", entry.classes, train, test)


def _unknown_files(entry: Entry, files: Sequence[File], digests: Sequence[str]) -> list[str]:
    """The files that do not have their published hash, which is that of the stored bytes or that of the content."""
    found = [sha256(file) for file in files] if entry.stored_digests else digests
    published = entry.stored_digests or entry.digests
    return [str(file) for file, ours, theirs in zip(files, found, published, strict=True) if ours != theirs]


def _load_emnist_part(root: StrPath | None) -> Dataset:
    """The part of EMNIST MNIST on which runs are recorded. Only those very files count as it."""
    entry = CATALOG["emnist-mnist"]
    hashes = {PART_FILE: PART_SHA256, **dict(zip(entry.files[2:], entry.stored_digests[2:], strict=True))}
    folders, _ = search_folders(entry.folder, root)
    complete = [folder for folder in folders if all((folder / name).exists() for name in hashes)]
    if not complete:
        raise FileNotFoundError(
            f"{EMNIST_PART} needs {', '.join(hashes)} in {' or '.join(map(str, folders))}. "
            "It cannot be downloaded, but the whole set, emnist-mnist, can"
        )
    files = [complete[0] / name for name in hashes]
    for file in files:
        if sha256(file) != hashes[file.name]:
            raise ValueError(f"{file} is no file of {EMNIST_PART}: its SHA-256 is not {hashes[file.name]}")
    with np.load(files[0]) as arrays:
        train = Split(torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"]).long())
    test = _split(entry, files[1:], read_idx(files[1], IMAGE)[0], read_idx(files[2], LABEL)[0])
    label = f"{entry.title} (part: {len(train.x):,} of {TRAINING_IMAGES['emnist-mnist']:,} training images)"
    return Dataset(EMNIST_PART, "part", label, entry.classes, train, test)


def _refuse_misplaced(entry: Entry, files: Sequence[File], digests: Sequence[str]) -> None:
    """Refuse content known to belong to another data set, or to another file of this one."""
    owners = {}
    for other in CATALOG.values():
        for digest, name in zip(other.digests, other.files, strict=False):  # an entry may have no digests
            owners[digest] = f"{other.title}'s {name}"
    for file, digest, name in zip(files, digests, entry.files, strict=True):
        expected = f"{entry.title}'s {name}"
        if owners.get(digest, expected) != expected:
            raise ValueError(f"{file} holds {owners[digest]}, not {expected}")


def _split(entry: Entry, files: Sequence[File], images: torch.Tensor, labels: torch.Tensor) -> Split:
    if len(images) != len(labels):
        raise ValueError(f"{files[0]} holds {len(images):,} images, but {files[1]} holds {len(labels):,} labels")
    first, last = entry.first_label, entry.first_label + len(entry.classes) - 1
    outside = ((labels < first) | (labels > last)).nonzero()
    if len(outside):
        index = int(outside[0])
        raise ValueError(
            f"{files[1]} holds label {int(labels[index])} at index {index}; "
            f"{entry.title} labels run from {first} to {last}"
        )
    return Split(images.mT.contiguous() if entry.transposed else images, labels.long() - first)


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
