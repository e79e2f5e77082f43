"""Data sets, on generated files served from localhost, the bundled sample and, if $PCNUM_DATA is set, real files."""

import dataclasses
import gzip
import hashlib
import io
import os
import socket
import struct
import sys
import threading
import tracemalloc
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from pcnum.datasets import DATASETS, circuits, download, load_dataset, load_test_images
from pcnum.datasets.catalog import CATALOG, IDX_FILES
from pcnum.datasets.load import KMNIST_ARRAYS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

REAL_DATA = os.environ.get("PCNUM_DATA")
REAL_CATALOG = dict(CATALOG)
REPOSITORY = Path(__file__).parents[2]
SAMPLE_FOLDER = REPOSITORY / "pcnum/datasets/sample"
TRAIN_X, TRAIN_Y, TEST_X, TEST_Y = IDX_FILES
HTML = b"<!DOCTYPE html><title>Service unavailable</title>"
EMNIST_LABELS = {"mnist": [0, 9], "letters": [1, 26], "balanced": [0, 46], "byclass": [0, 61]}

LETTER_L = np.zeros((28, 28), np.uint8)
LETTER_L[4:24, 6] = LETTER_L[23, 6:16] = 255


def idx(values):
    values = np.asarray(values, np.uint8)
    return struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.tobytes()


def gz(content, mtime=0):
    return gzip.compress(content, mtime=mtime)


def generate(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, high, (n, *shape)) for n in (5, 3) for high, shape in ((256, (28, 28)), (10, ()))]


ARRAYS = {"mnist": generate(0), "fashion-mnist": generate(1), "kmnist": generate(2)}
FILES = {name: {f: gz(idx(a)) for f, a in zip(IDX_FILES, arrays, strict=True)} for name, arrays in ARRAYS.items()}
MEMBERS = {
    f"emnist-{split}-{part}-{kind}-ubyte.gz": gz(idx(values))
    for split, labels in EMNIST_LABELS.items()
    for part in ("train", "test")
    for kind, values in (("images-idx3", [LETTER_L.T] * 2), ("labels-idx1", labels))
}


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"gzip/{name}", content)
    return buffer.getvalue()


FILES["emnist"] = {"gzip.zip": zipped(MEMBERS)}


