"""Run a folder's notebooks, each in a fresh kernel, redraw its figures, and write its page."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from pcnum.experiments.recorded import results_in
from pcnum.io.files import StrPath, atomic
from pcnum.publishing.claims_page import page
from pcnum.publishing.gallery import redraw
from pcnum.publishing.index import Chapter, check_replaceable, write_index

_LONGEST_SOCKET = 80  # characters of its folder


def reproduce(folder: StrPath, only: Sequence[str] = ()) -> Iterator[str]:
    """Yield a line for each step. Executed copies go to build/notebooks, and a notebook that fails stops no other."""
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
    figures = {}
    for name, drawn in redraw(results, folder / "figures"):
        figures[name] = folder / "figures" / f"{name}.png" if drawn else None
    count = sum(file is not None for file in figures.values())
    yield f"Drew {count} figures into {folder / 'figures'}."
    chapters = []
    for file in files:
        if only and not file.name.startswith(tuple(only)):
            chapters.append(Chapter(file.stem, None, "Not run."))
            continue
        began = time.perf_counter()
        chapter = _run(file, folder / "build" / "notebooks" / file.name)
        chapters.append(chapter)
        outcome = chapter.problem or f"ran in {time.perf_counter() - began:.0f} s."
        yield f"{file.name}: {outcome}"
    write_index(folder / "index.html", page(results), figures, chapters)
    yield f"Wrote {folder / 'index.html'}."
    if failed := [c.name for c in chapters if c.problem.startswith("Failed")]:
        raise ValueError(f"{', '.join(failed)} failed; the tracebacks are in index.html")


def _run(file: Path, copy: Path) -> Chapter:
    try:
        notebook = nbformat.read(file, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        return Chapter(file.stem, None, f"Failed: it is not a notebook ({str(error).splitlines()[0]})")
    for cell in notebook.cells:  # so that no old output stands under a cell that this run does not reach
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    # Without any folder of kernels, Jupyter takes this very interpreter, which is the one that has pcnum.
    kernel: Any = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(notebook, kernel, record_timing=False, coalesce_streams=True)
    problem = ""
    try:
        with TemporaryDirectory() as private:
            if os.name == "posix" and len(private) < _LONGEST_SOCKET:  # no port is opened then
                kernel.transport, kernel.ip = "ipc", f"{private}/kernel"
            client.execute(cwd=str(file.parent), cleanup_kc=True)
    except CellExecutionError as error:
        problem = f"Failed: {error.ename}: {error.evalue}"
    except DeadKernelError:
        problem = "Failed: its kernel died, perhaps for want of memory."
    with atomic(copy) as temporary:
        nbformat.write(notebook, temporary)
    return Chapter(file.stem, notebook, problem)
