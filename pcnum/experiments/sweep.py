"""Long lists of jobs whose results are kept in CSV files, so that a sweep can be killed and started again."""

import gc
import hashlib
import shutil
import subprocess
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout

from pcnum.arithmetic.schemes import SCHEMES, Scheme
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.files import StrPath
from pcnum.circuit.limits import one_of
from pcnum.experiments.recorded import RESULTS, SHIPPED
from pcnum.io.results import read_results, write_results
from pcnum.referee.timing import conditions

RECORDED = SHIPPED / RESULTS
Tables = dict[str, pd.DataFrame]


class JobsFailed(ValueError):
    """Some jobs of a sweep could not be done. All the others were."""

    @classmethod
    def check(cls, performed: Sized, failures: Sequence[str]) -> None:
        if failures:
            raise cls("\n".join([f"{len(performed):,} jobs are recorded, and {len(failures):,} failed:", *failures]))


@dataclass(frozen=True)
class Place:
    """Where jobs run."""

    work: Path  # the folder for checkpoints and trained circuits
    device: str = "cpu"
    progress: bool = True
    given: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """A notebook's parameters, for what a job's settings can only name: the reader's schemes and arrays."""

    def scheme(self, name: str, known: Iterable[Scheme] = SCHEMES) -> Scheme:
        """The scheme of that name, among the reader's own and the `known` ones."""
        schemes = {scheme.name: scheme for scheme in (*known, *self.given.get("SCHEMES", ()))}
        return schemes[one_of("a scheme", name, schemes)]


@dataclass(frozen=True)
class Job:
    """One unit of work: a frozen dataclass that names its `table` and has a method `perform`.

    Its fields are its settings, and become columns of every table that it adds to.

    Example:
        >>> from dataclasses import dataclass
        >>> from pathlib import Path
        >>> from pcnum.experiments.sweep import Job, Place, sweep
        >>> @dataclass(frozen=True)
        ... class Square(Job):
        ...     table = "squares"
        ...     side: int
        ...     def perform(self, place):
        ...         return {self.table: pd.DataFrame({"area": [self.side**2]})}
        >>> done = sweep([Square(3)], "results", Place(Path("runs")))
        >>> pcnum.read_results("results/squares.csv")[["side", "area"]].values.tolist()
        [[3, 9]]
    """

    table: ClassVar[str]
    """The job is finished once this table has a row with its settings."""

    def perform(self, place: Place) -> Tables:
        """Do the work, and return the rows for each table by the table's name. One of them must be `table`."""
        raise NotImplementedError(f"{type(self).__name__} only holds settings, and adds to no table")

    def check_data(self) -> None:
        """Raise FileNotFoundError if the job needs files that are not to be had."""

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def name(self) -> str:
        return "-".join(map(str, (self.table, *self.settings.values())))

    def matches(self, table: pd.DataFrame) -> pd.Series:
        """Which rows are this job's."""
        return (table.reindex(columns=list(self.settings)) == pd.Series(self.settings)).all(axis=1)


def read_table(results: StrPath, name: str) -> pd.DataFrame:
    """A table in a folder of results, which is empty if nothing has been recorded."""
    path = Path(results) / f"{name}.csv"
    return _with_init(read_results(path)) if path.exists() else pd.DataFrame()


def _with_init(table: pd.DataFrame) -> pd.DataFrame:
    """The first release did not record the start of a NoFlo run, which was always uniform."""
    if not {"dataset", "tree", "scheme", "recipe", "pixels", "categories"} <= set(table):
        return table
    if "init" not in table:
        table.insert(list(table).index("categories") + 1, "init", "uniform")
    return table.assign(init=table["init"].astype(object).fillna("uniform").infer_objects())


def unfinished(jobs: Iterable[Job], results: StrPath) -> list[Job]:
    """The jobs that have no row in the folder of results yet, each once."""
    read = cache(lambda name: read_table(results, name))
    return [job for job in dict.fromkeys(jobs) if not job.matches(read(job.table)).any()]