def place(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def point_at(monkeypatch, port):
    for name, entry in CATALOG.items():
        monkeypatch.setitem(CATALOG, name, dataclasses.replace(entry, url=f"http://127.0.0.1:{port}/{entry.folder}/"))


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.pages.get(self.path, HTML)
        self.send_response(200 if self.path in self.server.pages else 404)
        self.send_header("Content-Length", str(len(body) + self.server.undelivered))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Make a local server the publisher of every data set, and the generated files the published ones."""
    with HTTPServer(("127.0.0.1", 0), Publisher) as http:
        http.pages = {f"/{folder}/{name}": body for folder, files in FILES.items() for name, body in files.items()}
        http.requests, http.undelivered = [], 0
        point_at(monkeypatch, http.server_port)
        for name, entry in CATALOG.items():
            md5s = {file: hashlib.md5(FILES[entry.folder][file]).hexdigest() for file in entry.downloads}
            digests = tuple(hashlib.sha256(idx(array)).hexdigest() for array in ARRAYS.get(name, ()))
            monkeypatch.setitem(CATALOG, name, dataclasses.replace(entry, downloads=md5s, digests=digests))
        stored = tuple(map(digest, FILES["kmnist"].values()))
        monkeypatch.setitem(CATALOG, "kmnist", dataclasses.replace(CATALOG["kmnist"], stored_digests=stored))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("PCNUM_DATA", raising=False)
        threading.Thread(target=http.serve_forever, args=(0.005,), daemon=True).start()
        yield http
        http.shutdown()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache/pcnum"


# Names and the sample


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("FMNIST", "fashion-mnist"), ("EMNIST:Letters", "emnist-letters"), *((name.upper(), name) for name in DATASETS)],
)
def test_spellings(spelling, name):
    assert load_dataset(spelling).name == name


def test_bad_arguments():
    with pytest.raises(ValueError, match="'emnist'.*emnist-letters"):
        load_dataset("emnist")
    with pytest.raises(ValueError, match="mnist has no bundled sample"):
        load_dataset("mnist", sample=True)
    with pytest.raises(ValueError, match="root must be a folder"):
        load_dataset("mnist", root=__file__)


def test_sample_is_balanced_and_mixed(server):
    data = load_dataset("fashion-mnist", sample=True)
    assert (data.name, data.source, data.label) == ("fashion-mnist-sample", "sample", "Fashion-MNIST (bundled sample)")
    assert data.classes[9] == "Ankle boot"
    for split, count in ((data.train, 6000), (data.test, 1000)):
        assert (split.x.shape, split.x.dtype, split.y.dtype) == ((count, 28, 28), torch.uint8, torch.int64)
        assert split.y.bincount().tolist() == [count // 10] * 10
        assert len(split.y[:100].unique()) == len(split.y[-100:].unique()) == 10
    assert not server.requests


def test_sample_is_unchanged():
    content = b"".join(gzip.decompress((SAMPLE_FOLDER / name).read_bytes()) for name in IDX_FILES)
    assert hashlib.sha256(content).hexdigest() == "dd2913fffd5c9c80068eb6265f9f0b9d798fd00023e666ad40d1f8539fa52288"


def test_local_files_load_without_pooch(monkeypatch):
    """That importing pcnum does not load it either is a test of the rooms."""
    for name in ("pooch", "requests"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(load_dataset("fashion-mnist-sample").test.x) == 1000


# Finding and downloading


@pytest.mark.parametrize(
    ("name", "title"), [("mnist", "MNIST"), ("fashion-mnist", "Fashion-MNIST"), ("kmnist", "KMNIST")]
)
def test_download_once(name, title, server, cache):
    for _ in range(2):
        data = load_dataset(name)
        assert (data.source, data.label) == ("full", f"{title} (full set)")
        for loaded, array in zip((data.train.x, data.train.y, data.test.x, data.test.y), ARRAYS[name], strict=True):
            np.testing.assert_array_equal(loaded, array)
    assert len(server.requests) == 4
    assert contents(cache / name) == FILES[name]


def test_data_folder_comes_before_the_cache_and_is_not_written(monkeypatch, tmp_path, server, cache):
    monkeypatch.setenv("PCNUM_DATA", str(tmp_path / "data"))
    own = {TRAIN_X: FILES["mnist"][TRAIN_X]}
    place(tmp_path / "data/mnist", own)
    place(cache / "mnist", {TRAIN_X: HTML})
    assert load_dataset("mnist").source == "full"
    assert contents(tmp_path / "data") == own
    assert contents(cache) == FILES["mnist"] | {TRAIN_X: HTML}
    assert len(server.requests) == 3


def test_root_is_the_only_place_searched(monkeypatch, tmp_path, cache):
    monkeypatch.setenv("PCNUM_DATA", str(cache))
    place(cache / "mnist", FILES["mnist"])
    with pytest.raises(FileNotFoundError):
        load_dataset("mnist", root=tmp_path / "root", download=False)
    load_dataset("mnist", root=tmp_path / "root")
    assert contents(tmp_path / "root/mnist") == FILES["mnist"]


def test_missing_file_says_what_to_put_where(tmp_path, server):
    place(tmp_path / "fashion-mnist", {name: FILES["fashion-mnist"][name] for name in IDX_FILES[:3]})
    with pytest.raises(FileNotFoundError) as raised:
        load_dataset("fashion-mnist", root=tmp_path, download=False)
    message = str(raised.value)
    assert str(tmp_path / "fashion-mnist") in message
    assert CATALOG["fashion-mnist"].url + TEST_Y in message
    assert TRAIN_X not in message
    assert not server.requests


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
@pytest.mark.parametrize(("name", "file"), [("fashion-mnist", TRAIN_X), ("emnist-letters", "gzip.zip")])
def test_offline(name, file, listening, monkeypatch, cache):
    monkeypatch.setattr(download, "TIMEOUT", 0.05)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        point_at(monkeypatch, dead.getsockname()[1])
        with pytest.raises(FileNotFoundError, match="download failed") as raised:
            load_dataset(name)
    assert CATALOG[name].url + file in str(raised.value)
    assert str(cache / CATALOG[name].folder) in str(raised.value)
    assert not contents(cache)


def test_withdrawn_file(server, cache):
    server.pages.clear()
    with pytest.raises(FileNotFoundError, match="HTTP 404"):
        load_dataset("mnist")
    assert not contents(cache)


@pytest.mark.parametrize("fault", ["html", "short", "dropped"])
@pytest.mark.parametrize(("name", "file"), [("mnist", TRAIN_X), ("emnist-letters", "gzip.zip")])
def test_bad_download_is_named_and_not_kept(name, file, fault, server, cache):
    page = f"/{CATALOG[name].folder}/{file}"
    good = server.pages[page]
    server.pages[page] = HTML if fault == "html" else good[:-100]
    server.undelivered = 100 if fault == "dropped" else 0
    with pytest.raises(ValueError, match=file):
        load_dataset(name)
    assert not contents(cache)
    server.pages[page], server.undelivered = good, 0
    assert load_dataset(name).source == "full"


def test_broken_link_is_not_replaced(tmp_path):
    link = tmp_path / "mnist" / TRAIN_X
    link.parent.mkdir()
    link.symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match=TRAIN_X):
        load_dataset("mnist", root=tmp_path)
    assert link.is_symlink()


# Identity


def test_recompressed_files_are_the_full_set(tmp_path):
    files = {name: gz(gzip.decompress(content), mtime=1) for name, content in FILES["fashion-mnist"].items()}
    place(tmp_path, files)
    assert load_dataset("fashion-mnist", root=tmp_path).source == "full"
    assert contents(tmp_path) == files != FILES["fashion-mnist"]


@pytest.mark.parametrize("file", IDX_FILES)
@pytest.mark.parametrize(("name", "other"), [("mnist", "fashion-mnist"), ("fashion-mnist", "mnist")])
def test_the_other_data_set_is_refused_by_name(name, other, file, tmp_path):
    place(tmp_path / name, FILES[name] | {file: FILES[other][file]})
    with pytest.raises(ValueError, match=f"{file} holds {CATALOG[other].title}'s"):
        load_dataset(name, root=tmp_path)


def test_test_files_are_not_taken_for_training_files(tmp_path):
    files = FILES["mnist"]
    place(tmp_path, files | {TRAIN_X: files[TEST_X], TRAIN_Y: files[TEST_Y]})
    with pytest.raises(ValueError, match=f"{TRAIN_X} holds MNIST's {TEST_X}"):
        load_dataset("mnist", root=tmp_path)


def test_unknown_content_loads_as_unverified(tmp_path):
    place(tmp_path, FILES["mnist"] | {TEST_Y: gz(idx([7, 7, 7]))})
    with pytest.warns(UserWarning, match=TEST_Y):
        data = load_dataset("mnist", root=tmp_path)
    assert (data.source, data.label, data.test.y.tolist()) == ("unverified", "MNIST (unverified files)", [7, 7, 7])


# Damaged files

IMAGES = idx(ARRAYS["mnist"][0])
DAMAGED = {
    "html": (TRAIN_X, HTML, "not an intact gzip"),
    "cut off": (TRAIN_X, gz(IMAGES)[:-100], "not an intact gzip"),
    "wrong crc": (TRAIN_X, gz(IMAGES)[:-8] + bytes(8), "not an intact gzip"),
    "bad deflate block": (TRAIN_X, gz(IMAGES)[:10] + b"\xff" * 50, "not an intact gzip"),
    "empty": (TRAIN_X, b"", "magic number"),
    "labels for images": (TRAIN_X, gz(idx([1] * 20)), "0x00000801, not 0x00000803"),
    "short header": (TRAIN_X, gz(IMAGES[:10]), "inside its header"),
    "missing byte": (TRAIN_X, gz(IMAGES[:-1]), "promises 3,920, and it holds 3,919"),
    "trailing byte": (TRAIN_X, gz(IMAGES + b"\0"), "trailing bytes"),
    "huge count": (TRAIN_X, gz(struct.pack(">4I", 0x803, 2**32 - 1, 28, 28)), "limit is 1 to 1,000,000"),
    "huge images": (TRAIN_X, gz(struct.pack(">4I", 0x803, 1, 2**31, 2**31)), r"not \(28, 28\)"),
    "no items": (TRAIN_Y, gz(idx([])), "claims 0 items"),
    "count mismatch": (TEST_Y, gz(idx([1, 2])), "3 images.*2 labels"),
    "label too large": (TEST_Y, gz(idx([9, 10, 0])), "label 10 at index 1.*0 to 9"),
}


@pytest.mark.parametrize(("file", "content", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_damaged_file_is_named_and_left_alone(file, content, cause, cache):
    files = FILES["mnist"] | {file: content}
    place(cache / "mnist", files)
    with pytest.raises(ValueError, match=cause) as raised:
        load_dataset("mnist")
    assert str(cache / "mnist" / file) in str(raised.value)
    assert contents(cache) == files


@pytest.mark.parametrize(("items", "size"), [(1_000_000, 784), (1, 32 << 20)], ids=["long header", "long content"])
def test_memory_is_bounded_by_both_header_and_content(items, size, tmp_path):
    place(tmp_path, FILES["mnist"] | {TRAIN_X: gz(struct.pack(">4I", 0x803, items, 28, 28) + bytes(size))})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="header promises"):
            load_dataset("mnist", root=tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


# EMNIST


@pytest.mark.parametrize(
    ("split", "last", "ends"),
    [("mnist", 9, "09"), ("letters", 25, "AZ"), ("balanced", 46, "0t"), ("byclass", 61, "0z")],
)
def test_emnist_is_upright_with_labels_from_zero(split, last, ends):
    data = load_dataset(f"emnist:{split}")
    assert (data.source, len(data.classes)) == ("full", last + 1)
    for part in (data.train, data.test):
        np.testing.assert_array_equal(part.x, [LETTER_L] * 2)
        assert part.x.is_contiguous()
        assert part.y.tolist() == [0, last]
        assert "".join(data.classes[label] for label in part.y) == ends


@pytest.mark.parametrize(
    ("folder", "files"),
    [("emnist", MEMBERS), ("emnist/gzip", MEMBERS), ("emnist", {"gzip.zip": zipped(MEMBERS | {"extra": b""})})],
    ids=["members", "unzipped", "repacked"],
)
def test_emnist_without_the_published_archive_is_unverified(folder, files, tmp_path, server):
    place(tmp_path / folder, files)
    with pytest.warns(UserWarning, match="Cannot confirm that these files are the published EMNIST Letters"):
        data = load_dataset("emnist-letters", root=tmp_path)
    assert (data.source, data.test.y.tolist()) == ("unverified", [0, 25])
    np.testing.assert_array_equal(data.train.x[0], LETTER_L)
    assert not server.requests


def digest(content):
    return hashlib.sha256(content).hexdigest()


def publish_members(monkeypatch, name):
    entry = CATALOG[name]
    digests = tuple(digest(MEMBERS[file]) for file in entry.files)
    monkeypatch.setitem(CATALOG, name, dataclasses.replace(entry, stored_digests=digests))


def test_unpacked_emnist_is_verified_file_by_file(tmp_path, monkeypatch):
    publish_members(monkeypatch, "emnist-letters")
    place(tmp_path, MEMBERS)
    assert load_dataset("emnist-letters", root=tmp_path).source == "full"
    place(tmp_path, {LETTERS_Y: gz(idx([2, 26]))})
    with pytest.warns(UserWarning, match=f"'unverified': [^,]*{LETTERS_Y}.$"):
        assert load_dataset("emnist-letters", root=tmp_path).source == "unverified"


LETTERS_Y = "emnist-letters-test-labels-idx1-ubyte.gz"
DAMAGED_ARCHIVES = {
    "html": (HTML, "not an intact zip"),
    "cut off": (zipped(MEMBERS)[:-100], "not an intact zip"),
    "no member": (zipped({}), "no member gzip/emnist-letters-train-images"),
    "html member": (zipped(MEMBERS | {LETTERS_Y: HTML}), f"{LETTERS_Y} is not an intact gzip"),
    "label 0": (zipped(MEMBERS | {LETTERS_Y: gz(idx([1, 0]))}), "label 0 at index 1.*1 to 26"),
    "label 27": (zipped(MEMBERS | {LETTERS_Y: gz(idx([27, 1]))}), "label 27 at index 0"),
}


@pytest.mark.parametrize(("content", "cause"), DAMAGED_ARCHIVES.values(), ids=DAMAGED_ARCHIVES)
def test_damaged_archive_is_named_and_left_alone(content, cause, tmp_path):
    place(tmp_path, {"gzip.zip": content})
    with pytest.raises(ValueError, match=f"gzip.zip.*{cause}"):
        load_dataset("emnist-letters", root=tmp_path)
    assert contents(tmp_path) == {"gzip.zip": content}


# Test images alone


def test_kmnists_arrays_spare_the_download(tmp_path, monkeypatch, server):
    with pytest.raises(FileNotFoundError, match="KMNIST was not found"):
        load_test_images("kmnist", root=tmp_path, download=False)
    np.savez(tmp_path / "kmnist-test-imgs.npz", [LETTER_L] * 2)
    np.savez(tmp_path / "kmnist-test-labels.npz", np.uint8([9, 0]))
    with pytest.raises(ValueError, match="kmnist-test-imgs.npz is no file of KMNIST"):
        load_test_images("kmnist", root=tmp_path)
    for file in KMNIST_ARRAYS:
        monkeypatch.setitem(KMNIST_ARRAYS, file, digest((tmp_path / file).read_bytes()))
    test, label = load_test_images("KMNIST", root=tmp_path)
    assert (label, test.y.tolist(), server.requests) == ("KMNIST (full test set)", [9, 0], [])
    np.testing.assert_array_equal(test.x, [LETTER_L] * 2)
    np.testing.assert_array_equal(load_test_images("kmnist")[0].x, ARRAYS["kmnist"][2])


# Real files


@pytest.mark.skipif(not REAL_DATA, reason="PCNUM_DATA is not set")
@pytest.mark.parametrize(("name", "first_labels"), [("mnist", [5, 0, 4, 1]), ("fashion-mnist", [9, 0, 0, 3])])
def test_real_files(name, first_labels, monkeypatch):
    if not Path(REAL_DATA, name).is_dir():
        pytest.skip(f"PCNUM_DATA has no {name} folder")
    monkeypatch.setitem(CATALOG, name, dataclasses.replace(CATALOG[name], digests=REAL_CATALOG[name].digests))
    monkeypatch.setenv("PCNUM_DATA", REAL_DATA)
    data = load_dataset(name, download=False)
    assert (data.source, len(data.train.x), len(data.test.x)) == ("full", 60_000, 10_000)
    assert data.train.y[:4].tolist() == first_labels


# Published circuits


def test_a_circuit_is_fetched_once_with_its_map_and_checked(server, monkeypatch, cache):
    monkeypatch.setattr(circuits, "HOST", f"http://127.0.0.1:{server.server_port}")
    for name in ("alarm.net.ac", "alarm.net.lmap", "dna.psdd"):
        server.pages[f"/{name}"] = name.encode()
        published = circuits.FILES[name]._replace(source=name, md5=hashlib.md5(name.encode()).hexdigest())
        monkeypatch.setitem(circuits.FILES, name, published)
    file = circuits.fetch_circuit("alarm.net.ac")
    assert file == cache / "circuits/ace/alarm.net.ac" and file.with_suffix(".lmap").read_text() == "alarm.net.lmap"
    assert circuits.fetch_circuit("alarm.net.ac") == file and len(server.requests) == 2
    server.pages["/dna.psdd"] = HTML
    with pytest.raises((FileNotFoundError, ValueError), match="dna.psdd"):
        circuits.fetch_circuit("dna.psdd")
    assert not list(cache.rglob("dna*"))
