"""Turn a data set's files into checked tensors."""

import gzip
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pcnum.circuit.files import StrPath
from pcnum.circuit.limits import warn
from pcnum.datasets.catalog import CATALOG, SAMPLE, Entry, canonical_name
from pcnum.datasets.download import File, locate, search_folders, sha256
from pcnum.io.tables.files import parse_idx

IMAGE, LABEL = (28, 28), ()  # the shapes of one item
SOURCE_TEXT = {"full": "full set", "sample": "bundled sample", "unverified": "unverified files"}
KMNIST_ARRAYS = {
    "kmnist-test-imgs.npz": "692d824896bec8f3c357ebf7a0fe904ed67ac632ce953d0b58f7fbef7bb27d87",
    "kmnist-test-labels.npz": "660f13a4705431ea2a6391c41ecbe384cd0d932c595a101ec4f3b8989e785046",
}
"""KMNIST's test images and labels as its publisher also offers them, with each file's SHA-256."""


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The training or the test images of a data set."""

    x: torch.Tensor  # upright images, uint8 [N, 28, 28]
    y: torch.Tensor  # their class indices, int64 [N]

    def __repr__(self) -> str:
        return f"Split({len(self.x):,} images)"


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str  # such as "emnist-letters"
    source: str  # "full" for the published set, "sample" for the bundled one, or "unverified"
    label: str  # both in words, for titles and tables
    classes: tuple[str, ...]  # the name of each class index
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
        The data set's `name`, `source`, `label` and `classes`, and its splits `train` and `test`. Each split has
        upright uint8 images `x`, and class indices `y`.
    Raises:
        FileNotFoundError: Files are missing and cannot be downloaded.
        ValueError: A file is damaged, or belongs to another data set.
    Example:
        >>> data = pcnum.load_dataset("fashion-mnist", sample=True)
        >>> data.label, data.train
        ('Fashion-MNIST (bundled sample)', Split(6,000 images))
    """
    name = canonical_name(name, sample=sample)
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

    source = "sample" if name == SAMPLE else "full"
    unknown = [] if name == SAMPLE or published_archive else _unknown_files(entry, files, digests)
    if unknown:
        source = "unverified"
        warn(
            f"Cannot confirm that these files are the published {entry.title}, "
            f"so its source is 'unverified': {', '.join(unknown)}."
        )
    return Dataset(name, source, f"{entry.title} ({SOURCE_TEXT[source]})", entry.classes, train, test)


def read_idx(file: File, item_shape: tuple[int, ...]) -> tuple[torch.Tensor, str]:
    """Return the file's uint8 values, [items, *item_shape], and the SHA-256 of its decompressed content."""
    try:
        with file.open("rb") as compressed, gzip.GzipFile(fileobj=compressed) as stream:
            values, digest = parse_idx(stream, item_shape)
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{file} is not an intact gzip file ({error}). "
            "It may be an error page or a cut-off download: replace or remove it"
        ) from error
    except ValueError as error:
        raise ValueError(f"{file} is not a valid IDX file: {error}") from error
    return torch.from_numpy(values), digest


def _unknown_files(entry: Entry, files: Sequence[File], digests: Sequence[str]) -> list[str]:
    """The files that do not have their published hash, which is that of the stored bytes or that of the content."""
    found = [sha256(file) for file in files] if entry.stored_digests else digests
    published = entry.stored_digests or entry.digests
    return [str(file) for file, ours, theirs in zip(files, found, published, strict=True) if ours != theirs]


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


def load_test_images(name: str, *, root: StrPath | None = None, download: bool = True) -> tuple[Split, str]:
    """Load the test images of a grey data set, which is all that a set of outliers needs.

    If the whole of KMNIST is not on disk, its two NPZ files of test images serve. Only then is it downloaded.

    Args:
        name, root, download: As in `load_dataset`.
    Returns:
        The images with their classes, and a label that names the data set and its source.
    Example:
        >>> pcnum.datasets.load_test_images("fashion-mnist-sample")
        (Split(1,000 images), 'Fashion-MNIST (bundled sample)')
    """
    folder = None
    if canonical_name(name) == "kmnist":
        folders, _ = search_folders(CATALOG["kmnist"].folder, root)
        folder = next((f for f in folders if all((f / file).exists() for file in KMNIST_ARRAYS)), None)
    try:
        data = load_dataset(name, root=root, download=download and folder is None)
    except FileNotFoundError:
        if folder is None:
            raise
        images, labels = (_kmnist_array(folder / file) for file in KMNIST_ARRAYS)
        return Split(images, labels.long()), "KMNIST (full test set)"
    return data.test, data.label


def _kmnist_array(file: Path) -> torch.Tensor:
    if sha256(file) != KMNIST_ARRAYS[file.name]:
        raise ValueError(f"{file} is no file of KMNIST: its SHA-256 is not {KMNIST_ARRAYS[file.name]}")
    with np.load(file) as content:
        return torch.from_numpy(content["arr_0"])
