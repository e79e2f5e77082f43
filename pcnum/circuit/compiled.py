"""How Python calls a kernel: compiled once, with a cache on disk that may fail without harm, and in several threads."""

import inspect
import os
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

from pcnum.circuit.hardware import say_compiling


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile `function` when it is first called, and keep the machine code for later processes if that is possible."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    try:
        compiled._cache = _Cache(function)
    except (RuntimeError, OSError) as error:  # Numba found no folder that it may write to
        _warn(error)
        say_compiling("CPU")
    return compiled


@cache
def _checksum(part: str) -> int:
    """Of a part of the package, such as "pcnum.kernels", and of the compiler's options here.

    Numba watches only a function's own file, though it compiles in the functions and constants of others.
    """
    folder = Path(inspect.getfile(sys.modules[part])).parent
    return zlib.crc32(b"".join(file.read_bytes() for file in [*sorted(folder.rglob("*.py")), Path(__file__)]))


class _Cache(FunctionCache):
    """Numba's cache, except that code which cannot be read is compiled again, and need not be written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _checksum(".".join(function.__module__.split(".")[:2]))
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            code = super().load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise anything
            code = None
        if code is None:
            say_compiling("CPU")
        return code

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:
            _warn(error)


class _CheckedFiles(IndexDataCacheFile):
    """Each file of code carries a checksum, and says what it was compiled from.

    Damaged machine code would otherwise be run. So would an older function's: Numba writes the index before the code,
    and a full disk can leave a new index that points to an old file.
    """

    def save(self, key: Any, data: Any) -> None:
        content = self._dump((self._source_stamp, key, data))
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        found = super().load(key)
        if found is None or found[0] != zlib.crc32(found[1]):
            return None
        stamp, saved_key, data = pickle.loads(found[1])
        return data if (stamp, saved_key) == (self._source_stamp, key) else None

    def _load_index(self) -> dict[Any, str]:
        """A damaged index counts as empty, so the next `save` replaces it."""
        try:
            index = super()._load_index()
            return {key: name for key, name in index.items() if name == self._data_name(int(name.split(".")[-2]))}
        except Exception:
            return {}


def _warn(error: Exception) -> None:
    warnings.warn(
        f"pcnum cannot keep its compiled kernels on disk, so each new process compiles them again ({error}). "
        "Set NUMBA_CACHE_DIR to a folder with room that you may write to.",
        RuntimeWarning,
        stacklevel=1,
    )


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork inherits no threads. It starts threads only as they are needed."""
    return ThreadPoolExecutor(os.cpu_count(), "pcnum")


def together(work: Callable[[int], object], threads: Sequence[int]) -> None:
    """Call `work` for each thread number, the first in this thread. Even if interrupted, wait for all to end."""
    others = [_pool(os.getpid()).submit(work, thread) for thread in threads[1:]]
    try:
        work(threads[0])
        for other in others:
            other.result()
    finally:
        wait(others)
