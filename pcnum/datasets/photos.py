"""The colour images of the TDI paper's table: SVHN, CIFAR-100, CINIC-10 and LSUN."""

import io
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from pcnum.circuit.files import StrPath
from pcnum.circuit.limits import one_of, require_memory, whole_number
from pcnum.datasets.download import fetch, md5, search_folders
from pcnum.datasets.load import SOURCE_TEXT

SIDE = 32
_SCENES = "*_val_lmdb"  # the TDI paper's code tests on the validation images of LSUN's ten scenes
_Images = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True, eq=False, repr=False)
class Photos:
    """Colour images, as `load_photos` returns them.

    Args:
        x: The images, uint8 [N, 32, 32, 3].
        y: Their class indices, or None for CINIC-10 and LSUN, which serve only as outliers.
        label: The data set and its source in words, for titles and tables.
    """

    x: torch.Tensor
    y: torch.Tensor | None
    label: str


class Storage(NamedTuple):
    """The files or folders that hold a split. With a published md5, it can be downloaded from `url`."""

    name: str
    read: Callable[[Path, str, int | None], _Images]
    url: str = ""
    md5: str = ""


def load_photos(
    name: str, split: str = "test", *, limit: int | None = None, root: StrPath | None = None, download: bool = True
) -> Photos:
    """Load one split of a set of colour images, whose files are found as `load_dataset` finds its own.

    Args:
        name: "svhn", "cifar100", "cinic10" or "lsun".
        split: "test", or for the first two also "train". SVHN also has "extra", with 531,131 more training images.
        limit: The most images to take: the first ones, or evenly spaced ones from the last two sets, which are sorted.
        root: The only folder to search, which also takes downloads.
        download: Whether to download missing files. CINIC-10 and LSUN are never downloaded.
    Returns:
        The images `x`, uint8 [N, 32, 32, 3], their classes `y` if the set has any use for them, and a `label`.
    Example:
        >>> np.savez("test.npz", images=np.zeros((5, 32, 32, 3), np.uint8), fine_labels=np.arange(5))
        >>> photos = pcnum.load_photos("cifar100", limit=2, root=".")
        >>> photos.x.shape, photos.label
        (torch.Size([2, 32, 32, 3]), 'CIFAR-100 (unverified files)')
    """
    name = one_of("the data set", str(name).lower().replace("-", ""), PHOTOS)
    title, splits = PHOTOS[name]
    split = one_of(f"the split of {title}", split, splits)
    if limit is not None:
        limit = whole_number("limit", limit, least=0)
    storage, path = _find(name, split, root, download)
    verified = bool(storage.md5) and md5(path) == storage.md5
    if storage.read is _cifar_archive and not verified:
        raise ValueError(
            f"{path} does not have the published md5 {storage.md5}. It holds pickles, so it was not opened"
        )
    try:
        x, y = storage.read(path, split, limit)
        if x.dtype != np.uint8 or x.shape[1:] != (SIDE, SIDE, 3) or not len(x) or (y is not None and len(y) != len(x)):
            raise ValueError(f"its images are {x.dtype} {list(x.shape)}, not uint8 [N, 32, 32, 3] with a label each")
    except (ValueError, LookupError, OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not {title} as published: {error}") from error
    labels = None if y is None else torch.tensor(y[:limit], dtype=torch.int64)
    source = SOURCE_TEXT["full" if verified else "unverified"]
    return Photos(torch.from_numpy(x[:limit].copy()), labels, f"{title} ({source})")


def _find(name: str, split: str, root: StrPath | None, download: bool) -> tuple[Storage, Path]:
    """The first copy of the split on disk, or else a download of the publisher's."""
    title, splits = PHOTOS[name]
    folders, destination = search_folders(name, root)
    for folder in folders:
        for storage in splits[split]:
            if paths := sorted(folder.glob(storage.name)):
                return storage, paths[0]
    published = splits[split][0]
    advice = f"Put {published.name}, from {published.url}, in {' or '.join(map(str, folders))}"
    if not published.md5:
        raise FileNotFoundError(f"{title} was not found. {advice}")
    return published, fetch(published.url, destination / published.name, published.md5, download, title, advice)


def _svhn(path: Path, split: str, limit: int | None) -> _Images:
    from scipy.io import matlab

    try:
        require_memory(2 * sum(int(np.prod(shape)) for _, shape, _ in matlab.whosmat(path)), f"reading {path}")
        content = matlab.loadmat(path, variable_names=["X", "y"])
    except (matlab.MatReadError, TypeError, NotImplementedError) as error:
        raise ValueError(error) from error
    labels = content["y"].ravel()
    if not np.isin(labels, range(1, 11)).all():
        raise ValueError("its labels must run from 1 to 10, where 10 is the digit 0")
    return np.moveaxis(content["X"], -1, 0), labels % 10


def _cifar_archive(path: Path, split: str, limit: int | None) -> _Images:
    with tarfile.open(path) as archive:
        batch = pickle.load(_member(archive, f"cifar-100-python/{split}"), encoding="latin1")
    return batch["data"].reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1), np.array(batch["fine_labels"])


