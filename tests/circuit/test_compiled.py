"""Faults of the disk under Numba's cache, on a tiny function that is compiled as the kernels are."""

import errno
import importlib.util
import sys
from pathlib import Path

import numba
import pytest
from numba.core import caching

from pcnum.circuit.compiled import _checksum, entry_point
from pcnum.circuit.hardware import say_compiling


@pytest.fixture
def start(tmp_path, monkeypatch):
    """What a new process would do: compile or load `x + constant`, from a source file that holds the constant."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.delenv("PCNUM_COMPILE_QUIETLY", raising=False)

    def start(constant=0x1234567):
        say_compiling.cache_clear()
        _checksum.cache_clear()
        source, text = tmp_path / "tiny.py", f"def add(x):\n    return x + {constant}\n"
        if not source.exists() or source.read_text() != text:
            source.write_text(text)
        spec = importlib.util.spec_from_file_location("tiny", source)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "tiny", module)
        spec.loader.exec_module(module)
        add = entry_point(module.add)
        assert add(1) == 1 + constant
        return "loaded" if add.stats.cache_hits else "compiled"

    return start


def fill_disk(monkeypatch, suffix):
    def limited(path, mode):
        if "w" in mode and suffix in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return Path(path).open(mode)

    monkeypatch.setattr(caching, "open", limited, raising=False)


DAMAGE = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "zeros": lambda content: bytes(len(content)),
    "another constant or name": lambda content: content.replace(b"\x67\x45\x23\x01", b"\x68\x45\x23\x01").replace(
        b".nbc", b".\0bc"
    ),
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(start, tmp_path, suffix, damage):
    assert start() == "compiled"
    (file,) = tmp_path.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [start(), start()] == ["compiled", "loaded"]


def test_a_process_says_once_that_it_compiles_unless_the_cache_serves(start, capsys, monkeypatch):
    assert start() == "compiled"
    assert entry_point(sys.modules["tiny"].add)(0.5) == 0.5 + 0x1234567  # a second compilation
    assert capsys.readouterr() == ("", "pcnum: compiling the CPU kernels, which can take a minute.\n")
    assert start() == "loaded" and capsys.readouterr() == ("", "")
    monkeypatch.setenv("PCNUM_COMPILE_QUIETLY", "1")
    assert start(5) == "compiled" and capsys.readouterr() == ("", "")


def test_a_change_to_another_file_of_the_kernels_expires_the_cache(start, tmp_path):
    (tmp_path / "helper.py").write_text("BETA = 0.9")
    assert [start(), start()] == ["compiled", "loaded"]
    (tmp_path / "helper.py").write_text("BETA = 0.8")
    assert [start(), start()] == ["compiled", "loaded"]


def test_no_folder_can_be_written(start, tmp_path, monkeypatch, capsys):
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops even root
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
    monkeypatch.setenv("HOME", str(tmp_path / "__pycache__"))
    with pytest.warns(RuntimeWarning, match="NUMBA_CACHE_DIR"):
        assert start() == "compiled"
    assert "compiling the CPU kernels" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_full_disk_costs_no_answer_and_revives_no_old_code(start, monkeypatch, suffix):
    start(5)
    with monkeypatch.context() as patch:
        fill_disk(patch, suffix)
        with pytest.warns(RuntimeWarning, match="No space left"):
            assert start(1000) == "compiled"
    assert [start(1000), start(1000)] == ["compiled", "loaded"]


def test_the_kernels_and_the_reference_use_this_cache():
    from pcnum.kernels.cpu import dropout, schedule
    from pcnum.reference import double_double

    functions = schedule.run, dropout.run_tiles, double_double.forward, double_double.logs
    assert {type(function._cache).__module__ for function in functions} == {entry_point.__module__}
