"""Run a folder's notebooks, each in a fresh kernel, redraw its figures, and build its site."""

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

from pcnum.circuit.files import StrPath, atomic
from pcnum.circuit.hardware import describe
from pcnum.experiments.recorded import results_in
from pcnum.publishing import gallery, site

_LONGEST_SOCKET = 80  # characters of its folder
_MOST_AT_ONCE = 4  # notebooks, for the sake of memory
_TIMED = ("03-cost-model", "04-structures-time-and-memory")  # they measure time, which a neighbour would bend
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Two scripts, each with its own kernels, since compiling uses one core.
_USE_EVERY_KERNEL = (
    """
import pcnum
circuit = pcnum.Circuit.random(pcnum.table_tree(2), 2, 2).float()
pcnum.probe(circuit, [[0, 1]], [pcnum.NoFlo()], ["float32"], path="fast")
""",
    """
import pcnum
x = [[0, 1], [1, 0]]
circuit = pcnum.rat_spn(2, classes=2, depth=1, repetitions=1, leaves=2)
pcnum.fit_classifier(circuit, x, [0, 1], epochs=1, validation=0, progress=False, path="fast")
pcnum.monte_carlo_posterior(circuit, x, dtype=circuit.leaves.logits.dtype, path="fast")
graph = pcnum.Graph()
graph.circuit(graph.product([graph.indicator(0, 0), graph.indicator(1, 1)]))(x)
""",
)


def reproduce(folder: StrPath, only: Sequence[str] = ()) -> Iterator[str]:
    """Yield a line for each step. Executed copies go to build/notebooks, and a notebook that fails stops no other.

    With `only`, just the notebooks whose names begin so are run, and no figure is redrawn. The site then shows the
    last run of each other notebook, or else the outputs that were saved in its file.
    """
    folder = Path(folder)
    files, copies = sorted(folder.glob("notebooks/[!.]*.ipynb")), folder / "build" / "notebooks"
    if not files:
        raise FileNotFoundError(
            f"{folder / 'notebooks'} holds no notebooks; `pcnum notebooks {folder}` copies them out"
        )
    for start in only:
        if not any(file.name.startswith(start) for file in files):
            raise ValueError(f"no notebook's name begins with {start!r}; there are {', '.join(f.stem for f in files)}")
    site.check_replaceable(folder)
    if not only:
        with compiling_kernels():
            drawn = [name for name, has_runs in gallery.redraw(results_in(folder), folder / "figures") if has_runs]
        yield f"Drew {len(drawn)} figures into {folder / 'figures'}."
    chosen = [file for file in files if not only or file.name.startswith(tuple(only))]
    if untimed := [file for file in chosen if file.stem not in _TIMED]:
        yield from _run_together(untimed, copies)
    for file in chosen:
        if file.stem in _TIMED:
            yield from _run_together([file], copies)
    notebooks = {file.stem: _last_run(file, copies) for file in files}
    if warnings := site.build(folder, notebooks):
        yield f"Sphinx has {len(warnings)} lines of warnings, such as missing links, in {folder / site.WARNINGS}."
    yield f"Built the site. Open {folder / 'index.html'}."
    if failed := [file.stem for file in chosen if site.problem(notebooks[file.stem])]:
        raise ValueError(f"{', '.join(failed)} failed; index.html leads to the tracebacks")


@contextmanager
def compiling_kernels() -> Iterator[None]:
    """Fill the kernels' cache in other processes meanwhile, or notebooks that run together would each compile them.

    This only saves time. If it fails, a notebook meets the same error and shows it.
    """
    python = [sys.executable, "-P", "-c"]  # -P imports nothing from the current folder
    processes = [subprocess.Popen([*python, script], stdout=subprocess.DEVNULL) for script in _USE_EVERY_KERNEL]
    try:
        yield
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _run_together(files: Sequence[Path], copies: Path) -> Iterator[str]:
    """Share torch's threads out among several notebooks at a time. Yield a line on each, in order."""
    at_once = min(torch.get_num_threads(), len(files), _MOST_AT_ONCE)
    environment = os.environ | dict.fromkeys(_THREAD_LIMITS, str(torch.get_num_threads() // at_once))
    environment["PCNUM_COMPILE_QUIETLY"] = "1"  # a notebook's outputs should not depend on a cache
    kernels, abandoned = {file: _new_kernel() for file in files}, Event()
    hardware = describe("cpu").partition(",")[0]  # without the threads, of which a kernel has only its share

    def run(file: Path) -> str:
        began, notebook = time.perf_counter(), _read(file)
        problem = site.problem(notebook) or _execute(notebook, file.parent, kernels[file], environment, abandoned)
        notebook.metadata["pcnum"] = {"hardware": hardware, "problem": problem}
        if not abandoned.is_set():
            with atomic(copies / file.name) as temporary:
                nbformat.write(notebook, temporary)
        return f"{file.name}: {problem or f'ran in {time.perf_counter() - began:.0f} s.'}"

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


def _read(file: Path) -> Any:
    """The notebook, without the note on a run that it may have been copied with, or else an empty one that failed."""
    try:
        notebook = nbformat.read(file, as_version=4)
        nbformat.validate(notebook, relax_add_props=True)  # reading only logs what would stop the whole site later
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        problem = f"Failed: it is not a notebook ({str(error).splitlines()[0]})"
        return nbformat.v4.new_notebook(metadata={"pcnum": {"problem": problem}})
    notebook.metadata.pop("pcnum", None)
    return nbformat.v4.upgrade(notebook)  # which gives an old notebook's cells their ids


def _last_run(file: Path, copies: Path) -> Any:
    copy = copies / file.name
    return nbformat.read(copy, as_version=4) if copy.exists() else _read(file)


def _execute(notebook: Any, folder: Path, kernel: Any, environment: dict[str, str], abandoned: Event) -> str:
    """Fill in the notebook's outputs. Returns why it failed, or "" if it did not."""
    for cell in notebook.cells:  # so that no old output stands under a cell that this run does not reach
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None

    def stop_if_abandoned(**_: Any) -> None:
        if abandoned.is_set():
            raise DeadKernelError("the run was interrupted")

    client = NotebookClient(notebook, kernel, record_timing=False, coalesce_streams=True)
    client.on_cell_start = stop_if_abandoned
    try:
        with TemporaryDirectory() as private:
            if os.name == "posix" and len(private) < _LONGEST_SOCKET:  # no port is opened then
                kernel.transport, kernel.ip = "ipc", f"{private}/kernel"
            client.execute(cwd=str(folder), env=environment, cleanup_kc=True)
    except CellExecutionError as error:
        return f"Failed: {error.ename}: {error.evalue}"
    except DeadKernelError:
        return "Failed: its kernel died, perhaps for want of memory."
    return ""
