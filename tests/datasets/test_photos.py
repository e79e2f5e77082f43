"""SVHN, CIFAR-100, CINIC-10 and LSUN, on generated files in the publishers' formats."""

import functools
import io
import pickle
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

import pcnum
from pcnum.datasets.download import md5
from pcnum.datasets.photos import PHOTOS
from pcnum.experiments import profiles
from pcnum.experiments.experiment import Results
from pcnum.experiments.sweep import Place, sweep
from pcnum.experiments.tdi import flagged
from pcnum.experiments.tdi.classifier import Classifier
from pcnum.experiments.tdi.data import Data, self_standardised

IMAGES = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
EXTRA = IMAGES[:7] // 2
LABELS = np.arange(20) % 10


def encoded(image, form="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, form, lossless=True)
    return buffer.getvalue()


def tar(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """All four in $PCNUM_DATA, with the catalogue's md5s made theirs and its addresses a server on localhost."""
    root = tmp_path / "data"
    for name in PHOTOS:
        (root / name).mkdir(parents=True)
    for split, images in (("train", IMAGES), ("test", IMAGES), ("extra", EXTRA)):
        labels = np.where(LABELS, LABELS, 10).astype(np.uint8)[: len(images), None]
        savemat(root / "svhn" / f"{split}_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": labels})
    batch = pickle.dumps({"data": IMAGES.transpose(0, 3, 1, 2).reshape(20, -1), "fine_labels": LABELS.tolist()}, 2)
    tar(
        root / "cifar100" / "cifar-100-python.tar.gz",
        {f"cifar-100-python/{split}": batch for split in ("train", "test")},
    )
    pictures = {f"test/{'cat' if n < 10 else 'dog'}/n{n:02}.png": encoded(IMAGES[n]) for n in reversed(range(20))}
    tar(root / "cinic10" / "CINIC-10.tar.gz", {"train/cat/a.png": encoded(IMAGES[0]), "README.md": b""} | pictures)
    for scene, rows in (("bedroom", range(10)), ("tower", range(10, 20))):
        with lmdb.open(str(root / "lsun" / f"{scene}_val_lmdb")) as database, database.begin(write=True) as writer:
            for n in rows:
                writer.put(f"{n:040x}".encode(), encoded(IMAGES[n], "WEBP"))
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, (_, splits) in PHOTOS.items():
        for split, (form, *others) in splits.items():
            if form.md5:
                url = f"http://127.0.0.1:{server.server_port}/{name}/{form.name}"
                monkeypatch.setitem(splits, split, [form._replace(url=url, md5=md5(root / name / form.name)), *others])
    for variable, value in (("PCNUM_DATA", root), ("XDG_CACHE_HOME", tmp_path / "cache"), ("no_proxy", "127.0.0.1")):
        monkeypatch.setenv(variable, str(value))
    yield root
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["svhn", "CIFAR-100", "cinic10", "lsun"])
def test_each_format_gives_the_images_upright_and_in_colour(data, name):
    photos, sorted_set = pcnum.load_photos(name), name in ("cinic10", "lsun")
    assert np.array_equal(photos.x, IMAGES) and ("unverified" in photos.label) == sorted_set
    assert photos.y is None if sorted_set else np.array_equal(photos.y, LABELS)
    assert np.array_equal(pcnum.load_photos(name, limit=10).x, IMAGES[::2] if sorted_set else IMAGES[:10])


def test_unpacked_forms_grey_pictures_and_large_ones(data, tmp_path):
    np.savez(tmp_path / "test.npz", images=IMAGES, fine_labels=LABELS)
    assert np.array_equal(pcnum.load_photos("cifar100", root=tmp_path).x, IMAGES)
    (tmp_path / "test" / "cat").mkdir(parents=True)
    Image.new("L", (341, 256), 77).save(tmp_path / "test" / "cat" / "grey.png")
    assert np.array_equal(pcnum.load_photos("cinic10", root=tmp_path).x, np.full((1, 32, 32, 3), 77))


