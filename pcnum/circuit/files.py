"""Atomic writing, and the versioned safetensors container that holds circuits and checkpoints."""

import json
import os
import re
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from pcnum.circuit.limits import require_memory

StrPath = str | os.PathLike[str]
_UNFINISHED = re.compile(r"\.pcnum-[0-9a-f]{32}\.partial")
_SECONDS_TO_LOCK = 600  # far longer than a writer takes between making its folder and locking it


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` only if the block succeeds.

    It lies in a hidden folder of its own, and so does any file that a library makes beside it. The folder is locked
    while it is in use. If the process is killed, the next write to the same parent folder removes it.
    """
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"{target} is a folder; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _clear_leftovers(target.parent)
    folder = target.with_name(f".pcnum-{uuid.uuid4().hex}.partial")
    temporary, lock = folder / f"new{target.suffix}", FileLock(folder / "lock")
    try:
        folder.mkdir()
        with suppress(OSError, NotImplementedError):  # on a file system without locks, nobody clears the folder either
            lock.acquire(blocking=False)
        temporary.touch()
        mode = stat.S_IMODE(temporary.stat().st_mode)
        yield temporary
        temporary.chmod(mode)  # safetensors makes files that only their owner can read
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _clear_leftovers(parent: Path) -> None:
    """Remove the hidden folders of writers that have died, whose locks the operating system has released."""
    for folder in parent.glob(".pcnum-*.partial"):
        if not _UNFINISHED.fullmatch(folder.name) or folder.is_symlink():
            continue
        with suppress(OSError, NotImplementedError):  # its writer is alive, or it belongs to another user
            has_locked = any(folder.glob("new*")) or time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK
            if has_locked:
                with FileLock(folder / "lock", blocking=False):
                    shutil.rmtree(folder)


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """CRC-32 of `text`, then of each tensor's name, dtype, shape and bytes, in the order of their names."""
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])  # one value may have any stride
        crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write_tensors(path: StrPath, kind: str, version: int, tensors: Mapping[str, Tensor], header: Any) -> None:
    """Write tensors and a JSON header, marked with the format's name and version and a checksum."""
    try:
        text = json.dumps(header)
    except TypeError as error:
        raise ValueError(f"cannot save {path}: {error}") from error
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": kind, "format_version": str(version), "header": text, "crc32": checksum(plain, text)}
    with atomic(path) as temporary:
        try:
            safetensors.torch.save_file(plain, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def read_tensors(path: StrPath, kind: str, version: int) -> tuple[dict[str, Tensor], Any]:
    """Read what `write_tensors` wrote, up to this `version`. Anything else raises a ValueError that names it."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder, not a {kind} file")
    require_memory(Path(path).stat().st_size, f"reading {path}")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind:
                raise ValueError(f"{path} is not a {kind} file: its format is {metadata.get('format', 'not stated')}")
            if metadata.get("format_version") not in [str(known) for known in range(1, version + 1)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('format_version')}, and this release reads "
                    f"{'up to ' if version > 1 else ''}version {version}; a newer pcnum may open it"
                )
            # Cloned, because the library's tensors are views of the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    text = metadata.get("header", "")
    if checksum(tensors, text) != metadata.get("crc32"):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return tensors, json.loads(text)