def _cifar_arrays(path: Path, split: str, limit: int | None) -> _Images:
    with np.load(path) as arrays:
        return arrays["images"], arrays["fine_labels"]


def _cinic_archive(path: Path, split: str, limit: int | None) -> _Images:
    with tarfile.open(path) as archive:
        members = {m.name: m for m in archive if m.isfile() and Path(m.name).match(f"{split}/*/[!.]*.png")}
        names = _spaced(sorted(members), limit)
        in_file_order = sorted(names, key=lambda name: members[name].offset)  # gzip can only seek forwards cheaply
        images = {name: _decode(_member(archive, members[name])) for name in in_file_order}
    return np.array([images[name] for name in names]), None


def _cinic_folder(path: Path, split: str, limit: int | None) -> _Images:
    return np.array([_decode(file) for file in _spaced(sorted(path.glob("*/[!.]*.png")), limit)]), None


def _lsun(path: Path, split: str, limit: int | None) -> _Images:
    try:
        import lmdb
    except ImportError as error:
        raise ValueError("reading LSUN needs lmdb, which pcnum's extra `lsun` installs") from error

    images, scenes = [], sorted(path.parent.glob(_SCENES))
    for scene in scenes:
        try:
            with lmdb.open(str(scene), readonly=True, lock=False) as database:
                # The file is mapped, so reading past its end would kill the process.
                if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > (scene / "data.mdb").stat().st_size:
                    raise ValueError(f"{scene.name} is cut off")
                with database.begin() as reader:
                    records = _spaced(list(reader.cursor().iternext(keys=False)), limit)
        except lmdb.Error as error:
            raise ValueError(error) from error
        images += [_decode(io.BytesIO(record)) for record in records]
    return np.array(_spaced(images, limit)), None


def _member(archive: tarfile.TarFile, member: str | tarfile.TarInfo) -> IO[bytes]:
    if (file := archive.extractfile(member)) is None:
        raise ValueError(f"{member} is not a file")
    return file


def _spaced(items: Sequence[Any], limit: int | None) -> list[Any]:
    count = min(len(items), limit or len(items))
    return [items[place * len(items) // count] for place in range(count)]


def _decode(file: Path | IO[bytes]) -> np.ndarray:
    from PIL import Image

    with Image.open(file) as image:
        return np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


_SVHN = "http://ufldl.stanford.edu/housenumbers/"
_SVHN_TRAIN = Storage("train_32x32.mat", _svhn, _SVHN + "train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373")
_SVHN_TEST = Storage("test_32x32.mat", _svhn, _SVHN + "test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3")
_SVHN_EXTRA = Storage("extra_32x32.mat", _svhn, _SVHN + "extra_32x32.mat", "a93ce644f1a588dc4d68dda5feec44a7")
_CIFAR = Storage(
    "cifar-100-python.tar.gz",
    _cifar_archive,
    "http://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
    "eb9058c3a382ffc7106e4002c42a8d85",
)
_CINIC = Storage("CINIC-10.tar.gz", _cinic_archive, "https://datashare.ed.ac.uk/handle/10283/3192")
PHOTOS: dict[str, tuple[str, dict[str, list[Storage]]]] = {
    "svhn": ("SVHN", {"train": [_SVHN_TRAIN], "test": [_SVHN_TEST], "extra": [_SVHN_EXTRA]}),
    "cifar100": ("CIFAR-100", {"train": [_CIFAR], "test": [_CIFAR, Storage("test.npz", _cifar_arrays)]}),
    "cinic10": ("CINIC-10", {"test": [_CINIC, Storage("test", _cinic_folder)]}),
    "lsun": ("LSUN", {"test": [Storage(_SCENES, _lsun, "https://github.com/fyu/lsun")]}),
}
"""Each set's title, and for each split the ways in which it may be stored, the publisher's first."""
PARTS = {"svhn-part": "svhn", "cinic10-part": "cinic10"}
"""The TDI study's names for a user's own NPZ file of some of a set's images, and that set."""
