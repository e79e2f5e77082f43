"""Read IDX files: the data sets' gzipped images and labels, or any array."""

import gzip
import hashlib
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import torch

from pcnum.circuit.limits import check_array

MAX_ITEMS = 1_000_000  # EMNIST ByClass, the largest set, has 697,932 training images
IMAGE = (28, 28)
LABEL = ()
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

File = Path | zipfile.Path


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


def parse_idx(stream: IO[bytes] | gzip.GzipFile, item_shape: tuple[int, ...] | None = None) -> tuple[np.ndarray, str]:
    """The values and the SHA-256 of the content. With `item_shape`, only bytes of that shape are accepted."""
    magic = stream.read(4)  # two zeros, the type, and the number of dimensions
    if item_shape is not None and magic != (expected := bytes([0, 0, 8, 1 + len(item_shape)])):
        raise ValueError(f"its magic number is 0x{magic.hex()}, not 0x{expected.hex()}")
    if len(magic) < 4 or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
        raise ValueError(f"its magic number, 0x{magic.hex()}, is not that of an IDX array of up to four dimensions")
    layout, dtype = struct.Struct(f">{magic[3]}I"), np.dtype(_TYPES[magic[2]])
    header = stream.read(layout.size)
    if len(header) < layout.size:
        raise ValueError("it ends inside its header")
    items, *shape = layout.unpack(header)
    if item_shape is not None and tuple(shape) != item_shape:
        raise ValueError(f"its items have shape {tuple(shape)}, not {item_shape}")
    if not 1 <= items <= MAX_ITEMS:
        raise ValueError(f"its header claims {items:,} items; the limit is 1 to {MAX_ITEMS:,}")
    check_array((items, *shape), dtype.itemsize)

    size = items * math.prod(shape) * dtype.itemsize
    body = bytearray()
    while len(body) <= size and (chunk := stream.read(1 << 20)):  # memory follows the content, not the header
        body += chunk
    if len(body) < size:
        raise ValueError(f"bytes are missing: its header promises {size:,}, and it holds {len(body):,}")
    if len(body) > size:
        raise ValueError(f"it has trailing bytes after the {size:,} that its header promises")

    digest = hashlib.sha256(magic + header)
    digest.update(body)
    return np.frombuffer(body, dtype).reshape(items, *shape), digest.hexdigest()