def test_downloads_are_checked_and_missing_files_are_named(data, tmp_path):
    for name in ("svhn", "cifar100"):
        assert np.array_equal(pcnum.load_photos(name, root=tmp_path / "new").x, IMAGES)
    assert np.array_equal(pcnum.load_photos("svhn", "extra", root=tmp_path / "new").x, EXTRA)
    for name, file in (("svhn", "test_32x32.mat"), ("cinic10", "CINIC-10.tar.gz"), ("lsun", "_val_lmdb")):
        with pytest.raises(FileNotFoundError, match=file):
            pcnum.load_photos(name, root=tmp_path / "empty", download=False)
    (data / "svhn" / "train_32x32.mat").write_bytes(b"<html>")
    with pytest.raises(ValueError, match="nothing was kept"):
        pcnum.load_photos("svhn", "train", root=tmp_path / "new")


def test_an_archive_with_another_checksum_is_never_unpickled(data, monkeypatch):
    tar(data / "cifar100" / "cifar-100-python.tar.gz", {"cifar-100-python/test": pickle.dumps({})})
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(ValueError, match="was not opened"):
        pcnum.load_photos("cifar100")


@pytest.mark.parametrize("file", ["svhn/test_32x32.mat", "cinic10/CINIC-10.tar.gz", "lsun/bedroom_val_lmdb/data.mdb"])
@pytest.mark.parametrize("share", [0.001, 0.5])
def test_a_cut_off_file_is_named(data, file, share):
    content = (data / file).read_bytes()
    (data / file).write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match=file.split("/")[1]):
        pcnum.load_photos(file.split("/")[0])


@pytest.mark.parametrize(("recipe", "count"), [("tdi", 27), ("tdi-script", 27), ("ours", 20)])
def test_only_the_authors_recipes_add_svhns_extra_images(data, recipe, count):
    images, _ = Data("svhn", 10, {}).training_set(Classifier("svhn", recipe=recipe).takes_extra)
    expected = (np.concatenate([IMAGES, EXTRA])[:count] - IMAGES.mean((0, 1, 2))) / IMAGES.std((0, 1, 2))
    np.testing.assert_allclose(images.x, expected, atol=1e-5)
    assert images.y.tolist() == [*LABELS, *LABELS][:count]


def test_lsuns_own_statistics_are_the_constants_in_the_authors_code():
    theirs, usual = (self_standardised(torch.from_numpy(IMAGES), name) for name in ("lsun", "cinic10"))
    np.testing.assert_allclose(theirs[..., 2], (IMAGES[..., 2] / 255 - 0.4325) / 0.0382, atol=1e-4)
    assert float(usual.std()) == pytest.approx(1, abs=1e-3)


def test_the_papers_table_1_fills_in(data, tmp_path):
    results = Results(tmp_path)
    planned, missing = profiles.with_data(profiles.select("paper", datasets=["svhn"], tables=["detection"]))
    small = {"sums": 2, "max_epochs": 1, "images": 4}
    sweep([flagged.Thresholds(**job.settings | small) for job in planned], tmp_path, Place(tmp_path, progress=False))
    ours = flagged.table_1(results).query("Run == 'SVHN, 1 seed' and Score.str.startswith('Area')")
    areas = ours.iloc[:, 2:].astype(float)
    assert not missing and areas.shape == (4, 4) and ((areas >= 0) & (areas <= 100)).all(axis=None)
    assert [claim.ours[:25] for claim in flagged.claims(results)] == ["On SVHN with their recipe"] * 3


def test_a_users_part_of_svhn_is_split_in_one_place_and_named_without_its_path(data):
    sets = Data("svhn-part", 10, {})
    with pytest.raises(FileNotFoundError, match=r"Save it as part\.npz"):
        sets.inliers()
    np.savez(data / "cinic10" / "part.npz", images=IMAGES)
    for arrays, message in (({"images": IMAGES}, "no array `labels`"), ({"images": IMAGES[:, 1:]}, "must be uint8")):
        np.savez(data / "svhn" / "part.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            sets.inliers()
    np.savez(data / "svhn" / "part.npz", images=IMAGES, labels=LABELS)
    assert np.array_equal(sets.inliers("train").x, IMAGES[:16]) and sets.inliers().y.tolist() == list(LABELS[16:])
    assert np.array_equal(sets.outliers("cinic10-part", 4).x, IMAGES[::5])
    assert sets.inliers().source == "SVHN (part: 20 images)"