def sweep(jobs: Iterable[Job], results: StrPath, place: Place) -> list[Job]:
    """Perform each job that has no rows in the folder `results` yet, and add them. Returns the jobs that it performed.

    Several processes can share a sweep if they share `place.work`: each passes over a job that another has in hand.
    A job that fails, for want of memory say, does not stop the others. `JobsFailed` names it at the end.
    """
    performed, failures = [], []
    Path(results).mkdir(parents=True, exist_ok=True)  # so that a folder that cannot be made costs no run
    for job in unfinished(jobs, results):
        try:
            claim = FileLock(place.work / "locks" / job.name).acquire(blocking=False)
        except Timeout:
            continue
        with claim:
            if not unfinished([job], results):
                continue
            outcome = attempt(job, place)
            if isinstance(outcome, str):
                failures.append(f"{job.name}: {outcome}")
            else:
                record(job, outcome, results)
                performed.append(job)
    JobsFailed.check(performed, failures)
    return performed


def attempt(job: Job, place: Place) -> Tables | str:
    """The job's rows, or why it failed. Only text is kept of an error, whose traceback holds the job's memory."""
    try:
        return perform(job, place)
    except ValueError as error:
        cause = str(error)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} (in {Path(last.filename).name}, line {last.lineno})"
    gc.collect()
    with suppress(RuntimeError):  # a GPU that has failed fails here too, and the next job will say so
        torch.cuda.empty_cache()
    return cause


def perform(job: Job, place: Place) -> Tables:
    """The job's rows, with their origin."""
    here = origin(place.device)
    tables = {}
    for name, rows in job.perform(place).items():
        missing = {column: value for column, value in here.items() if column not in rows}
        tables[name] = rows.assign(**missing)
    return tables


def record(job: Job, tables: Tables, results: StrPath, later: Sequence[Job] = ()) -> None:
    """Add the rows, before those of the `later` jobs. Any that the job has there come from a try that was killed."""
    with FileLock(Path(results) / ".lock"):
        last = getattr(job, "table", "")  # it marks the job as finished
        for name in sorted(tables, key=lambda name: name == last):
            new = pd.DataFrame(job.settings, index=tables[name].index).join(tables[name])
            old = read_table(results, name)
            old = old[~job.matches(old)]
            after = pd.Series(False, old.index)
            for other in later:
                after |= other.matches(old)
            write_results(pd.concat([old[~after], new, old[after]], ignore_index=True), Path(results) / f"{name}.csv")


def train_once(
    name: str, place: Place, fit: Callable[[Path], tuple[Circuit, pd.DataFrame]], *, data: Sequence[Any] = ()
) -> Circuit:
    """Train, resume from a checkpoint, or read the finished circuit, whichever `place.work` allows.

    `fit` takes the checkpoint's path, and returns the circuit and its history. The history and the origin go into
    the circuit's notes. `data` are the arrays that it learns from: a circuit of other data is neither used nor lost.
    """
    digest = checksum(data)
    file, checkpoint = place.work / f"{name}.safetensors", place.work / f"{name}.checkpoint"
    with FileLock(place.work / "locks" / file.name):
        if not file.exists():
            circuit, history = fit(checkpoint)
            circuit.notes |= {"history": history.to_dict("list"), "origin": origin(place.device), "data": digest}
            circuit.save(file)
        checkpoint.unlink(missing_ok=True)
    circuit = Circuit.load(file)
    if circuit.notes.get("data", digest) != digest:
        return train_once(f"{name}-{digest}", place, fit, data=data)
    return circuit.to(place.device)


def checksum(arrays: Iterable[Any]) -> str:
    """A short name for the shapes, the dtypes and the numbers of some arrays or tensors."""
    digest = hashlib.sha256()
    for values in arrays:
        array = np.ascontiguousarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
        digest.update(f"{array.dtype} {array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()[:16]


def origin(device: str) -> dict[str, Any]:
    """Where rows come from, unless they say otherwise."""
    return {"commit": commit(), "hardware": conditions(device)}


@cache
def commit() -> str:
    """The last commit that changed the package, or its version outside a checkout."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(Path(__file__).parents[1]), *arguments, "--", "."]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    if (SHIPPED / ".git").exists() and shutil.which("git") and (last := git("log", "-1", "--format=%h")):
        return last + (" with changes" if git("status", "--porcelain") else "")
    return f"version {version('pcnum')}"
