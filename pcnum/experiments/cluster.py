"""The same sweep on a Dask cluster. Workers compute, and only the caller writes the tables."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from pcnum.circuit.files import StrPath
from pcnum.experiments.sweep import Job, JobsFailed, Place, Tables, attempt, record, unfinished

_ONE_AT_A_TIME = threading.Lock()  # in a worker, however many threads it was given


def sweep_on_cluster(jobs: Iterable[Job], results: StrPath, place: Place, scheduler: str) -> list[Job]:
    """`sweep`, by the workers of the Dask scheduler at that address. Returns the jobs that they performed.

    The tables come out as a serial run's, in its order. `place` holds the workers' device and folder. A job whose
    worker dies goes to another, which resumes from its checkpoint if they share `place.work`.
    """
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ValueError("a sweep on a cluster needs Dask: install pcnum with its extra `cluster`") from error
    todo = unfinished(jobs, results)
    performed: set[int] = set()
    failures = []
    Path(results).mkdir(parents=True, exist_ok=True)
    there = replace(place, work=place.work.resolve(), progress=False)
    with Client(scheduler, set_as_default=False) as client:
        futures = {
            client.submit(_perform_alone, job, there, pure=False, priority=-number): number
            for number, job in enumerate(todo)
        }
        finished = as_completed(futures, loop=client.loop)
        for future in tqdm(finished, total=len(todo), unit="job", disable=not place.progress):
            number = futures[future]
            try:
                outcome = future.result()
            except Exception as error:  # its worker died on every try, say
                outcome = f"{type(error).__name__}: {error}"
            finally:
                future.release()  # or the death of its worker would have it computed again
            if isinstance(outcome, str):
                failures.append(f"{todo[number].name}: {outcome}")
            else:
                record(todo[number], outcome, results, [todo[later] for later in performed if later > number])
                performed.add(number)
    JobsFailed.check(performed, failures)
    return [todo[number] for number in sorted(performed)]


def _perform_alone(job: Job, place: Place) -> Tables | str:
    with _ONE_AT_A_TIME:
        return attempt(job, place)
