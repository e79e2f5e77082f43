"""Saving and loading circuits."""

import errno
import os
import re
import stat
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from circuits import random_circuit

import pcnum
from pcnum.circuit.files import atomic, read_tensors, write_tensors


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "small.safetensors"
    pcnum.Circuit.random(pcnum.table_tree(2), 2, 2).save(path)
    return path


def refused(path, cause=""):
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}"):
        pcnum.Circuit.load(path)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pcnum.Circuit.random(pcnum.image_tree(3, 5, "cross"), 3, 4),
        lambda: pcnum.Circuit.random(pcnum.image_tree(1, 1), 1, 1).bfloat16(),
        lambda: random_circuit(1, variables=9, components=3, categories=3, zeros=0.3, spread=99, heads=2, ragged=True),
    ],
)
def test_a_circuit_comes_back_whole(build, tmp_path):
    circuit, path = build(), tmp_path / "new" / "folder" / "circuit"
    circuit.notes = {"source": "données", "epochs": [1, 2.5, None]}
    circuit.save(str(path))
    loaded = pcnum.Circuit.load(path)
    path.write_bytes(bytes(path.stat().st_size))  # the loaded circuit no longer depends on its file
    np.testing.assert_equal(loaded.to_arrays(), circuit.to_arrays())
    assert (loaded.image_shape, loaded.notes) == (circuit.image_shape, circuit.notes)
    for ours, theirs in zip(loaded.parameters(), circuit.parameters(), strict=True):
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, True)
        assert torch.equal(ours, theirs)
    assert list(path.parent.iterdir()) == [path]


def test_the_file_is_plain_safetensors_with_a_version_and_kinds(saved):
    with safetensors.safe_open(saved, "np") as file:
        assert sorted(file.keys()) == ["0.logits", "1.children", "1.logits"]
        assert (file.metadata()["format"], file.metadata()["format_version"]) == ("pcnum circuit", "1")
        assert '"kinds": ["categorical", "elementwise"]' in file.metadata()["header"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_file_has_the_permissions_of_any_new_file(saved):
    other = saved.with_name("other")
    other.touch()
    assert stat.S_IMODE(saved.stat().st_mode) == stat.S_IMODE(other.stat().st_mode)


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(saved, failure):
    before = saved.read_bytes()
    with pytest.raises(type(failure)), atomic(saved) as temporary:
        temporary.write_bytes(b"half")
        raise failure
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_save_that_fails_half_way_leaves_the_old_circuit(saved, monkeypatch):
    def write_half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", write_half)
    with pytest.raises(OSError, match="small.safetensors.*No space left"):
        pcnum.Circuit.load(saved).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_notes_that_json_cannot_hold_are_refused(saved):
    circuit, before = pcnum.Circuit.load(saved), saved.read_bytes()
    circuit.notes["tensor"] = torch.ones(1)
    with pytest.raises(ValueError, match="small.safetensors.*Tensor"):
        circuit.save(saved)
    assert saved.read_bytes() == before


def test_a_missing_file_and_a_folder(saved):
    with pytest.raises(FileNotFoundError, match="absent"):
        pcnum.Circuit.load(saved.with_name("absent"))
    refused(saved.parent, "folder")
    with pytest.raises(ValueError, match="folder"):
        pcnum.Circuit.load(saved).save(saved.parent)


def test_a_file_cut_off_anywhere_is_refused(saved):
    whole = saved.read_bytes()
    for length in range(0, len(whole), 3):
        saved.write_bytes(whole[:length])
        refused(saved, "damaged")


def test_a_changed_bit_in_any_byte_is_refused(saved):
    whole = saved.read_bytes()
    for place in range(len(whole)):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        refused(saved)


def test_foreign_files_are_refused(saved):
    torch.save({"weights": torch.ones(2)}, saved)
    refused(saved, "not a safetensors file")
    saved.write_text("<html>Not found</html>")
    refused(saved, "not a safetensors file")
    safetensors.torch.save_file({"weights": torch.ones(2)}, saved)
    refused(saved, "not a pcnum circuit file")
    write_tensors(saved, "pcnum checkpoint", 1, {}, {})
    refused(saved, "its format is pcnum checkpoint")


def test_a_newer_file_is_refused(saved):
    tensors, header = read_tensors(saved, "pcnum circuit", 1)
    write_tensors(saved, "pcnum circuit", 4, tensors, header)
    refused(saved, "format version 4")
    write_tensors(saved, "pcnum circuit", 1, tensors, header | {"kinds": ["poisson", "elementwise"]})
    refused(saved, "poisson")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"1.children": torch.tensor([[0, 0]])}, "already a child"),
        ({"1.children": None}, "1.children"),
        ({"0.logits": torch.full((2, 2, 2), torch.nan)}, "region 0"),
        ({"0.logits": torch.zeros(2, 2, 2, dtype=torch.int64)}, "valid circuit"),
        ({"0.correction": torch.ones(3)}, "correction of layer 0"),
        ({"1.correction": -torch.ones(1, 2, 1)}, "correction of layer 1"),
    ],
)
def test_a_sound_file_with_an_unsound_circuit_is_refused(saved, change, cause):
    tensors, header = read_tensors(saved, "pcnum circuit", 1)
    tensors = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    write_tensors(saved, "pcnum circuit", 1, tensors, header)
    refused(saved, cause)


KILLED_WRITER = """
import sys
from pcnum.circuit.files import atomic
with atomic(sys.argv[1]) as temporary:
    temporary.write_bytes(b"half")
    temporary.with_name(".tmpAbC123").write_bytes(b"what safetensors makes beside its target")
    print(flush=True)
    sys.stdin.read()
"""


def test_the_next_write_clears_what_a_killed_one_left_and_nothing_else(saved):
    circuit, folder = pcnum.Circuit.load(saved), saved.parent
    for name in (".tmpAbC123", f".{'0' * 32}.safetensors", ".pcnum-mine.partial/new.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("the user's")
    (folder / f".pcnum-{'0' * 32}.partial").symlink_to(folder / ".pcnum-mine.partial")
    users = set(folder.rglob("*"))
    command = [sys.executable, "-c", KILLED_WRITER, folder / "other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        alive = set(folder.rglob("*"))
        circuit.save(saved)
        assert set(folder.rglob("*")) == alive > users
        writer.kill()
    assert set(folder.rglob("*")) == alive
    circuit.save(saved)
    assert set(folder.rglob("*")) == users


def test_a_write_within_a_write_leaves_the_outer_one_alone(tmp_path):
    with atomic(tmp_path / "outer") as outer:
        outer.write_text("outer")
        with atomic(tmp_path / "inner") as inner:
            inner.write_text("inner")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"outer": "outer", "inner": "inner"}


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    test_a_write_within_a_write_leaves_the_outer_one_alone(tmp_path)
