"""Run a folder's notebooks, each in a fresh kernel, redraw its figures, and write its page."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import nbformat
import torch
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from pcnum.experiments.recorded import results_in
from pcnum.io.files import StrPath, atomic
from pcnum.publishing import gallery
from pcnum.publishing.claims_page import page_of, reports
from pcnum.publishing.index import Chapter, check_replaceable, write_index

_LONGEST_SOCKET = 80  # characters of its folder
_MOST_AT_ONCE = 4  # notebooks, for the sake of memory
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_USE_EVERY_KERNEL = """
import pcnum
x = [[0, 1], [1, 0]]
pcnum.log_likelihood(pcnum.Circuit.random(pcnum.table_tree(2), 2, 2).float(), x, path="fast")
circuit = pcnum.rat_spn(2, classes=2, depth=1, repetitions=1, leaves=2)
pcnum.fit_classifier(circuit, x, [0, 1], epochs=1, validation=0, progress=False, path="fast")
pcnum.monte_carlo_posterior(circuit, x, dtype=circuit.leaves.logits.dtype, path="fast")
graph = pcnum.Graph()
graph.circuit(graph.product([graph.indicator(0, 0), graph.indicator(1, 1)]))(x)
"""


def reproduce(folder: StrPath, only: Sequence[str] = ()) -> Iterator[str]:
    """Yield a line for each step. Executed copies go to build/notebooks, and a notebook that fails stops no other.

    With `only`, just the notebooks whose names begin so are run. No figure is redrawn then, and the page keeps the
    chapters that it has of the others.
    """
    folder = Path(folder)
    files, results = sorted(folder.glob("notebooks/*.ipynb")), results_in(folder)
    if not files:
        raise FileNotFoundError(
            f"{folder / 'notebooks'} holds no notebooks; `pcnum notebooks {folder}` copies them out"
        )
    for start in only:
        if not any(file.name.startswith(start) for file in files):
            raise ValueError(f"no notebook's name begins with {start!r}; there are {', '.join(f.stem for f in files)}")
    check_replaceable(folder / "index.html")
    if only:
        papers, names = reports(results), [*gallery.STRUCTURES, *gallery.FIGURES]
        figures: dict[str, Path | None] = {name: folder / "figures" / f"{name}.png" for name in names}
    else:
        with _compiling_kernels():
            papers, drawn = reports(results), dict(gallery.redraw(results, folder / "figures"))
        figures = {name: folder / "figures" / f"{name}.png" if drawn[name] else None for name in drawn}
        yield f"Drew {sum(drawn.values())} figures into {folder / 'figures'}."
    chapters = {file.stem: Chapter(file.stem, None, "") for file in files}
    chosen = [file for file in files if not only or file.name.startswith(tuple(only))]
    for chapter, seconds in _run_all(chosen, folder / "build" / "notebooks"):
        chapters[chapter.name] = chapter
        yield f"{chapter.name}.ipynb: {chapter.problem or f'ran in {seconds:.0f} s.'}"
    write_index(folder / "index.html", page_of(papers, results), figures, list(chapters.values()), papers=papers)
    yield f"Wrote {folder / 'index.html'}."
    if failed := [chapter.name for chapter in chapters.values() if chapter.problem]:
        raise ValueError(f"{', '.join(failed)} failed; the tracebacks are in index.html")


@contextmanager
def _compiling_kernels() -> Iterator[None]:
    """Fill the kernels' cache in another process meanwhile, or notebooks that run together would each compile them.

    This only saves time. If it fails, a notebook meets the same error and shows it.
    """
    command = [sys.executable, "-P", "-c", _USE_EVERY_KERNEL]  # -P imports nothing from the current folder
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        yield
        process.wait()
    finally:
        process.kill()
        process.wait()


def _run_all(files: Sequence[Path], copies: Path) -> Iterator[tuple[Chapter, float]]:
    """Share torch's threads out among several notebooks at a time. Yield each in order, with its seconds."""
    at_once = min(torch.get_num_threads(), len(files), _MOST_AT_ONCE)
    environment = os.environ | dict.fromkeys(_THREAD_LIMITS, str(torch.get_num_threads() // at_once))
    environment["PCNUM_COMPILE_QUIETLY"] = "1"  # a notebook's outputs should not depend on a cache
    kernels, abandoned = {file: _new_kernel() for file in files}, Event()

    def run(file: Path) -> tuple[Chapter, float]:
        began = time.perf_counter()
        chapter = _run(file, kernels[file], environment, abandoned)
        if chapter.notebook is not None and not abandoned.is_set():
            with atomic(copies / file.name) as temporary:
                nbformat.write(chapter.notebook, temporary)
        return chapter, time.perf_counter() - began

    with ThreadPoolExecutor(at_once) as pool:
        try:
            yield from pool.map(run, files)
        finally:  # Ctrl-C reaches only this thread, and no kernel
            abandoned.set()
            for kernel in kernels.values():
                if process := getattr(kernel.provisioner, "process", None):
                    process.kill()


def _new_kernel() -> Any:
    """Without any folder of kernels, Jupyter takes this very interpreter, which is the one that has pcnum."""
    return AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def _run(file: Path, kernel: Any, environment: dict[str, str], abandoned: Event) -> Chapter:
    try:
        notebook = nbformat.read(file, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        return Chapter(file.stem, None, f"Failed: it is not a notebook ({str(error).splitlines()[0]})")
    for cell in notebook.cells:  # so that no old output stands under a cell that this run does not reach
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None

    def stop_if_abandoned(**_: Any) -> None:
        if abandoned.is_set():
            raise DeadKernelError("the run was interrupted")

    client = NotebookClient(notebook, kernel, record_timing=False, coalesce_streams=True)
    client.on_cell_start = stop_if_abandoned
    problem = ""
    try:
        with TemporaryDirectory() as private:
            if os.name == "posix" and len(private) < _LONGEST_SOCKET:  # no port is opened then
                kernel.transport, kernel.ip = "ipc", f"{private}/kernel"
            client.execute(cwd=str(file.parent), env=environment, cleanup_kc=True)
    except CellExecutionError as error:
        problem = f"Failed: {error.ename}: {error.evalue}"
    except DeadKernelError:
        problem = "Failed: its kernel died, perhaps for want of memory."
    return Chapter(file.stem, notebook, problem)
