"""Read gzipped IDX files of 28 x 28 images or of labels."""

import gzip
import hashlib
import math
import struct
import zipfile
import zlib
from pathlib import Path

import torch

MAX_ITEMS = 1_000_000  # EMNIST ByClass, the largest set, has 697,932 training images
IMAGE = (28, 28)
LABEL = ()

File = Path | zipfile.Path


def read_idx(file: File, item_shape: tuple[int, ...]) -> tuple[torch.Tensor, str]:
    """Return the file's uint8 values, [items, *item_shape], and the SHA-256 of its decompressed content."""
    try:
        with file.open("rb") as compressed, gzip.GzipFile(fileobj=compressed) as stream:
            return _parse(stream, item_shape)
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{file} is not an intact gzip file ({error}). "
            "It may be an error page or a cut-off download: replace or remove it"
        ) from error
    except ValueError as error:
        raise ValueError(f"{file} is not a valid IDX file: {error}") from error


def _parse(stream: gzip.GzipFile, item_shape: tuple[int, ...]) -> tuple[torch.Tensor, str]:
    layout = struct.Struct(f">II{len(item_shape)}I")
    header = stream.read(layout.size)
    expected_magic = bytes([0, 0, 8, 1 + len(item_shape)])  # 8: unsigned bytes; then the number of dimensions
    if header[:4] != expected_magic:
        raise ValueError(f"its magic number is 0x{header[:4].hex()}, not 0x{expected_magic.hex()}")
    if len(header) < layout.size:
        raise ValueError("it ends inside its header")
    _, items, *shape = layout.unpack(header)
    if tuple(shape) != item_shape:
        raise ValueError(f"its items have shape {tuple(shape)}, not {item_shape}")
    if not 1 <= items <= MAX_ITEMS:
        raise ValueError(f"its header claims {items:,} items; the limit is 1 to {MAX_ITEMS:,}")

    size = items * math.prod(item_shape)
    body = bytearray()
    while len(body) <= size and (chunk := stream.read(1 << 20)):  # memory follows the content, not the header
        body += chunk
    if len(body) < size:
        raise ValueError(f"bytes are missing: its header promises {size:,}, and it holds {len(body):,}")
    if len(body) > size:
        raise ValueError(f"it has trailing bytes after the {size:,} that its header promises")

    digest = hashlib.sha256(header)
    digest.update(body)
    return torch.frombuffer(body, dtype=torch.uint8).reshape(items, *item_shape), digest.hexdigest()
